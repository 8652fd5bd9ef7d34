"""A data set's Parquet files, as their footers describe them."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from shardrec.models.errors import UserError, nearest
from shardrec.trainer.data.listing import find_files, require_distinct
from shardrec.trainer.data.retyped import TEXT, as_lists, find_spellings, is_list, spelt
from shardrec.trainer.io.addresses import without_query
from shardrec.trainer.io.storage import Location

_TEXT_DATA = re.compile(r"\.(csv|tsv|txt|jsonl?|ndjson|data|dat|libfm)(\.(gz|zst|bz2))?$", re.IGNORECASE)
_NOTES = re.compile(r"\.(txt|json)$", re.IGNORECASE)
_DICTIONARY_BYTES = 32 << 20
"""Arrow's dictionary grows to hold a whole row group's texts, so more than this of long ones are read plainly."""


@dataclass(frozen=True)
class DataFile:
    location: Location
    size: int
    groups: tuple[int, ...]
    """Rows in each row group."""
    schema: pa.Schema
    values: dict[str, int] = field(repr=False)
    """Values in each list column."""
    partition: dict[str, str | None]
    """Columns that the path holds, as in `day=3/`."""
    texts: frozenset[str]
    """String columns that Arrow can read as dictionaries, which it cannot from the delta encodings."""


class Dataset:
    """The files in the order given, and by name within a folder or glob."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self.name = ", ".join(map(without_query, addresses))
        found = [entry for address in addresses for entry in _without_notes(find_files(address)).items()]
        require_distinct(location for location, _ in found)
        with ThreadPoolExecutor(16) as pool:
            files = list(pool.map(lambda entry: _read_footer(*entry), found))
        self.files = [file for file in files if sum(file.groups)]
        self.rows = sum(sum(file.groups) for file in self.files)
        if not self.rows:
            raise UserError(f"{self.name}: the data holds no rows.")
        self.types: dict[str, pa.DataType] = {}
        stored: dict[str, dict[pa.DataType, None]] = {}
        for file in self.files:
            for column in file.schema:
                stored.setdefault(column.name, {})[column.type] = None
        for name, kinds in stored.items():
            self.types[name] = max(kinds, key=lambda kind: (is_list(kind), kind != pa.null()))
        self._listed = [name for name, kinds in stored.items() if len(kinds) > 1 and is_list(self.types[name])]
        mixed = (name for name, kinds in stored.items() if pa.bool_() in kinds and kinds.keys() & TEXT)
        self._spellings = {name: words for name in mixed if (words := find_spellings(self._texts(name)))}
        self.types |= dict.fromkeys(self._spellings, pa.string())
        for name in dict.fromkeys(name for file in self.files for name in file.partition if name not in self.types):
            values = [file.partition.get(name) or "0" for file in self.files]
            whole = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in values)
            self.types[name] = pa.int64() if whole else pa.string()

    def require(self, columns: Iterable[str]) -> None:
        wanted = list(columns)
        for file in self.files:
            names = {*file.schema.names, *file.partition}
            for column in wanted:
                if column not in names:
                    hint = nearest(column, names, likeness=0.5)
                    raise UserError(f'{file.location}: there is no column "{column}".{hint}')

    def conformed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Single items become lists where another file has lists, and booleans text where another spells them out."""
        for name in (*self._listed, *self._spellings):
            if (index := batch.schema.get_field_index(name)) < 0:
                continue
            if name in self._listed:
                batch = batch.set_column(index, name, as_lists(name, batch[name]))
            elif batch[name].type == pa.bool_():
                batch = batch.set_column(index, name, spelt(batch[name], self._spellings[name]))
        return batch

    def common_type(self, column: str) -> pa.DataType:
        """A type that holds the column's values from every file: the widest, or else text."""
        kinds = {self.types[column], *(f.schema.field(column).type for f in self.files if column not in f.partition)}
        kinds = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds}
        if listed := column in self._listed:
            kinds = {kind if is_list(kind) or kind == pa.null() else pa.list_(kind) for kind in kinds}
        schemas = [pa.schema([(column, kind)]) for kind in kinds]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            return pa.list_(pa.string()) if listed else pa.string()

    def values_per_row(self, columns: Iterable[str]) -> float:
        total = sum(file.values.get(column, sum(file.groups)) for column in columns for file in self.files)
        return max(1.0, total / self.rows)

    def _texts(self, column: str) -> Iterator[pa.Array]:
        for file in self.files:
            if column in file.schema.names and file.schema.field(column).type in TEXT:
                try:
                    with pq.ParquetFile(file.location.path, filesystem=file.location.filesystem) as parquet:
                        yield from (batch[column] for batch in parquet.iter_batches(columns=[column]))
                except (pa.ArrowException, OSError) as error:
                    raise UserError(f'{file.location}: column "{column}" cannot be read: {error}') from error


def _without_notes(files: dict[Location, int]) -> dict[Location, int]:
    return {file: size for file, size in files.items() if not _NOTES.search(file.name)} or files


def _read_footer(location: Location, size: int) -> DataFile:
    try:
        with pq.ParquetFile(location.path, filesystem=location.filesystem) as file:
            metadata, schema = file.metadata, file.schema_arrow.remove_metadata()
            paths = file.reader.column_paths
    except (pa.ArrowException, OSError) as error:
        convert = f"run: shardrec convert {shlex.quote(str(location))} OUT"
        if _TEXT_DATA.search(location.name):
            raise UserError(f"{location} is not Parquet. First {convert}") from error
        hint = "" if location.name.endswith(".parquet") else f" If it is text, first {convert}"
        raise UserError(f"{location}: cannot be read as Parquet: {error}{hint}") from error
    if len(set(schema.names)) < len(schema.names):
        twice = next(name for name in schema.names if schema.names.count(name) > 1)
        raise UserError(f'{location}: two columns are named "{twice}".')
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    values = {path[0]: sum(g.column(i).num_values for g in groups) for i, path in enumerate(paths) if len(path) > 1}
    texts = frozenset(
        path[0]
        for i, path in enumerate(paths)
        if schema.field(path[0]).type in (pa.string(), pa.large_string())
        and not any("DELTA" in encoding for group in groups for encoding in group.column(i).encodings)
        and all(g.column(i).total_uncompressed_size <= max(_DICTIONARY_BYTES, 32 * g.num_rows) for g in groups)
    )
    partition = {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in (folder.partition("=") for folder in location.path.split("/")[:-1])
        if equals and key and unquote(key) not in schema.names
    }
    return DataFile(location, size, tuple(group.num_rows for group in groups), schema, values, partition, texts)
