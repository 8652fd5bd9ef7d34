"""Reads text in blocks of whole lines."""

import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardrec.models.errors import UserError
from shardrec.trainer.io.storage import Location

BLOCK_CHARACTERS = 4 << 20
MAX_LINE_CHARACTERS = 16 << 20
MAX_COLUMNS = 20_000
MAX_CELLS = 1 << 26
"""In one block. JSON objects with keys that differ from line to line could make any number."""

_PACKED = re.compile(r"\.(zip|tar|tar\.\w+|tgz|7z|rar)$", re.IGNORECASE)
_SPREADSHEET = re.compile(r"\.(xls[xmb]?|ods|numbers)$", re.IGNORECASE)


@dataclass
class Block:
    """Some rows of a source. From a text file, a column holds text or lists of text, and null for an empty cell."""

    columns: dict[str, pa.Array]
    source: str
    lines: np.ndarray
    """Where each row starts in the source, counted from 1."""
    unit: str = "line"

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]:,}"


@contextmanager
def open_text(file: Location, encoding: str) -> Iterator[TextIO]:
    """Decompresses by the name's ending, and reads every kind of line ending as a newline."""
    if _PACKED.search(file.name):
        raise UserError(f"{file} is an archive. Unpack it, and convert the files in it.")
    if _SPREADSHEET.search(file.name):
        raise UserError(f"{file} is a spreadsheet. Save it as CSV first.")
    try:
        with (
            file.filesystem.open_input_stream(file.path) as stream,
            lzma.open(stream) if file.name.endswith(".xz") else stream as plain,
        ):
            yield io.TextIOWrapper(plain, encoding)
    except UnicodeError as error:
        raise UserError(
            f"{file} is not text in {encoding.removesuffix('-sig')}. Name its encoding, such as --encoding cp1252 or "
            "--encoding utf-16. A compressed file's name must end in .gz, .bz2, .xz, .zst or .lz4."
        ) from error
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise UserError(f"{file} cannot be read: {error}") from error


def read_lines(stream: TextIO, file: Location, size: int) -> str:
    """About `size` characters of whole lines, without the last newline. Empty only at the end of the file."""
    text = stream.read(size)
    rest = stream.readline(MAX_LINE_CHARACTERS) if text and not text.endswith("\n") else ""
    if len(rest) == MAX_LINE_CHARACTERS:
        raise UserError(f"{file}: a line may hold at most {MAX_LINE_CHARACTERS:,} characters.")
    text += rest
    if "\0" in text:
        raise UserError(f"{file} holds NUL characters. Remove them or, if it is UTF-16, give --encoding utf-16.")
    return text.removesuffix("\n") or text.replace("\n", " ")


def split_lines(text: str) -> pa.Array:
    return pc.split_pattern(pa.array([text]), "\n").flatten()


def without_empty(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(cells, ""), None, cells)


def first_true(mask: pa.Array) -> int | None:
    row = pc.index(mask, True).as_py()
    return None if row < 0 else row


def quoted(value: object) -> str:
    """A user's value, short and printable, for a message."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value)[:61])
    return f'"{text[:57]}..."' if len(text) > 60 else f'"{text}"'
