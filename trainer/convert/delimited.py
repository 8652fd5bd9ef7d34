"""Reads delimited text. Every line becomes a row, is counted as skipped, or stops the conversion."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardrec.models.errors import UserError
from shardrec.trainer.convert import sources
from shardrec.trainer.convert.settings import Settings
from shardrec.trainer.convert.sources import MAX_COLUMNS, Block, first_true, quoted, read_lines, split_lines
from shardrec.trainer.io.storage import Location

INDEX = "__index_level_0__"
"""For a first column without a name, which is how pandas and R write row numbers. It is never inferred as a feature."""

_DELIMITERS = ("\t", ";", ",", "::", "|", " ")
_HEAD_CHARACTERS = 1 << 16
_HEAD_ROWS = 200
_TOTAL = re.compile(r"(grand )?totals?:?|sum", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]
    """Empty for a column without a name."""
    header: list[str]
    """The cells of the header line, if there is one."""
    titles: list[str]
    first_line: int
    """Lines above the first row."""


def find_layout(file: Location, settings: Settings) -> Layout:
    with sources.open_text(file, settings.encoding) as stream:
        titles = list(islice(stream, settings.skip or 0))
        lines = read_lines(stream, file, _HEAD_CHARACTERS).split("\n")
        lines += islice(stream, max(0, 10 - len(lines)))
    delimiter = settings.delimiter or max(_DELIMITERS, key=lambda mark: _fit(_rows(lines, mark, settings), mark))
    rows = _rows(lines, delimiter, settings)
    if not rows:
        return Layout(delimiter, settings.columns, [], titles, len(titles))
    width = len(settings.columns) or _usual_width(rows)[0]
    first_line = above = len(titles)
    used = len(settings.columns) or min(width, max(sum(map(bool, cells)) for _, cells in rows))  # Less any padding.
    while settings.skip is None and len(rows) > 1 and _is_title(rows[0][1], used, bool(settings.columns)):
        end, cells = rows.pop(0)
        titles.append(delimiter.join(filter(None, cells)))
        first_line = above + end
    end, cells = rows[0]
    place = f"{file}, line {above + end:,}"
    if max(width, len(cells)) > MAX_COLUMNS:
        raise UserError(f"{place}: there are {max(width, len(cells)):,} columns, and the limit is {MAX_COLUMNS:,}.")
    same = [cell.casefold() for cell in cells] == [name.casefold() for name in settings.columns]
    if settings.columns and not (settings.header or same):
        return Layout(delimiter, _unique(settings.columns, "--columns"), [], titles, first_line)
    if not settings.columns and not settings.header and (value := _value_in(cells, [row for _, row in rows[1:]])):
        raise UserError(
            f"{place} holds {quoted(value)}, so it looks like data and not like a header. Name the {width} columns "
            "with --columns, or give --format. If it is the header, give --header."
        )
    names = settings.columns or [" ".join(cell.split()) for cell in cells]
    return Layout(delimiter, _unique(names, place), cells, titles, above + end)


def read_delimited(file: Location, layout: Layout, settings: Settings, skipped: Counter[str]) -> Iterator[Block]:
    with sources.open_text(file, settings.encoding) as stream:
        done = sum(1 for _ in islice(stream, layout.first_line))
        while text := read_lines(stream, file, sources.BLOCK_CHARACTERS):
            rows = _split(split_lines(text), layout.delimiter)
            ends = np.arange(1, len(rows) + 1)
            if settings.quotes and '"' in text and len(layout.delimiter) == 1 and (rows := _unquote(rows)) is None:
                rows, ends = _parse_quoted(text, stream, layout.delimiter, file, done)
            starts = np.append(0, ends[:-1]) + 1
            skipped["lines that continue a quoted cell"] += int(ends[-1]) - len(ends)
            block = _columns(rows, Block({}, str(file), done + starts), layout, skipped)
            done += int(ends[-1])
            if len(block):
                yield block


def _split(lines: pa.Array, delimiter: str) -> pa.Array:
    if delimiter == " ":
        return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines))
    return pc.split_pattern(lines, delimiter)


def _unquote(rows: pa.Array) -> pa.Array | None:
    """The quick way, or None if a quoted cell holds a delimiter, a quote or a line break."""
    cells = pc.utf8_trim_whitespace(rows.values)
    opened = pc.starts_with(cells, '"')
    closed = pc.and_(pc.ends_with(cells, '"'), pc.equal(pc.count_substring(cells, '"'), 2))
    if pc.and_not(opened, closed).true_count:
        return None
    return pa.ListArray.from_arrays(rows.offsets, pc.if_else(opened, pc.ascii_trim(cells, '"'), cells))


def _reader(lines: Iterable[str], delimiter: str, **options: Any) -> Any:
    if delimiter == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **options)


def _parse_quoted(text: str, rest: TextIO, delimiter: str, file: Location, done: int) -> tuple[pa.Array, np.ndarray]:
    """Rows and their last lines. The parser is strict: a lenient one lets a stray quote swallow the rows after it."""
    lines = [line + "\n" for line in text.split("\n")]
    reader = _reader(chain(lines, rest), delimiter, strict=True)
    rows, ends = [], [0]
    try:
        while reader.line_num < len(lines):
            rows.append(next(reader))
            ends.append(reader.line_num)
    except csv.Error as error:
        raise UserError(
            f"{file}, line {done + ends[-1] + 1:,}: a quoted cell does not end where it should ({error}). "
            'Write a quote inside it as "", or give --no-quotes if quotes are plain text in this file.'
        ) from None
    return pa.array(rows, pa.list_(pa.string())), np.array(ends[1:])


def _columns(rows: pa.Array, block: Block, layout: Layout, skipped: Counter[str]) -> Block:
    """Checks each row's width, and turns rows of cells into columns."""
    cells, offsets = pc.utf8_trim_whitespace(rows.values), rows.offsets.to_numpy()
    filled = pc.binary_length(cells).to_numpy() > 0
    filled_before = np.append(np.int32(0), np.cumsum(filled, dtype=np.int32))
    kept = filled_before[offsets[1:]] > filled_before[offsets[:-1]]
    skipped["empty lines"] += int((~kept).sum())
    starts, ends, block.lines = offsets[:-1][kept], offsets[1:][kept], block.lines[kept]
    width = len(layout.names)
    needed = max((index + 1 for index, name in enumerate(layout.names) if name), default=0)
    wrong = (ends - starts < needed) | (filled_before[ends] > filled_before[np.minimum(starts + width, ends)])
    if wrong.any():
        row = int(wrong.argmax())
        found = rows.values[starts[row] : ends[row]].to_pylist()
        raise UserError(
            f"{block.place(row)} has {len(found)} cell{'s' * (len(found) != 1)} separated by {quoted(layout.delimiter)}"
            f", and there are {width} columns: {quoted(layout.delimiter.join(found))}."
        )
    repeats = _repeats(layout.header, cells, starts, ends)
    skipped["repeated headers"] += len(repeats)
    starts, ends, block.lines = (np.delete(array, repeats) for array in (starts, ends, block.lines))
    for index, name in enumerate(layout.names):
        places = np.minimum(starts + index, ends - 1)
        empty = ~filled[places] | (starts + index >= ends)
        if name or not empty.all():
            name = name or (f"column_{index + 1}" if index else INDEX)
            block.columns[name] = cells.take(pa.array(places, mask=empty))
    last = cells[starts[-1] : ends[-1]].to_pylist() if len(block) else [""]
    if _TOTAL.fullmatch(last[0]) and "" in last and pc.sum(pc.equal(cells.take(starts), last[0])).as_py() == 1:
        raise UserError(f"{block.place(-1)} is a row of totals, and not an example. Take it out of the file.")
    return block


