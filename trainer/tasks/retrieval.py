"""What the tasks of all retrieval models share: a vector for each item, and a search among them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, TypeVar, cast

import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from shardrec.models.errors import UserError
from shardrec.models.inputs import RESERVED_ROWS, Lookup, Table
from shardrec.models.network import Result
from shardrec.models.retrieval.catalog import RetrievalOptions
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.sharding.engine import Engine
from shardrec.sharding.planner.exchanges import USUAL_LENGTH, inference_rows
from shardrec.trainer.config.features import Feature
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.batches import Sampler
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.kept import keeping
from shardrec.trainer.data.partition import EpochPartition, Span
from shardrec.trainer.data.reader import ParquetSource, Seed
from shardrec.trainer.data.rows import Ragged, Rows, cut, offsets_of
from shardrec.trainer.features.ids import IdSpace
from shardrec.trainer.io.storage import Location
from shardrec.trainer.sampling.lists import item_lists, no_lists, owners_of
from shardrec.trainer.search.exact import ExactTopK, in_step
from shardrec.trainer.tasks.task import INFERENCE_BATCH, Task

FORMAT = 1
NUMBER = "number"
COUNTS = "counts"

OptionsT = TypeVar("OptionsT", bound=RetrievalOptions)
Carry = Callable[[pa.RecordBatch], dict[str, Any]]
"""Picks columns to carry along with the queries."""

_ARRAYS = "retrieval.safetensors"
_RECORD = "retrieval.json"
_LIKED = "liked"


@dataclass(frozen=True)
class Queries:
    rows: Rows
    vectors: np.ndarray
    history: Ragged
    """The table rows of the items that each query was made from."""

    @classmethod
    def none(cls, width: int) -> "Queries":
        return cls(Rows({}, 0), np.zeros((0, width), np.float32), no_lists())


@dataclass
class _Numbers:
    """A source whose rows hold their own numbers."""

    rows: int

    def read(self, spans: Sequence[Span], seed: Seed | None = None) -> Iterator[Rows]:
        return (Rows({NUMBER: np.arange(start, stop)}, stop - start) for start, stop in spans)


class RetrievalTask(Task, Generic[OptionsT]):
    arrays: dict[str, np.ndarray]
    """What `fit` found besides the features. COUNTS holds how often training uses each row of the item table."""

    @abstractmethod
    def item_inputs(self, items: np.ndarray) -> Rows:
        """An example for each of the table rows, from which the model makes its vector."""

    def item_vectors(self, result: Result) -> Tensor:
        assert result.predictions is not None
        return result.predictions

    @abstractmethod
    def queries(
        self, engine: Engine, catalogue: Callable[[], ExactTopK], data: Dataset, keep: Sequence[str]
    ) -> Iterator[Queries]:
        """This rank's span of `data`, in order and in step with the others. A query tower needs no `catalogue`."""

    @property
    def options(self) -> OptionsT:
        return cast(OptionsT, self.config.model)

    @property
    def space(self) -> IdSpace:
        return self.features.spaces[self.options.item]

    @property
    def query_rows(self) -> int:
        """Queries on each rank in a search. Every rank gets those of all, and serves the vectors of their items."""
        width = self.options.width
        items = Lookup(_LIKED, Table(self.options.item, self.space.rows, width, width), pooled=False)
        return inference_rows([items], {_LIKED: USUAL_LENGTH}, self.ranks.size, INFERENCE_BATCH[self.ranks.device.type])

    def refuse(self, *keys: str, why: str = "") -> None:
        """Settings that cannot take effect must keep their defaults."""
        default = Config(model=type(self.options)(name=self.options.name))
        for key in keys:
            if attrgetter(key)(self.config) != attrgetter(key)(default):
                raise UserError(f"{key} has no effect on {self.options.name}{why}.")

    def item_feature(self, given: Feature | None) -> Feature:
        """Every item keeps a row of its own, since its vector must be told from the others and given back by id."""
        item, feature = self.options.item, given or Feature(type="id")
        if feature.type != "id" or feature.table not in (None, item) or feature.encoding not in (None, "vocabulary"):
            raise UserError(f'features: "{item}" holds the items, so it must be an id with a vocabulary of its own.')
        if feature.width not in (None, self.options.width) or feature.min_count not in (None, 1):
            raise UserError(f'features: "{item}" holds the items, so its width is model.width and its min_count is 1.')
        return feature.model_copy(update={"encoding": "vocabulary", "min_count": None if feature.frozen else 1})

    def vector_blocks(self, engine: Engine) -> Iterator[tuple[int, Tensor]]:
        """This rank's span of the item vectors: the table row at which each block starts, and the block."""
        sampler = Sampler(lambda rows, _: self.item_inputs(rows[NUMBER]).plus({f"@{NUMBER}": rows[NUMBER]}))
        for rows, result in self.infer(engine, _Numbers(self.space.rows), sampler):
            vectors = self.item_vectors(result)
            if not vectors.isfinite().all():
                raise UserError("the model's vectors are no longer finite. Lower train.lr or tables.lr.")
            numbers = rows[f"@{NUMBER}"]
            real = torch.from_numpy(numbers >= RESERVED_ROWS).to(vectors.device)
            yield int(numbers[0]), vectors * real[:, None]

    def catalogue(self, engine: Engine) -> ExactTopK:
        first, stop = rank_span(self.space.rows, self.ranks)
        vectors = torch.empty(stop - first, self.options.width, device=self.ranks.device)
        for start, block in self.vector_blocks(engine):
            vectors[start - first :][: len(block)] = block
        return ExactTopK(vectors, first, self.ranks)

    def own_batches(self, source: ParquetSource) -> Iterator[Rows]:
        """This rank's span in batches, in step with the other ranks: a batch may be empty, and has no columns."""
        start, stop = rank_span(source.rows, self.ranks)
        size = self.query_rows
        sizes = (min(size, stop - low) for low in range(start, stop, size))
        return in_step(cut(source.read([(start, stop)]), sizes), Rows({}, 0), self.ranks)

    def fading(self, column: str) -> float:
        """In a query made from this column's list, what an item counts for beside the one after it."""
        return 1.0

    def queries_like(self, catalogue: ExactTopK, data: Dataset, column: str, keep: Sequence[str]) -> Iterator[Queries]:
        """A query is the direction of the item in `column`, or of the weighted sum of the items if it holds lists."""
        carry = keeping(data, keep)

        def encode(batch: pa.RecordBatch) -> Rows:
            return Rows({_LIKED: item_lists(column, batch[column], self.space)} | carry(batch), batch.num_rows)

        for rows in self.own_batches(ParquetSource(data, [column, *keep], encode)):
            liked = rows.columns.get(_LIKED, no_lists())
            items, places = np.unique(liked.values, return_inverse=True)
            vectors = catalogue.fetch(items)
            # Items without a vector do not age those before them.
            usable = offsets_of(np.count_nonzero(vectors, axis=1)[places] > 0)
            later = usable[liked.offsets[1:]][owners_of(liked)] - usable[1:]
            weights = (self.fading(column) ** later).astype(np.float32)
            ids, table, starts = map(torch.from_numpy, (places, vectors, liked.offsets[:-1]))
            if len(items):
                sums = F.embedding_bag(ids, table, starts, mode="sum", per_sample_weights=torch.from_numpy(weights))
            else:
                sums = torch.zeros(len(rows), catalogue.width)
            yield Queries(rows, F.normalize(sums, dim=1).numpy(), liked)

    def save(self, folder: Location) -> None:
        super().save(folder)
        (folder / _ARRAYS).write(safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in self.arrays.items()}))
        (folder / _RECORD).write_json({"format": FORMAT})

    def load(self, folder: Location) -> None:
        super().load(folder)
        (folder / _RECORD).read_versioned(FORMAT)
        try:
            self.arrays = safetensors.numpy.load((folder / _ARRAYS).read())
        except safetensors.SafetensorError as error:
            raise UserError(f"{folder / _ARRAYS}: the file is damaged: {error}") from error


def rank_span(rows: int, ranks: Ranks) -> Span:
    """The rows that `Task.infer` gives this rank."""
    return next(iter(EpochPartition([(0, rows)], ranks.size, ranks.size).share(ranks.rank)), (0, 0))
