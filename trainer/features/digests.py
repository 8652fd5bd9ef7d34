"""Lets the raw values of any column be compared."""

import numpy as np
import pyarrow as pa

from shardrec.trainer.config.features import MAX_LIST_LENGTH
from shardrec.trainer.features import columns
from shardrec.trainer.features.keys import hashed_ids

NULL = 0


def digests(column: str, array: pa.Array) -> np.ndarray:
    """An int64 for each value, equal where the values are. It is NULL for a null and for an empty list."""
    if columns.is_list(array.type):
        items, lengths = columns.lists(column, array, keep_last=MAX_LIST_LENGTH)
        sums = np.zeros(len(array), np.int64)
        np.add.at(sums, np.repeat(np.arange(len(array)), lengths), digests(column, items))
        return sums
    if pa.types.is_dictionary(array.type) and pa.types.is_floating(array.type.value_type):
        array = array.dictionary_decode()
    if pa.types.is_floating(array.type) or pa.types.is_decimal(array.type):
        array = array.cast(pa.float64(), safe=False).view(pa.int64())
    return hashed_ids(column, array)
