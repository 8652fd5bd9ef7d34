"""Downloads whose layout is known: Criteo, Avazu, MovieLens and libFM's sparse text."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardrec.models.errors import UserError
from shardrec.trainer.convert import sources
from shardrec.trainer.convert.delimited import find_layout
from shardrec.trainer.convert.settings import Settings
from shardrec.trainer.convert.sources import Block, first_true, quoted, read_lines, split_lines
from shardrec.trainer.io.storage import Location

CRITEO_COUNTS = [f"I{number}" for number in range(1, 14)]
CRITEO_IDS = [f"C{number}" for number in range(1, 27)]

TYPES: dict[str | None, dict[str, pa.DataType]] = {
    "criteo": {"label": pa.int64()} | dict.fromkeys(CRITEO_COUNTS, pa.int64()) | dict.fromkeys(CRITEO_IDS, pa.string()),
    "movielens": {"user": pa.int64(), "item": pa.int64(), "rating": pa.float64(), "time": pa.int64()},
}
"""Formats whose types need no pass over the data."""

_MOST_FIELDS = 1000
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


def data_files(files: Collection[Location], format: str | None) -> Collection[Location]:
    """A MovieLens folder also holds users, items and ready-made splits."""
    ratings = [file for file in files if re.match(r"u\.data|ratings\.(dat|csv)", file.name)]
    return (ratings or files) if format == "movielens" else files


def with_known_layout(settings: Settings, file: Location) -> Settings:
    known: dict[str, Any] = {"delimiter": settings.delimiter or "\t"} if settings.format == "tsv" else {}
    if settings.format in TYPES:
        settings.refuse(("columns", "text", "numbers", "lists", "decimal", "like"), f"the format {settings.format}")
        names = list(TYPES[settings.format])
        first = find_layout(file, settings.model_copy(update={"header": True, "columns": names})).header
        if settings.format == "criteo" and len(first) == len(names) - 1:  # The challenge's test file has no label.
            names = names[1:]
        known = {"columns": names, "header": all(re.fullmatch(r"[A-Za-z]\w*", cell) for cell in first)}
    return settings.model_copy(update=known)


def avazu(block: Block) -> Block:
    """`click` becomes `label`, and `hour`, written as YYMMDDHH, becomes `time`, `hour` and `weekday`."""
    if "hour" not in block.columns:
        raise UserError(f'{block.source} is not Avazu\'s: it has no column "hour".')
    written = block.columns["hour"].fill_null("")
    time = pc.strptime(written, "%y%m%d%H", "us", error_is_null=True)
    if (row := first_true(pc.or_(time.is_null(), pc.not_equal(pc.binary_length(written), 8)))) is not None:
        raise UserError(f'{block.place(row)}: "hour" holds {quoted(written[row])}, which is not YYMMDDHH.')
    block.columns = {"label" if name == "click" else name: column for name, column in block.columns.items()}
    parts = {"hour": pc.hour(time), "weekday": pc.day_of_week(time)}
    block.columns |= {name: part.cast(pa.string()) for name, part in parts.items()} | {"time": time}
    return block


def holds_only_ids(format: str | None, name: str) -> bool:
    return (format == "avazu" and name not in ("label", "time")) or (format == "libfm" and name.startswith("C"))


def read_libfm(file: Location, settings: Settings, skipped: Counter[str]) -> Iterator[Block]:
    """Lines such as `1 17:1 204:0.5` give `label`, and the lists `ids` and `values`."""
    done = 0
    with sources.open_text(file, settings.encoding) as stream:
        while text := read_lines(stream, file, sources.BLOCK_CHARACTERS):
            lines = split_lines(text)
            lines = pc.utf8_trim_whitespace(pc.replace_substring_regex(lines, "#.*", "") if "#" in text else lines)
            kept = np.flatnonzero(pc.binary_length(lines).to_numpy())
            skipped["empty lines and comments"] += len(lines) - len(kept)
            block = Block({}, str(file), done + 1 + kept)
            done, lines = done + len(lines), lines.take(kept)
            row = first_true(pc.invert(pc.match_substring_regex(lines, rf"^{_NUMBER}([ \t]+\d+:{_NUMBER})*$")))
            if row is not None:
                raise UserError(f"{block.place(row)} is not a label and INDEX:VALUE pairs: {quoted(lines[row])}.")
            words = pc.ascii_split_whitespace(lines)
            pairs = pc.list_slice(words, 1)
            halves = pc.split_pattern(pairs.flatten(), ":")
            block.columns["label"] = pc.utf8_ltrim(pc.list_element(words, 0), "+")
            block.columns["ids"] = pa.ListArray.from_arrays(pairs.offsets, pc.list_element(halves, 0))
            block.columns["values"] = pa.ListArray.from_arrays(
                pairs.offsets, pc.list_element(halves, 1).cast("float64")
            )
            if len(block):
                yield block


def one_hot_fields(blocks: Iterable[Block]) -> int:
    """The number of pairs in each line, if all have as many and every value is 1. Otherwise zero."""
    lengths: set[int] = set()
    for block in blocks:
        values = block.columns["values"]
        lengths.update(pc.unique(pc.list_value_length(values)).to_pylist())
        if len(lengths) > 1 or max(lengths) > _MOST_FIELDS or pc.any(pc.not_equal(values.flatten(), 1)).as_py():
            return 0
    return max(lengths, default=0)


def as_fields(block: Block, fields: int) -> Block:
    """A column for each place in the line, so that models can tell the fields apart."""
    ids = {f"C{place + 1}": pc.list_element(block.columns["ids"], place) for place in range(fields)}
    block.columns = {"label": block.columns["label"]} | ids
    return block