def _repeats(header: list[str], cells: pa.Array, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Rows that are the header again, as when files are joined end to end."""
    rows = np.flatnonzero(ends - starts >= len(header)) if len(header) > 1 else np.zeros(0, int)
    for index, name in enumerate(header):
        same = pc.equal(pc.utf8_ltrim(cells.take(starts[rows] + index), "\ufeff"), name)
        if first_true(same) is None:
            return rows[:0]
        rows = rows[same.to_numpy(zero_copy_only=False)]
    return rows


def _rows(lines: list[str], delimiter: str, settings: Settings) -> list[tuple[int, list[str]]]:
    """The first rows that are not empty, each with its last line."""
    lines = lines[:_HEAD_ROWS]
    parsed = list(enumerate(_split(pa.array(lines), delimiter).to_pylist(), 1))
    if settings.quotes and len(delimiter) == 1 and any('"' in line for line in lines):
        reader = _reader((line + "\n" for line in lines), delimiter)
        with suppress(csv.Error):  # Reading the file will name the line, if this is its delimiter.
            parsed = [(reader.line_num, cells) for cells in reader]
    stripped = ((end, [cell.strip() for cell in cells]) for end, cells in parsed)
    return [(end, cells) for end, cells in stripped if any(cells)]


def _usual_width(rows: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths.items(), key=lambda entry: entry[::-1], default=(1, 0))


def _fit(rows: list[tuple[int, list[str]]], delimiter: str) -> float:
    """How well a delimiter explains the lines. Spaces are in most text, so they must do clearly better."""
    width, count = _usual_width(rows)
    if width == 1:
        return 0.0
    return count / len(rows) - 0.6 * (delimiter == " ")


def _is_title(cells: list[str], width: int, named: bool) -> bool:
    filled = [cell for cell in cells if cell]
    if filled[0].startswith("#") and len(cells) != width:
        return True
    if any(map(_NUMBER.fullmatch, filled[:1])) or (named and len(cells) >= width):
        return False
    return len(cells) == 1 < width or 2 * len(filled) < width or (len(filled) == 1 < width and bool(cells[0]))


def _value_in(header: list[str], rows: list[list[str]]) -> str | None:
    """A cell that is a number or, where no number below tells names from values, one that the rows repeat."""
    if numbers := list(filter(_NUMBER.fullmatch, header)):
        return numbers[0]
    pairs = [pair for row in rows if row[1:] != header[1:] for pair in zip(header, row) if pair[0]]
    if any(_NUMBER.fullmatch(below) for _, below in pairs):
        return None
    return next((name for name, below in pairs if name == below), None)


def _unique(names: list[str], place: str) -> list[str]:
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise UserError(f"{place}: two columns are named {quoted(name)}. Rename them with --header --columns.")
    return names
