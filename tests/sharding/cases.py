"""A small model with every kind of lookup, stepped on hand-dealt batches by either back end."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from shardrec.models import catalog
from shardrec.models.inputs import LABEL, WEIGHT, IdFeature, Schema, weights_key
from shardrec.models.network import Network
from shardrec.models.objectives import Binary
from shardrec.models.regulariser import Regulariser
from shardrec.sharding.backends import make_engine
from shardrec.sharding.clipping import Clipper
from shardrec.sharding.config import TablesConfig
from shardrec.sharding.distributed.ranks import Ranks, join
from shardrec.sharding.shards import initialise
from shardrec.trainer.data.batches import collate
from shardrec.trainer.data.rows import Ragged, Rows

FEATURES = (
    IdFeature("user", "user", 41),
    IdFeature("item", "item", 23),
    IdFeature("seen", "item", 23, "mean", weighted=True, history="history"),
    IdFeature("tags", "tags", 17, "mean"),
    IdFeature("words", "words", 29, "sum", cross=True),
    IdFeature("never", "never", 11, "mean"),
    IdFeature("topics", "topics", 13, "sum", weighted=True, width=8),
)
""""item" and "topics" are sequence lookups. The regulariser decays the bags' tables in every second step.
`wide_deep` gives "words" rows of one value. `lr` and `fm` take only the single ids, which one plain read serves."""

MIXED = {"user": "row_wise", "item": "column_wise", "words": "column_wise", "topics": "replicated", "*": "table_wise"}

EXAMPLES = (12, 7, 1, 9)
"""In each step. Ranks get unequal shares of 7 and 9, and only one gets the single example."""


@dataclass(frozen=True)
class Case:
    optimizer: str = "adagrad"
    placement: str | None = None
    regularised: bool = False
    settings: dict = field(default_factory=dict, hash=False)
    model: str = "deepfm"
    micro_batches: int = 1
    graphed: bool = False
    clip_norm: float | None = None

    def __str__(self):
        return f"{self.placement}-{self.optimizer}{'-regularised' * self.regularised}-{self.model}"

    def network(self):
        torch.manual_seed(0)
        deep = {"width": 11, "hidden": [8], "batch_norm": False} if self.model in ("deepfm", "wide_deep") else {}
        options = catalog.find(self.model).options(name=self.model, **deep)
        features = FEATURES[:2] if self.model in ("lr", "fm") else FEATURES
        model = catalog.build(Schema(features), options)
        counts = {table.name: torch.arange(table.rows) % 5 for table in model.tables}
        return Network(model, Binary(0.5), Regulariser(model.lookups, counts, 100, 0.05) if self.regularised else None)

    def engine(self, ranks):
        network = self.network()
        placement = {"*": self.placement} if self.placement else {}
        if self.placement == "table_row_wise":
            placement |= {read.table.name: "row_wise" for read in network.model.lookups if not read.pooled}
        if self.placement == "mixed":
            placement = MIXED
        settings = {"backend": "sharded", "optimizer": self.optimizer, "placement": placement} | self.settings
        engine = make_engine(network, TablesConfig(**settings), ranks, max(EXAMPLES))
        initialise(engine.shards(), engine.tables, seed=3)
        engine.dense_step.micro_batches, network.graphed = self.micro_batches, self.graphed
        engine.dense_step.clip = self.clip_norm and Clipper(network, engine.dense_optimizer, self.clip_norm)
        return engine


def examples(step):
    """The first step has no list that is not empty."""
    random, count = np.random.default_rng(step), EXAMPLES[step]
    columns = {LABEL: random.integers(0, 2, count).astype(np.float32), WEIGHT: 3 * random.random(count, np.float32)}
    for feature in FEATURES:
        if not feature.pooling:
            columns[feature.name] = random.integers(0, feature.rows, count)
            continue
        lengths = random.integers(0, 6, count) * (step > 0 and feature.name != "never")
        columns[feature.name] = Ragged.of(random.integers(0, feature.rows, lengths.sum()), lengths)
        if feature.weighted:
            weights = np.ones(lengths.sum(), "f") if feature.history else random.random(lengths.sum(), np.float32)
            columns[weights_key(feature.name)] = Ragged.of(weights, lengths)
    return Rows(columns, count)


def batches(lookups, ranks, steps=None):
    for step in steps or range(len(EXAMPLES)):
        rows = examples(step)
        start, stop = (len(rows) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        mine = rows.slice(start, stop) if start < stop else rows.slice(0, 1).plus({WEIGHT: np.zeros(1, "f")})
        batch = collate(mine, [lookup.feature for lookup in lookups])
        yield replace(batch, stride=-(-len(rows) // ranks.size), scale=ranks.size / float(rows[WEIGHT].sum()))


def take_steps(engine, steps=None):
    """Validates between the steps, which must change nothing."""
    engine.set_table_rate(0.1)
    engine.dense_optimizer.lr = 0.01
    lookups, steps = engine.network.model.lookups, list(steps or range(len(EXAMPLES)))
    list(engine.train(batches(lookups, engine.ranks, steps[:1])))
    list(engine.infer(batches(lookups, engine.ranks, [3, 1])))
    list(engine.train(batches(lookups, engine.ranks, steps[1:])))


def whole_tables(shards, ranks):
    """Every part of every table, put together from all ranks. A value that no rank holds is NaN. Replicas agree."""
    mine = [(s.table, s.part, s.row, s.column, s.tensor.float().cpu().numpy().copy()) for s in shards]
    pieces = [piece for theirs in ranks.gather(mine) for piece in theirs]
    whole = {}
    for key in {piece[:2] for piece in pieces}:
        own = [piece[2:] for piece in pieces if piece[:2] == key]
        whole[key] = np.full(np.max([np.add((row, column), v.shape) for row, column, v in own], axis=0), np.nan, "f")
        for row, column, values in own:
            place = whole[key][row : row + len(values), column : column + values.shape[1]]
            assert np.isnan(place).all() or np.array_equal(place, values)
            place[:] = values
    return whole


@dataclass
class Outcome:
    start: dict
    changes: dict
    """Of the weights, the optimizer state and the dense parameters."""
    placements: set | None = None


def outcome(case, ranks=None):
    engine = case.engine(ranks or join())

    def state():
        dense = engine.dense_optimizer.flat.cpu().numpy().copy()
        return whole_tables(engine.shards(), engine.ranks) | {("dense", ""): dense}

    start = state()
    take_steps(engine)
    changes = {key: values - start[key] for key, values in state().items()}
    plan = getattr(engine, "plan", None)
    return Outcome(start, changes, plan and {placed.placement for placed in plan.tables})


def outcomes(cases):
    return [outcome(case) for case in cases]


def plain_outcome(case):
    return outcome(replace(case, placement=None, settings={"backend": "plain"}), Ranks())


def assert_same_changes(found, expected, tolerance=1e-3):
    assert found.changes.keys() == expected.changes.keys()
    for key, change in expected.changes.items():
        assert np.abs(change).max() > 0 or key[0] == "never"
        np.testing.assert_allclose(
            found.changes[key], change, rtol=0, atol=tolerance * np.abs(change).max(), equal_nan=False, err_msg=str(key)
        )
