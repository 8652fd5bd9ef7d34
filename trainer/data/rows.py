"""Encoded examples, column by column."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Each `start`, `start + 1`, ... for its length, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


@dataclass(frozen=True)
class Ragged:
    """A list for each row: row i holds `values[offsets[i]:offsets[i + 1]]`, and `offsets` starts at zero."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, lengths: np.ndarray) -> "Ragged":
        return cls(values, offsets_of(lengths))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> "Ragged":
        offsets = self.offsets[rows.start : rows.stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, rows: np.ndarray) -> "Ragged":
        """As Arrow's strings of bytes, each list is one copy, and other threads run meanwhile."""
        values = np.ascontiguousarray(self.values)
        size = values.itemsize * math.prod(values.shape[1:])
        buffers = [None, pa.py_buffer(np.multiply(self.offsets, size, dtype=np.int64)), pa.py_buffer(values)]
        _, ends, taken = pa.Array.from_buffers(pa.large_binary(), len(self), buffers).take(rows).buffers()
        offsets = np.frombuffer(ends, np.int64, len(rows) + 1) // size
        return Ragged(np.ndarray((offsets[-1], *values.shape[1:]), values.dtype, taken), offsets)


def values_of(column: np.ndarray | Ragged) -> np.ndarray:
    return column.values if isinstance(column, Ragged) else column


@dataclass(frozen=True)
class Rows:
    """A column is a NumPy array with a first axis of rows, a `Ragged`, or an Arrow array that is only carried along."""

    columns: dict[str, Any]
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def plus(self, columns: dict[str, Any]) -> "Rows":
        return Rows(self.columns | columns, self.size)

    def slice(self, start: int, stop: int) -> "Rows":
        return Rows({name: column[start:stop] for name, column in self.columns.items()}, stop - start)

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows({name: _take(column, rows) for name, column in self.columns.items()}, len(rows))

    @staticmethod
    def concat(parts: Sequence["Rows"], order: np.ndarray | None = None) -> "Rows":
        """With `order`, takes those rows of the result, each column while it is still in the cache."""
        if len(parts) == 1 and order is None:
            return parts[0]
        columns = {}
        for name in parts[0].columns:
            column = _concat([part[name] for part in parts])
            columns[name] = column if order is None else _take(column, order)
        return Rows(columns, sum(map(len, parts)) if order is None else len(order))


def cut(chunks: Iterator[Rows], sizes: Iterable[int]) -> Iterator[Rows]:
    """The same rows in pieces of the given sizes. A piece of size zero has no columns."""
    chunk, used = Rows({}, 0), 0
    for size in sizes:
        parts = []
        while size:
            if used == len(chunk):
                chunk, used = next(chunks), 0
            count = min(size, len(chunk) - used)
            parts.append(chunk.slice(used, used + count))
            used, size = used + count, size - count
        yield Rows.concat(parts) if parts else Rows({}, 0)


def _take(column: Any, rows: np.ndarray) -> Any:
    # "wrap" skips NumPy's slower checked path; the rows are in range.
    return column.take(rows, axis=0, mode="wrap") if isinstance(column, np.ndarray) else column.take(rows)


def _concat(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if isinstance(parts[0], Ragged):
        return Ragged.of(np.concatenate([p.values for p in parts]), np.concatenate([p.lengths for p in parts]))
    return pa.concat_arrays(parts)
