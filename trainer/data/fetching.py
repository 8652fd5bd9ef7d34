"""Fetches row groups from an object store into memory, so that many requests wait at once and no decoder does."""

import mmap
import sys
from collections.abc import Collection, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shardrec.trainer.data.prefetch import workers
from shardrec.trainer.io.storage import Location

REQUESTS = 64
"""The most that are under way at once."""
_REQUEST_BYTES = 8 << 20
"""One connection to a store is slow, so a longer span is fetched in parts."""
_GAP_BYTES = 1 << 20
"""Fetching so much that is not needed costs less than another request."""
_PADDING = 100
"""Arrow reads this far past a column, for writers that gave its size without its dictionary's header."""
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
"""Linux's MAP_NORESERVE, which lets a mapping be larger than memory."""


class Fetched(NamedTuple):
    image: pa.NativeFile
    """A stand-in for the file, which holds the wanted columns of one row group. The rest of it takes no memory."""
    footer: pq.FileMetaData


class _Opened(NamedTuple):
    stream: pa.NativeFile
    footer: pq.FileMetaData
    leaves: list[int]
    """Parquet's numbers for the wanted columns."""


class Fetcher:
    def __init__(self, columns: Collection[str], groups: Executor, requests: Executor) -> None:
        self._groups, self._requests = groups, requests
        self._opening = lru_cache(REQUESTS)(lambda file: requests.submit(_open, columns, file))

    def begin(self, file: Location, group: int) -> Future[Fetched]:
        return self._groups.submit(self._fetch, self._opening(file), group)

    def _fetch(self, opening: Future[_Opened], group: int) -> Fetched:
        stream, footer, leaves = opening.result()
        size = stream.size()
        image = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE))

        def request(start: int, stop: int) -> None:
            if stream.get_stream(start, stop - start).readinto(image[start:stop]) < stop - start:
                raise OSError("the file ends too soon")

        parts = [
            self._requests.submit(request, first, min(first + _REQUEST_BYTES, stop, size))
            for start, stop in _spans(footer.row_group(group), leaves)
            for first in range(max(start, 0), min(stop, size), _REQUEST_BYTES)
        ]
        for part in parts:
            part.result()
        return Fetched(pa.BufferReader(pa.py_buffer(image)), footer)


@contextmanager
def fetcher(columns: Collection[str]) -> Iterator[Fetcher]:
    """Its threads start only when they are needed. A row group's task waits for requests, so each kind has a pool."""
    with workers(REQUESTS) as groups, workers(REQUESTS) as requests:
        yield Fetcher(columns, groups, requests)


def _open(columns: Collection[str], file: Location) -> _Opened:
    stream = file.filesystem.open_input_file(file.path)
    parquet = pq.ParquetFile(stream)
    leaves = [leaf for leaf, path in enumerate(parquet.reader.column_paths) if path[0] in columns]
    return _Opened(stream, parquet.metadata, leaves)


def _spans(group: pq.RowGroupMetaData, leaves: Collection[int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for start, stop in sorted(_span(group.column(leaf)) for leaf in leaves):
        if spans and start - spans[-1][1] <= _GAP_BYTES:
            spans[-1] = spans[-1][0], max(stop, spans[-1][1])
        else:
            spans.append((start, stop))
    return spans


def _span(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size + _PADDING
