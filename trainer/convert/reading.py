"""One way to read a source of any format, as often as the conversion needs."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardrec.models.errors import UserError
from shardrec.trainer.convert import formats
from shardrec.trainer.convert.delimited import Layout, find_layout, read_delimited
from shardrec.trainer.convert.json_lines import read_json_lines
from shardrec.trainer.convert.settings import Settings
from shardrec.trainer.convert.sources import Block, quoted
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.listing import find_files, require_distinct
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.io.storage import Location

_OF_TABLES = ("delimiter", "quotes", "skip", "header", "columns")
_OF_JSON = re.compile(r"\.(jsonl?|ndjson)(\.\w+)?$", re.IGNORECASE)
_OF_LIBFM = re.compile(r"\.(libfm|libsvm|svm)(\.\w+)?$", re.IGNORECASE)


class Sources:
    """The files of each split. Those under "" are assigned by the splitter, if there is one."""

    def __init__(self, addresses: dict[str, Sequence[str]], settings: Settings) -> None:
        self.addresses, self.settings = addresses, settings
        self.files = {
            split: [file for address in found for file in formats.data_files(find_files(address), settings.format)]
            for split, found in addresses.items()
        }
        files = [file for found in self.files.values() for file in found]
        require_distinct(files)
        kinds = {settings.format or _format_of(file): file for file in files}
        if len(kinds) > 1:
            raise UserError(f"{' and '.join(map(str, kinds.values()))} have different formats. Convert them apart.")
        (self.format,) = kinds
        self.layouts: dict[Location, Layout] = {}
        self.skipped: Counter[str] = Counter()
        """Lines that did not start a row, in the last pass."""
        self.fields = 0
        if self.format == "parquet":
            settings.refuse((*_OF_TABLES, "encoding", "like"), "Parquet or a frame")
        elif self.format in ("jsonl", "libfm"):
            settings.refuse(_OF_TABLES, f"the format {self.format}")
        else:
            self.layouts = {file: find_layout(file, formats.with_known_layout(settings, file)) for file in files}
            self._require_same_columns()
        if self.format == "libfm":
            self.fields = formats.one_hot_fields(block for _, block in self.read())

    def read(self, verbatim: Collection[str] = ()) -> Iterator[tuple[str, Block]]:
        """`verbatim` names the columns whose numbers are wanted as text."""
        self.skipped.clear()
        for split, files in self.files.items():
            if self.format == "parquet":
                yield from ((split, block) for block in _read_parquet(self.addresses[split]))
            else:
                yield from ((split, block) for file in files for block in self._read_text(file, verbatim))

    def _read_text(self, file: Location, verbatim: Collection[str]) -> Iterator[Block]:
        if self.format == "jsonl":
            return read_json_lines(file, self.settings, self.skipped, verbatim)
        if self.format == "libfm":
            blocks = formats.read_libfm(file, self.settings, self.skipped)
            return (formats.as_fields(block, self.fields) for block in blocks) if self.fields else blocks
        blocks = read_delimited(file, self.layouts[file], self.settings, self.skipped)
        return map(formats.avazu, blocks) if self.format == "avazu" else blocks

    def _require_same_columns(self) -> None:
        named = {file: set(filter(None, layout.names)) for file, layout in self.layouts.items() if layout.names}
        for file, names in named.items():
            first = next(iter(named))
            for name in sorted(names ^ named[first]):
                having, lacking = (file, first) if name in names else (first, file)
                raise UserError(f"{having} has the column {quoted(name)}, and {lacking} does not.")


def _format_of(file: Location) -> str:
    if file.name.lower().endswith((".parquet", ".parq", ".pq")):
        return "parquet"
    return "jsonl" if _OF_JSON.search(file.name) else "libfm" if _OF_LIBFM.search(file.name) else "csv"


def _read_parquet(addresses: Sequence[str]) -> Iterator[Block]:
    data = Dataset(addresses)
    types = {name: data.common_type(name) for name in data.types}
    types = {name: pa.string() if kind == pa.large_string() else kind for name, kind in types.items()}

    def plain(batch: pa.RecordBatch) -> Rows:
        return Rows({name: batch[name].cast(kind) for name, kind in types.items()}, batch.num_rows)

    done = 0
    for rows in ParquetSource(data, list(types), plain).read([(0, data.rows)]):
        yield Block(rows.columns, data.name, np.arange(done + 1, done + 1 + len(rows)), "row")
        done += len(rows)
