"""What the loop needs to know about a family of models."""

import importlib
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np
import torch

from shardrec.models import catalog
from shardrec.models.inputs import Lookup, Schema
from shardrec.models.network import Network, Result
from shardrec.models.objectives import Objective
from shardrec.models.options import DataSize
from shardrec.models.regulariser import Regulariser
from shardrec.sharding.batch import Batch
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.sharding.engine import Engine
from shardrec.sharding.planner.exchanges import USUAL_LENGTH, inference_rows
from shardrec.sharding.shards import initialise
from shardrec.trainer.config.features import Feature, table_owners
from shardrec.trainer.config.schema import Config, ResolvedConfig
from shardrec.trainer.data.batches import Sampler, steps
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.overlap import require_held_out
from shardrec.trainer.data.partition import EpochPartition
from shardrec.trainer.data.reader import Source
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.features.counting import MIN_COUNT
from shardrec.trainer.features.fit import Target, fit_features
from shardrec.trainer.features.store import load_features, save_features
from shardrec.trainer.features.transform import Features
from shardrec.trainer.io.storage import Location
from shardrec.trainer.metrics.pointwise import Metrics
from shardrec.trainer.run import pretrained, warm_start
from shardrec.trainer.run.earlier_run import EarlierRun

INFERENCE_BATCH = {"cpu": 2048, "cuda": 16_384}
"""The most rows on each rank. Long lists, wide rows and many ranks make it fewer."""
_STARTED = "started:"
"""With a table's name, the key in the features' statistics of how many of its rows came from its `start`."""


