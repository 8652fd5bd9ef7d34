"""Views and copies of arrays that seldom hand over Python's lock.

Most NumPy calls release the lock once, and most pyarrow calls several times, even to make a view. Between busy threads
each hand-over costs about 15 microseconds in which no Python runs, and their number caps the reader's rate.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

_SHORT_COPY_BYTES = 32 << 10
"""Copying this much takes about as long as a hand-over."""


def stored_values(array: pa.Array) -> np.ndarray:
    """A view of an array of integers or floats. Where it is null, the value is arbitrary."""
    dtype = np.dtype(array.type.to_pandas_dtype())
    if not len(array):
        return np.zeros(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def validity(array: pa.Array) -> np.ndarray:
    """Which values are not null, in an array of numbers or texts that has nulls."""
    bits = np.frombuffer(array.buffers()[0], np.uint8)[array.offset // 8 :]
    skipped = array.offset % 8
    return np.unpackbits(bits, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def concatenate(parts: Sequence[np.ndarray]) -> np.ndarray:
    """As `np.concatenate`."""
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    if any(part.shape[1:] != shape[1:] for part in parts):
        raise ValueError("the arrays differ in shape")
    out = np.empty(shape, np.result_type(*{part.dtype for part in parts}))
    copy_into(out, parts)
    return out


def copy_into(out: np.ndarray, parts: Sequence[np.ndarray]) -> None:
    """Fills a contiguous array with the parts' values, end to end. Short parts are copied under the lock."""
    flat, start = out.reshape(-1), 0
    for part in parts:
        place = flat[start : start + part.size]
        short = 0 < part.nbytes <= _SHORT_COPY_BYTES and part.flags.c_contiguous
        if short and part.dtype == out.dtype and part.dtype.kind in "iuf":
            place.data.cast("B")[:] = part.data.cast("B")
        else:
            np.copyto(place.reshape(part.shape), part)
        start += part.size
