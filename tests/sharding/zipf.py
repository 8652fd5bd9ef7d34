"""A model with larger tables, and batches of Zipf ids in the order of a vocabulary."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

from shardrec.models import catalog
from shardrec.models.inputs import LABEL, IdFeature, Schema
from shardrec.models.network import Network
from shardrec.models.objectives import Binary
from shardrec.sharding.backends import make_engine
from shardrec.sharding.config import TablesConfig
from shardrec.trainer.data.batches import collate
from shardrec.trainer.data.rows import Ragged, Rows, values_of

EXAMPLES, COUNTED = 512, 50_000
SINGLE = (IdFeature("user", "user", 100_000), IdFeature("shop", "shop", 3000), IdFeature("hour", "hour", 26))
LISTS = (
    IdFeature("item", "item", 20_000),
    IdFeature("seen", "item", 20_000, "max"),
    IdFeature("words", "words", 100_000, "sum"),
)


def draw(features, examples, seed):
    """Lists hold 12 ids on average."""
    random = np.random.default_rng(seed)
    columns = {LABEL: random.integers(0, 2, examples).astype(np.float32)}
    for feature in features:
        lengths = random.integers(0, 25, examples) if feature.pooling else np.ones(examples, int)
        chances = np.arange(1, feature.rows + 1) ** -1.1
        ids = random.choice(feature.rows, lengths.sum(), p=chances / chances.sum())
        columns[feature.name] = Ragged.of(ids, lengths) if feature.pooling else ids
    return Rows(columns, examples)


@cache
def counts(features):
    sample, found = draw(features, COUNTED, 99), {}
    for feature in features:
        uses = np.bincount(values_of(sample.columns[feature.name]), minlength=feature.rows)
        found[feature.table] = uses + found.get(feature.table, 0)
    return found


def engine_and_batches(features, settings, ranks, steps=3, examples=EXAMPLES):
    """Each step has so many `examples` for each rank. One rank with as many in all gets the same steps."""
    torch.manual_seed(0)
    options = catalog.find("dnn").options(name="dnn", width=32, hidden=[4], batch_norm=False)
    network = Network(catalog.build(Schema(features), options), Binary(0.5))
    network.longest = {feature.name: 1 for feature in features if not feature.pooling}
    network.counts, network.counted_examples = counts(features), COUNTED
    order, first = [lookup.feature for lookup in network.model.lookups], ranks.rank * examples
    drawn = (draw(features, examples * ranks.size, step).slice(first, first + examples) for step in range(steps))
    pinned = ranks.device.type == "cuda"
    batches = [replace(collate(rows, order, np.int32, pinned), scale=1 / examples) for rows in drawn]
    return make_engine(network, TablesConfig(**settings), ranks, examples), batches
