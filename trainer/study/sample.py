"""Raw labelled rows held in memory, and a run's predictions for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardrec.sharding.engine import Engine
from shardrec.trainer.data.partition import Span
from shardrec.trainer.data.reader import Encode, ParquetSource, Seed, Source
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.features import columns
from shardrec.trainer.features.keys import keys_of
from shardrec.trainer.study.intervals import Labelled
from shardrec.trainer.tasks.ranking import RankingTask

_MOST_SCANNED = 1 << 22
_PLACES = 64
_MOST_VALUES = 1 << 24
_CHUNK_ROWS = 1 << 14


def target_columns(task: RankingTask) -> list[str]:
    return [*task.target.columns(), *filter(None, [task.config.data.group])]


def has_negatives(task: RankingTask, addresses: Sequence[str]) -> bool:
    """Under `negatives.draw`, data may hold only positives, which say nothing without drawn negatives."""
    label = task.target.label
    if not task.config.negatives.draw:
        return True
    if label not in task.dataset(addresses).types:
        return False
    return bool((columns.labels(label, draw(task, addresses, [label], _MOST_SCANNED)[label], True) < 1).any())


def draw(task: RankingTask, addresses: Sequence[str], names: Sequence[str], most: int) -> pa.RecordBatch:
    """About `most` random rows, or all. Of large data, only some evenly spaced spans are scanned."""
    data = task.dataset(addresses)
    data.require(names)
    types = {name: data.common_type(name) for name in names}
    source = ParquetSource(data, names, lambda batch: Rows({n: batch[n].cast(t) for n, t in types.items()}, len(batch)))
    scanned = min(data.rows, _MOST_SCANNED)
    starts = [data.rows * place // _PLACES for place in range(_PLACES)]
    spans = [(0, scanned)] if scanned == data.rows else [(start, start + scanned // _PLACES) for start in starts]
    share = min(most, max(1000, _MOST_VALUES / data.values_per_row(names))) / scanned
    random = np.random.default_rng(0)
    parts = [rows.take(np.flatnonzero(random.random(len(rows)) < share)) for rows in source.read(spans)]
    return pa.record_batch(Rows.concat(parts).columns)


def labelled(task: RankingTask, batch: pa.RecordBatch) -> Labelled:
    target, group = task.target, task.config.data.group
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


def predictions_for(task: RankingTask, engine: Engine, source: Source) -> Iterator[tuple[Rows, np.ndarray]]:
    """This rank's rows, with their logits or predicted values."""
    for rows, result in task.infer(engine, source):
        assert result.predictions is not None
        yield rows, result.predictions.cpu().numpy()


def predict_batch(task: RankingTask, engine: Engine, batch: pa.RecordBatch) -> np.ndarray:
    source = BatchSource(batch, task.features.encode, len(batch))
    return np.concatenate([predictions for _, predictions in predictions_for(task, engine, source)])
