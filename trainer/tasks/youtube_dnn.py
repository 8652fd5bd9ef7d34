"""Rows that hold a query and the item that was taken next."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shardrec.models.errors import UserError
from shardrec.models.inputs import MISSING_ROW, RESERVED_ROWS, WEIGHT
from shardrec.models.network import Result
from shardrec.models.objectives import Objective
from shardrec.models.retrieval.catalog import YouTubeOptions
from shardrec.models.retrieval.objectives import CANDIDATES, LOG_EXPECTED, SampledSoftmax
from shardrec.models.retrieval.youtube_dnn import AGE, ITEMS
from shardrec.sharding.engine import Engine
from shardrec.trainer.config.features import Feature
from shardrec.trainer.data.bad_value import BadValue
from shardrec.trainer.data.batches import Sampler
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.kept import keeping
from shardrec.trainer.data.reader import ParquetSource, Source
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.scans import own_span
from shardrec.trainer.data.weights import measure_weights
from shardrec.trainer.export.scorer import blank_rows
from shardrec.trainer.features import columns
from shardrec.trainer.features.infer import choose_features
from shardrec.trainer.features.items import without
from shardrec.trainer.features.transform import Features
from shardrec.trainer.metrics.pointwise import Metrics
from shardrec.trainer.metrics.retrieval import ListMetrics
from shardrec.trainer.sampling.lists import item_lists, joined, no_lists, spread
from shardrec.trainer.sampling.positives import Positives, is_positive
from shardrec.trainer.sampling.weighted import WeightedSampler
from shardrec.trainer.search.exact import ExactTopK, in_step
from shardrec.trainer.tasks.query_features import query_features, require_earlier_history
from shardrec.trainer.tasks.retrieval import COUNTS, Carry, Queries, RetrievalTask

_POSITIVES = "kept"
_RELEVANT = "@carry:relevant"
_WORTH = "@carry:worth"
_SEEN = "@carry:seen"
"""The whole of the given histories, of which the tower reads only the last `max_length` items."""

log = logging.getLogger(__name__)


class YouTubeTask(RetrievalTask[YouTubeOptions]):
    @property
    def monitor(self) -> str:  # type: ignore[override]
        return f"ndcg@{self.options.top[0]}"

    @property
    def query_features(self) -> Features:
        return without(self.features, self.options.item)

    def fit(self) -> None:
        config = self.config
        self.refuse("data.items", "train.objective")
        data = self.dataset(config.data.train)
        specs = self._choose_features(data)
        self.refuse("data.group")
        self.features = self.fit_features(specs, data)
        self._count_labels(data)
        if not self._histories() and (lists := [name for name in specs if self.features.is_list(name)]):
            log.warning(
                "No feature shares the items' table, so no history is left out of the lists. If one holds items, "
                f"give it as in: {lists[0]}: {{type: history, table: {self.options.item}}}"
            )
        self.ranks.from_leader(lambda: require_earlier_history(self.source(), self.options.item, self._histories()))

    def objective(self) -> Objective:
        return SampledSoftmax()

    def source(self) -> Source:
        data, weight, time = self.dataset(self.config.data.train), self.config.data.weight, self.options.time

        def encode(batch: pa.RecordBatch) -> Rows:
            extra = {WEIGHT: columns.weights(weight, batch[weight])} if weight else {}
            if time:
                oldest, newest = (self.features.statistics[key] for key in ("oldest", "newest"))
                extra[AGE] = ((newest - _times(time, batch)) / (newest - oldest or 1)).astype(np.float32)
            return self.features.encode(batch).plus(extra)

        names, threads = [*self.features.columns(), *filter(None, [weight, time])], torch.get_num_threads()
        if label := self._label(data):
            return Positives(data, names, encode, threads, label, self.arrays[_POSITIVES])
        return ParquetSource(data, names, encode, threads)

    def sampler(self) -> Sampler:
        item, count = self.options.item, self.options.negatives
        chances = (self.arrays[COUNTS] + 1.0) ** self.options.power
        chances[:RESERVED_ROWS] = 0
        noise, total = WeightedSampler.of(chances), chances.sum()

        def add_negatives(rows: Rows, random: np.random.Generator) -> Rows:
            negatives = noise.sample(count, random)
            candidates = np.concatenate([rows[item], negatives])
            expected = np.log(count * chances[negatives] / total).astype(np.float32)
            return rows.plus({item: spread(candidates, len(rows)), CANDIDATES: candidates, LOG_EXPECTED: expected})

        return Sampler(add_negatives)

    def row_weight(self) -> float | None:
        if not (weight := self.config.data.weight):
            return None
        data = self.dataset(self.config.data.train)
        label = self._label(data)

        def weights_of(batch: pa.RecordBatch) -> np.ndarray:
            weights = columns.weights(weight, batch[weight])
            return weights[is_positive(label, batch)] if label else weights

        return measure_weights(data, [weight, *filter(None, [label])], weights_of, self.ranks).mean

    def check(self, data: Sequence[str]) -> None:
        dataset = self.dataset(data)
        next(self._query_source(dataset, *self._judged(dataset)).read([(0, 1)]))

    def evaluate(self, engine: Engine, data: Sequence[str], most_steps: int | None = None) -> Metrics:
        dataset, catalogue, metrics = self.dataset(data), self.catalogue(engine), ListMetrics(self.options.top)
        for queries in self._queries(engine, self._query_source(dataset, *self._judged(dataset)), most_steps):
            rows = queries.rows
            judged = np.flatnonzero(rows.columns.get(_WORTH, ()))
            left_out = queries.history.take(judged) if self.options.leave_out_history else no_lists(len(judged))
            _, found = catalogue.top(queries.vectors[judged], max(self.options.top), left_out)
            if len(judged):
                metrics.add(found, rows[_RELEVANT].take(judged), rows[_WORTH][judged])
        return metrics.result(self.ranks)

    def item_inputs(self, items: np.ndarray) -> Rows:
        return self._blank_query.take(np.zeros(len(items), np.int64)).plus({self.options.item: items})

    def item_vectors(self, result: Result) -> Tensor:
        return result.details[ITEMS]

    def queries(
        self, engine: Engine, catalogue: Callable[[], ExactTopK], data: Dataset, keep: Sequence[str]
    ) -> Iterator[Queries]:
        return self._queries(engine, self._query_source(data, keep, keeping(data, keep)))

    def _queries(self, engine: Engine, source: Source, most_steps: int | None = None) -> Iterator[Queries]:
        def mine() -> Iterator[Queries]:
            for rows, result in self.infer(engine, source, most_steps=most_steps):
                assert result.predictions is not None
                yield Queries(rows, result.predictions.cpu().numpy(), rows[_SEEN])

        return in_step(mine(), Queries.none(self.options.width), self.ranks)

    def _query_source(self, data: Dataset, names: Sequence[str], carry: Carry) -> ParquetSource:
        features = self.query_features
        histories = {features.column(name) for name in self._histories()}

        def encode(batch: pa.RecordBatch) -> Rows:
            rows = features.encode(batch)
            seen = joined(
                [item_lists(column, batch[column], self.space, any_length=True) for column in histories], len(rows)
            )
            return rows.plus({self.options.item: np.zeros(len(rows), np.int32), _SEEN: seen} | carry(batch))

        return ParquetSource(data, [*features.columns(), *names], encode, torch.get_num_threads())

    def _judged(self, data: Dataset) -> tuple[list[str], Carry]:
        """Here the item column may hold a list: all the items that are right for the query."""
        column, label, weight = self.features.column(self.options.item), self._label(data), self.config.data.weight

        def carry(batch: pa.RecordBatch) -> dict[str, Any]:
            worth = columns.weights(weight, batch[weight]) if weight else np.ones(batch.num_rows, np.float32)
            relevant = item_lists(column, batch[column], self.space)
            return {_RELEVANT: relevant, _WORTH: worth * is_positive(label, batch) if label else worth}

        return [column, *filter(None, [label, weight])], carry

    def _label(self, data: Dataset) -> str | None:
        """Data without the default label column holds only positives."""
        label = self.config.data.label
        return label if label in data.types or label != "label" else None

    def _histories(self) -> list[str]:
        features = self.query_features
        return [n for n, spec in features.specs.items() if spec.reads_ids and features.table(n) == self.options.item]

    @cached_property
    def _blank_query(self) -> Rows:
        return blank_rows(self.query_features)

    def _choose_features(self, data: Dataset) -> dict[str, Feature]:
        config, item, time = self.config, self.options.item, self.options.time
        given = {item: self.item_feature(config.features.get(item))} | {
            name: spec for name, spec in config.features.items() if name != item
        }
        column = given[item].column or item
        data.require([column, *filter(None, [time])])
        infer = len(given) == 1 if config.data.infer is None else config.data.infer
        ignore = [*config.data.ignore, *filter(None, [time])]
        choice = config.data.model_copy(update={"infer": infer, "ignore": ignore})
        user, query = self.options.user, self.options.query
        specs = self.ranks.from_leader(lambda: choose_features(given, choice, data, [user], query))
        inferred = [name for name, spec in specs.items() if name not in given and not spec.of]
        return query_features(specs, inferred, self.options, data, self._label(data), self.ranks)

    def _count_labels(self, data: Dataset) -> None:
        column, label, time = self.features.column(self.options.item), self._label(data), self.options.time
        weight = self.config.data.weight
        ends = list(accumulate(rows for file in data.files for rows in file.groups))
        counts, kept, extremes = np.zeros(self.space.rows, np.int64), np.zeros(len(ends), np.int64), [np.nan]
        start, stop = own_span(data.rows, self.ranks)

        def encode(batch: pa.RecordBatch) -> Rows:
            items = self.space.encode(column, batch[column])
            positive = is_positive(label, batch) if label else np.ones(batch.num_rows, bool)
            if (nameless := positive & (items == MISSING_ROW)).any():
                raise BadValue(column, "holds null", "each training row needs its item", int(nameless.argmax()))
            if weight:  # Checked here, where an error can name the row of the file.
                columns.weights(weight, batch[weight])
            if time and len(times := _times(time, batch)[positive]):
                extremes.extend([times.min(), times.max()])
            return Rows({column: items[positive]}, batch.num_rows)

        for rows in ParquetSource(data, [column, *filter(None, [label, time, weight])], encode).read([(start, stop)]):
            np.add.at(counts, rows[column], 1)
            kept[np.searchsorted(ends, start, side="right")] += len(rows[column])  # A chunk lies in one row group.
            start += len(rows)
        self.arrays = {
            k: self.ranks.sum(torch.from_numpy(v)).numpy() for k, v in {COUNTS: counts, _POSITIVES: kept}.items()
        }
        if not self.arrays[_POSITIVES].any():
            raise UserError(f'{data.name}: column "{label}" is positive in no row, so there is nothing to learn.')
        if time:
            times = np.concatenate(self.ranks.gather(extremes))
            self.features.statistics |= {"oldest": float(np.nanmin(times)), "newest": float(np.nanmax(times))}


def _times(column: str, batch: pa.RecordBatch) -> np.ndarray:
    times = columns.numbers(column, batch[column])
    if (missing := np.isnan(times)).any():
        raise BadValue(column, "holds null", "each training row needs its time", int(missing.argmax()))
    return times


TASK = YouTubeTask
