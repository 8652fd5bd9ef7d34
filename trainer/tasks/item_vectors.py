"""What the models that learn from sessions or edges share. They have no query tower: a query is made of items."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TypeVar

import numpy as np
import pyarrow as pa

from shardrec.models.errors import UserError, nearest
from shardrec.models.inputs import UNSEEN_ROW, Lookup
from shardrec.models.objectives import Objective
from shardrec.models.retrieval.catalog import GraphOptions, SessionOptions
from shardrec.models.retrieval.objectives import NegativeSampling
from shardrec.sharding.engine import Engine
from shardrec.trainer.config.features import Feature
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.data.rows import Ragged, Rows
from shardrec.trainer.features import columns, items
from shardrec.trainer.features.counting import fold_counts
from shardrec.trainer.features.infer import choose_features
from shardrec.trainer.metrics.links import LinkMetrics
from shardrec.trainer.metrics.pointwise import Metrics
from shardrec.trainer.sampling.sessions import Sessions, consecutive
from shardrec.trainer.search.exact import ExactTopK
from shardrec.trainer.tasks.retrieval import COUNTS, Queries, RetrievalTask

EDGES = ("sources", "targets", "weights")
_SESSION_FADING = 0.5

SessionOptionsT = TypeVar("SessionOptionsT", bound=SessionOptions)


class ItemVectorTask(RetrievalTask[SessionOptionsT]):
    monitor = "auc"
    reads_items = False
    """Whether the model can use `data.items`."""

    @abstractmethod
    def count(self, data: Dataset) -> np.ndarray:
        """How often training uses each row of the item table."""

    @property
    def edge_columns(self) -> tuple[str, str]:
        options = self.options
        return (options.source, options.target) if isinstance(options, GraphOptions) else ("source", "target")

    @cached_property
    def sides(self) -> Rows:
        return items.from_arrays(self.arrays, self.space.rows)

    def fit(self) -> None:
        config, item = self.config, self.options.item
        self.refuse("data.label", "data.group", "train.objective", *([] if self.reads_items else ["data.items"]))
        if not config.data.items:
            self.refuse("data.ignore", "data.infer", "data.crosses", why=" without data.items")
            for name in config.features.keys() - {item}:
                raise UserError(f'features: "{name}" has no effect on {self.options.name} without data.items.')
        data, feature = self.dataset(config.data.train), self.item_feature(config.features.get(item))
        if feature.frozen:
            raise UserError(f'features: {self.options.name} learns the vectors of "{item}", so they cannot be frozen.')
        first, *others = self.training_features(data)
        readers = {f"{item}:{n}": spec.model_copy(update={"table": item}) for n, spec in enumerate(others)}
        owner = feature.model_copy(update={"type": first.type, "column": first.column})
        self.features = self.fit_features({item: owner} | readers, data)
        fitted = self.features.specs[item].model_copy(update={"type": "id", "column": feature.column})
        self.features.specs = {item: self.item_feature(fitted)}
        self.arrays = self._fit_sides(self.dataset(config.data.items)) if config.data.items else {}
        counts = self.arrays[COUNTS] = self.count(data).astype(np.float32)
        if not counts.any():
            raise UserError(f"{data.name}: no two items are joined by an edge or share a session.")
        self.features.counts[item] = fold_counts(np.arange(len(counts)), counts, len(counts)).astype(np.float32)

    def training_features(self, data: Dataset) -> list[Feature]:
        """Those that read items from the training data."""
        self.refuse("data.weight", why=" with sessions")
        return [Feature(type="ids", column=self.options.session)]

    def sessions(self, booked: str | None = None) -> Sessions:
        return Sessions(self.space, self.options.session, self.options.times, 60 * self.options.gap_minutes, booked)

    def holds_edges(self, data: Dataset) -> bool:
        source, session = self.edge_columns[0], self.options.session
        if source not in data.types and session not in data.types:
            raise UserError(
                f'{data.name}: there is no column "{source}" for edges, and no list column "{session}" for sessions '
                f"(model.session).{nearest(session, data.types)}"
            )
        return source in data.types

    def edges(self, data: Dataset, weight: str | None = None) -> ParquetSource:
        """The EDGES of each row, as lists: its own edge, or each pair of consecutive items of its sessions."""
        if not self.holds_edges(data):
            sessions = self.sessions()

            def pairs(batch: pa.RecordBatch) -> Rows:
                sources, targets, lengths = consecutive(sessions.encode(batch))
                return _edge_rows([sources, targets, np.ones(len(sources))], lengths)

            return ParquetSource(data, sessions.columns(), pairs)

        def encode(batch: pa.RecordBatch) -> Rows:
            ends = [self.space.encode(column, batch[column]) for column in self.edge_columns]
            weights = columns.weights(weight, batch[weight]) if weight else np.ones(batch.num_rows)
            return _edge_rows([*ends, weights], np.ones(batch.num_rows, np.int64))

        return ParquetSource(data, [*self.edge_columns, *filter(None, [weight])], encode)

    def longest(self, feature: str) -> int | None:
        """A training example is a block of tokens, or a pair with its neighbourhoods, and not a row of the data."""
        return None

    def inference_length(self, lookup: Lookup) -> int:
        """An example is an item, with its side features."""
        side = self.sides.columns.get(lookup.feature)
        return max(1, int(side.lengths.max(initial=0))) if isinstance(side, Ragged) else 1

    def objective(self) -> Objective:
        return NegativeSampling()

    def check(self, data: Sequence[str]) -> None:
        next(self.edges(self.dataset(data)).read([(0, 1)]))

    def evaluate(self, engine: Engine, data: Sequence[str], most_steps: int | None = None) -> Metrics:
        metrics = LinkMetrics(self.catalogue(engine), self.arrays[COUNTS] > 0, self.options.top)
        for rows in islice(self.own_batches(self.edges(self.dataset(data))), most_steps):
            sources, targets = (rows[name].values if len(rows) else np.zeros(0, np.int32) for name in EDGES[:2])
            metrics.add(sources, targets, self.query_rows)
        return {name: value for name, value in metrics.result().items() if name != "cold_auc" or self.config.data.items}

    def no_better_than_constant(self, metrics: Metrics, training_loss: float | None) -> bool:
        return (metrics.get("auc") or 1) <= 0.5

    def queries(
        self, engine: Engine, catalogue: Callable[[], ExactTopK], data: Dataset, keep: Sequence[str]
    ) -> Iterator[Queries]:
        item = self.features.column(self.options.item)
        for column in (self.options.session, item, self.edge_columns[0]):  # Beside a session, an item is its answer.
            if column in data.types:
                return self.queries_like(catalogue(), data, column, keep)
        raise UserError(f'{data.name}: there is no column "{item}". Name the column of items with --like.')

    def fading(self, column: str) -> float:
        """A session's next item follows mostly from its last few. Any other list is a set."""
        return _SESSION_FADING if column == self.options.session else 1.0

    def _fit_sides(self, data: Dataset) -> dict[str, np.ndarray]:
        """The items that only `data` holds join the vocabulary, after the others."""
        config, item, trained = self.config, self.options.item, self.features
        given = {name: spec for name, spec in config.features.items() if name != item}
        for name in (name for name, spec in given.items() if spec.table == item):
            raise UserError(f'features: the side feature "{name}" cannot share the table of the items.')
        listed = {item: Feature(type="id", column=trained.specs[item].column, encoding="vocabulary", min_count=1)}
        data.require([trained.column(item)])
        infer = not given if config.data.infer is None else config.data.infer
        choice = config.data.model_copy(update={"infer": infer, "weight": None})
        specs = self.ranks.from_leader(lambda: choose_features(listed | given, choice, data))
        if len(specs) == 1:
            raise UserError(f"{data.name}: data.items needs a feature besides the item's id.")
        fitted = self.fit_features(specs, data, min_count=1)
        space, known = fitted.spaces[item], trained.spaces[item]
        new = np.flatnonzero(known.rows_of(space.keys) == UNSEEN_ROW)
        texts = pa.nulls(len(new), pa.large_binary()) if space.texts is None else space.texts.take(new)
        self.features = replace(
            fitted,
            specs=fitted.specs | trained.specs,
            spaces=fitted.spaces | {item: known.extended(space.keys[new], texts)},
            statistics=fitted.statistics | trained.statistics,
        )
        sides = items.read_sides(self.features, item, data)
        if len(new) == space.size:
            raise UserError(f'{data.name}: no "{trained.column(item)}" here is an item of the training data.')
        return items.as_arrays(sides)


def _edge_rows(values: list[np.ndarray], lengths: np.ndarray) -> Rows:
    return Rows({name: Ragged.of(column, lengths) for name, column in zip(EDGES, values)}, len(lengths))
