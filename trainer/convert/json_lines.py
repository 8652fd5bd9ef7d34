"""Reads JSON Lines. Numbers are kept as they were written, so they are typed by the same rules as a CSV's."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardrec.models.errors import UserError
from shardrec.trainer.convert import sources
from shardrec.trainer.convert.json_arrow import ArrowParser
from shardrec.trainer.convert.settings import Settings
from shardrec.trainer.convert.sources import MAX_CELLS, MAX_COLUMNS, Block, quoted, read_lines, without_empty
from shardrec.trainer.io.storage import Location

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def read_json_lines(
    file: Location, settings: Settings, skipped: Counter[str], verbatim: Collection[str]
) -> Iterator[Block]:
    """Outside the columns of `verbatim`, a fraction may be spelt in another way: 1.5 for 1.50."""
    done, arrow = 0, ArrowParser(settings.drop, verbatim)
    with sources.open_text(file, settings.encoding) as stream:
        while text := read_lines(stream, file, sources.BLOCK_CHARACTERS):
            every = [line.lstrip("\ufeff").strip() for line in text.split("\n")]
            lines = {number: line for number, line in enumerate(every, done + 1) if line}
            skipped["empty lines"] += len(every) - len(lines)
            done += len(every)
            if lines:
                block = Block(arrow.parse(list(lines.values())) or {}, str(file), np.array(list(lines)))
                if not block.columns:
                    _add_columns(block, [_record(line, file, number) for number, line in lines.items()], "", settings)
                yield block


def _record(line: str, file: Location, number: int) -> dict[str, Any]:
    try:
        record = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        record = error
    if not isinstance(record, dict):
        why = f" ({record.msg}, at character {record.colno})" if isinstance(record, json.JSONDecodeError) else ""
        raise UserError(f"{file}, line {number:,} is not one JSON object{why}. JSON Lines has one on each line.")
    return record


def _add_columns(block: Block, records: list[dict[str, Any]], prefix: str, settings: Settings) -> None:
    """The keys of an inner object become columns such as `user_age`."""
    keys: dict[str, Any] = {}
    for record in records:
        keys |= record
    if len(keys) + len(block.columns) > MAX_COLUMNS or len(keys) * len(records) > MAX_CELLS or len(prefix) > 500:
        raise UserError(f"{block.source}: its objects have too many different keys to be columns.")
    for key in keys:
        if (name := prefix + key) in block.columns:
            raise UserError(f"{block.source}: two keys would both become the column {quoted(name)}.")
        values = [record.get(key) for record in records]
        kinds = set(map(type, values)) - {type(None)}
        if name in settings.drop:
            block.columns[name] = pa.nulls(len(values), pa.string())
        elif kinds == {dict}:
            _add_columns(block, [value or {} for value in values], f"{name}_", settings)
        else:
            block.columns[name] = _array(name, values, list in kinds, block)


def _array(name: str, values: list[Any], lists: bool, block: Block) -> pa.Array:
    kind = pa.list_(pa.string()) if lists else pa.string()
    if lists:  # Arrow would read a bare string as a list of its characters.
        values = [value if value is None or type(value) is list else [value] for value in values]
    try:
        array = pa.array(values, kind)
    except (pa.ArrowException, UnicodeError):

        def text(value: Any, row: int) -> str | None:
            if isinstance(value, dict | list):
                raise UserError(
                    f"{block.place(row)}: {quoted(name)} holds a nested value, which cannot be a column. "
                    "Leave it out with --drop."
                )
            if isinstance(value, bool):
                return json.dumps(value)
            return value and value.encode(errors="backslashreplace").decode()

        rows = enumerate(values)
        array = pa.array([v and [text(i, row) for i in v] if lists else text(v, row) for row, v in rows], kind)
    return array if lists else without_empty(array)