class Task(ABC):
    """Every method runs on all ranks together. `config` gains its defaults once the features are known."""

    features: Features
    monitor: str
    """The default validation metric."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.config, self.ranks = config, ranks
        self.shift = 0.0
        """The objective's, in the checkpoint that this task was opened for."""
        self._datasets: dict[tuple[str, ...], Dataset] = {}
        self.check_stop: Callable[[], None] = lambda: None
        """Raises if the job has been told to stop. All ranks must call it equally often."""

    @property
    def resolved(self) -> ResolvedConfig:
        assert isinstance(self.config, ResolvedConfig)
        return self.config

    @abstractmethod
    def fit(self) -> None:
        """Sets `features` from the training data."""

    @abstractmethod
    def objective(self) -> Objective: ...

    @abstractmethod
    def source(self) -> Source:
        """An epoch's examples."""

    @abstractmethod
    def check(self, data: Sequence[str]) -> None:
        """Refuses, before any training, data that `evaluate` could not use."""

    @abstractmethod
    def evaluate(self, engine: Engine, data: Sequence[str], most_steps: int | None = None) -> Metrics:
        """The result holds "rows"."""

    def require_held_out(self) -> None:
        data = self.config.data
        judged = {key: self.dataset(d) for key, d in {"data.valid": data.valid, "data.test": data.test}.items() if d}
        if judged:
            require_held_out(self.dataset(data.train), judged, self.ranks)
            if self.config.start_from:
                warm_start.require_never_trained_on(self.config.start_from, judged, self.ranks)

    def fit_features(
        self, specs: dict[str, Feature], data: Dataset, target: Target | None = None, min_count: int = MIN_COUNT
    ) -> Features:
        """Fits `specs`. A table with `start` gets its source's ids and width."""
        starts = pretrained.open_starts(specs, self.ranks)
        known = Features({}, {table: start.space() for table, start in starts.items()})
        specs, limit = pretrained.with_widths(specs, starts), self.config.data.max_vocabulary
        features = fit_features(specs, data, self.ranks, limit, target, min_count, known)
        features.statistics |= {_STARTED + table: space.rows for table, space in known.spaces.items()}
        return features

    def pretrain(self) -> None:  # noqa: B027
        """Trains any models that a new run starts from. It comes before this model's tables take their memory."""

    def sampler(self) -> Sampler | None:
        return None

    def row_weight(self) -> float | None:
        """The mean weight of what the sampler makes of a row, or None if each example has a weight of 1."""
        return None

    def fit_shift(self, engine: Engine) -> float:
        """The objective's `shift` for the engine's present weights."""
        return 0.0

    def no_better_than_constant(self, metrics: Metrics, training_loss: float | None) -> bool:
        """`metrics` is empty where the run has no data to evaluate."""
        return False

    def schema(self) -> Schema:
        return self.features.schema(regularised=bool(self.config.tables.regularisation))

    def size(self) -> DataSize:
        used = sum(int((counts > 0).sum()) for counts in self.features.counts.values())
        return DataSize(self.source().rows, max(used, 1))

    def frozen_tables(self) -> set[str]:
        return {table for table, owner in table_owners(self.features.specs).items() if owner.frozen}

    def counts(self) -> dict[str, np.ndarray]:
        """How often an epoch uses each row, for the regulariser."""
        return self.features.counts

    def network(self, training: bool) -> Network:
        torch.manual_seed(self.config.train.seed)
        model = catalog.build(self.schema(), self.config.model)
        regulariser = None
        if training and model.lookups and (strength := self.config.tables.regularisation):
            counts = {table: torch.tensor(counts) for table, counts in self.counts().items()}
            for table in counts:  # Decay towards zero would erase what was learned elsewhere, for rare ids first.
                counts[table][: int(self.features.statistics.get(_STARTED + table, 0))] = torch.inf
            regulariser = Regulariser(model.lookups, counts, int(self.features.statistics["rows"]), strength)
        network = Network(model, self.objective(), regulariser, self.frozen_tables())
        network.zero_collision = self.features.zero_collision()
        network.longest = {read.feature: most for read in model.lookups if (most := self.longest(read.feature))}
        network.counts, network.counted_examples = self.features.counts, int(self.features.statistics.get("rows", 0))
        if training:
            network.growth = 1 + (self.config.negatives.draw or 0)
        return network

    def longest(self, feature: str) -> int | None:
        """The most ids that an example can have in a lookup, if that is known."""
        return self.features.longest(feature) if feature in self.features.specs else None

    def inference_length(self, lookup: Lookup) -> int:
        """Ids to allow for in each example. A list that nothing cuts goes by its table's use in training."""
        if longest := self.longest(lookup.feature):
            return longest
        uses = self.features.counts.get(lookup.table.ids or lookup.table.name, np.zeros(0)).sum()
        return max(USUAL_LENGTH, math.ceil(uses / self.features.statistics["rows"]))

    def inference_rows(self, lookups: Sequence[Lookup]) -> int:
        """Examples on each rank in a step of inference."""
        lengths = {lookup.feature: self.inference_length(lookup) for lookup in lookups}
        return inference_rows(lookups, lengths, self.ranks.size, INFERENCE_BATCH[self.ranks.device.type])

    def start(self, engine: Engine) -> None:
        """Gives a new run its first weights."""
        initialise(engine.shards(), engine.tables, self.config.train.seed)
        if self.config.start_from:
            warm_start.carry_over(EarlierRun.open(self.config.start_from, self.ranks), engine)
        else:
            pretrained.fill_tables(self.features.specs, self.features.spaces, engine)

    def save(self, folder: Location) -> None:
        """Stores what `fit` found. Only rank 0 calls it."""
        save_features(self.features, folder)

    def load(self, folder: Location) -> None:
        self.features = load_features(folder)

    def dataset(self, addresses: Sequence[str]) -> Dataset:
        key = tuple(addresses)
        if key not in self._datasets:
            self._datasets[key] = Dataset(key, self.ranks)
        return self._datasets[key]

    def infer(
        self, engine: Engine, source: Source, sampler: Sampler | None = None, most_steps: int | None = None
    ) -> Iterator[tuple[Rows, Result]]:
        """This rank's span of the rows, in order, with the network's results."""
        growth = (sampler.growth if sampler else None) or 1
        batch = max(1, self.inference_rows(engine.network.model.lookups) // growth) * self.ranks.size
        partition = EpochPartition([(0, source.rows)], batch, self.ranks.size)
        waiting: deque[Rows | None] = deque()

        def batches() -> Iterator[Batch]:
            with closing(steps(source, partition, engine.network, self.ranks, sampler=sampler)) as coming:
                for step in islice(coming, most_steps):
                    waiting.append(None if step.filler else step.rows)
                    yield step.batch

        for result in engine.infer(batches()):
            self.check_stop()
            if (rows := waiting.popleft()) is not None:
                yield rows, result


def make_task(config: Config, ranks: Ranks) -> Task:
    """Each module in this folder names its task class `TASK`."""
    family = catalog.find(config.model.name).family
    return importlib.import_module(f"shardrec.trainer.tasks.{family}").TASK(config, ranks)
