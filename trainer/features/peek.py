"""A quick look at raw columns, by one process."""

from collections.abc import Sequence
from itertools import accumulate

import pyarrow as pa

from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.partition import spaced_spans
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.data.rows import Rows

_VALUES = 4_000_000
_ROWS = 65_536
_PLACES = 8


def peek(data: Dataset, names: Sequence[str], most_rows: int = _ROWS) -> list[pa.RecordBatch]:
    """The first rows of a few row groups, spread over the data. Types may differ between the batches."""
    if not names:
        return []
    source = ParquetSource(data, names, lambda batch: Rows({"": _own_copy(batch)}, batch.num_rows))
    rows = int(max(64, min(most_rows, _VALUES // data.values_per_row(names))))
    starts = [0, *accumulate(file.groups[index] for file, index in source.groups)]
    return [chunk[""] for chunk in source.read(spaced_spans(data.rows, rows, _PLACES, starts[:-1]))]


def _own_copy(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A slice would keep all of the reader's batch in memory."""
    return pa.record_batch([pa.concat_arrays([array]) for array in batch.columns], batch.schema.names)
