"""Writes one Parquet file, in row groups of a size that suits the reader."""

from collections.abc import Iterable
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq

from shardrec.trainer.io.storage import Location

_GROUP_ROWS = 1 << 16
_GROUP_BYTES = 32 << 20


class RowGroupWriter:
    """pyarrow ends a row group at each write, and writes no checksums unless it is asked."""

    def __init__(self, file: Location, schema: pa.Schema) -> None:
        file.parent.make_folder()
        self._writer = pq.ParquetWriter(file.path, schema, filesystem=file.filesystem, write_page_checksum=True)
        self._waiting: list[pa.Table] = []
        self._rows = self._bytes = 0

    def write(self, rows: pa.Table) -> None:
        while len(rows):
            part, rows = rows[: _GROUP_ROWS - self._rows], rows[_GROUP_ROWS - self._rows :]
            self._waiting.append(part)
            self._rows, self._bytes = self._rows + len(part), self._bytes + part.nbytes
            if self._rows == _GROUP_ROWS or self._bytes >= _GROUP_BYTES:
                self._end_group()

    def close(self) -> None:
        with self._writer:
            self._end_group()

    def _end_group(self) -> None:
        parts, self._waiting, self._rows, self._bytes = self._waiting, [], 0, 0
        if parts:
            self._writer.write_table(pa.concat_tables(parts))


def write_batches(batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: Location) -> None:
    with closing(RowGroupWriter(file, schema)) as writer:
        for batch in batches:
            writer.write(pa.Table.from_batches([batch]).cast(schema))
