"""Raw labelled rows held in memory, and a run's predictions for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardrec.trainer.build import Run
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.partition import Span, spaced_spans
from shardrec.trainer.data.reader import Encode, ParquetSource, Seed
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.features import columns
from shardrec.trainer.features.keys import keys_of
from shardrec.trainer.study.intervals import Labelled
from shardrec.trainer.tasks.ranking.labels import target_of

_MOST_SCANNED = 1 << 22
_PLACES = 64
_MOST_VALUES = 1 << 24
_CHUNK_ROWS = 1 << 14


def target_columns(config: Config) -> list[str]:
    return [*target_of(config).columns(), *filter(None, [config.data.group])]


def has_negatives(config: Config, data: Dataset) -> bool:
    """Under `negatives.draw`, data may hold only positives, which say nothing without drawn negatives."""
    label = config.data.label
    if not config.negatives.draw:
        return True
    if label not in data.types:
        return False
    return bool((columns.labels(label, draw(data, [label], _MOST_SCANNED)[label], True) < 1).any())


def draw(data: Dataset, names: Sequence[str], most: int) -> pa.RecordBatch:
    """About `most` random rows, or all. Of large data, only some evenly spaced spans are scanned."""
    data.require(names)
    types = {name: data.common_type(name) for name in names}
    source = ParquetSource(data, names, lambda batch: Rows({n: batch[n].cast(t) for n, t in types.items()}, len(batch)))
    spans = spaced_spans(data.rows, _MOST_SCANNED, _PLACES)
    share = min(most, max(1000, _MOST_VALUES / data.values_per_row(names))) / min(data.rows, _MOST_SCANNED)
    random = np.random.default_rng(0)
    parts = [rows.take(np.flatnonzero(random.random(len(rows)) < share)) for rows in source.read(spans)]
    return pa.record_batch(Rows.concat(parts).columns)


def labelled(config: Config, batch: pa.RecordBatch) -> Labelled:
    target, group = target_of(config), config.data.group
    labels = columns.labels(target.label, batch[target.label], target.binary)
    weights = columns.weights(target.weight, batch[target.weight]) if target.weight else np.ones(len(batch))
    units = np.arange(len(batch))
    if group:  # A row without a group stands alone.
        keys, _, present = keys_of(group, batch[group])
        units[slice(None) if present is None else present] = -1 - np.unique(keys, return_inverse=True)[1]
        units = np.unique(units, return_inverse=True)[1]
    return Labelled(np.maximum(labels, 0) if target.binary else labels, weights, units, target.binary)


@dataclass
class BatchSource:
    batch: pa.RecordBatch
    encode: Encode
    rows: int

    def read(self, spans: Sequence[Span], seed: Seed | None = None) -> Iterator[Rows]:
        for start, stop in spans:
            for first in range(start, stop, _CHUNK_ROWS):
                yield self.encode(self.batch.slice(first, min(_CHUNK_ROWS, stop - first)))


def predict_batch(run: Run, batch: pa.RecordBatch) -> np.ndarray:
    """The rows' logits or predicted values."""
    source = BatchSource(batch, run.fitted.features.encode, len(batch))
    return np.concatenate([predictions for _, predictions in run.inference().predictions(source)])
