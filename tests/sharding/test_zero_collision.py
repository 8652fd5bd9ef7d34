"""Zero-collision hashing on real ranks."""

import numpy as np
import pytest
import torch

from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.models.inputs import LABEL, IdFeature, Schema
from shardrec.models.network import Network
from shardrec.models.objectives import Binary
from shardrec.sharding import slices
from shardrec.sharding.backends import make_engine
from shardrec.sharding.config import TablesConfig
from shardrec.sharding.distributed.ranks import Ranks, join
from shardrec.sharding.shards import initialise
from shardrec.sharding.zero_collision import KEYS
from shardrec.trainer.config.loading import override
from shardrec.trainer.data.batches import collate
from shardrec.trainer.data.rows import Ragged, Rows
from shardrec.trainer.jobs.scoring import evaluate
from shardrec.trainer.run.checkpoints import Checkpoints
from shardrec.trainer.run.folder import RunFolder
from shardrec.trainer.train import train
from tests.support.ranks import run_ranks
from tests.support.runs import make_config

ROWS = 200
ERAS = np.random.default_rng(0).integers(2, KEYS, (3, 120))
"""Each era has its own ids. One era's fit the table, and two do not."""


def network():
    torch.manual_seed(0)
    features = IdFeature("user", "user", ROWS), IdFeature("tags", "tags", ROWS, "max"), IdFeature("day", "day", 9)
    network = Network(catalog.build(Schema(features), catalog.find("lr").options(name="lr")), Binary(0.5))
    network.zero_collision = {"user", "tags"}
    return network


def batch(engine, keys, blank=None):
    """Every other id is a click. The feature named `blank` is missing."""
    columns = {
        "user": keys * (blank != "user"),
        "tags": Ragged.of(keys * (blank != "tags"), np.ones(len(keys), int)),
        "day": np.zeros(len(keys), int),
        LABEL: np.arange(len(keys), dtype="f") % 2,
    }
    return collate(Rows(columns, len(keys)), [read.feature for read in engine.network.model.lookups])


def through_the_eras(optimizer):
    ranks = join()
    engine = make_engine(network(), TablesConfig(optimizer=optimizer), ranks, 120)
    initialise(engine.shards(), engine.tables, seed=0)
    engine.set_table_rate(0.1)

    def scores(keys, blank):
        return next(iter(list(engine.infer(iter([batch(engine, keys, blank)]))))).predictions.numpy()

    list(engine.train(iter([batch(engine, np.zeros(120, int))])))  # One rank gets no id in the first step.
    right = []
    for keys in ERAS:
        list(engine.train(batch(engine, keys) for _ in range(14)))
        for blank in ("user", "tags"):
            found = scores(keys, blank)
            right.append(found[1::2].min() > found[::2].max())
    before = [shard.tensor.clone() for shard in engine.shards()]
    scores(np.arange(2, 122), None)
    return right, all(map(torch.equal, before, (shard.tensor for shard in engine.shards())))


@pytest.mark.parametrize(("size", "optimizer"), [(1, "adagrad"), (2, "rowwise_adagrad")])
def test_arriving_ids_get_rows_of_their_own_from_idle_ones(size, optimizer):
    for right, unchanged_by_inference in run_ranks(size, through_the_eras, optimizer):
        assert right == [True] * 6
        assert unchanged_by_inference


def tables_of(run):
    checkpoint = Checkpoints(RunFolder(run).checkpoints, Ranks()).latest()
    return {entry.key: values for entry, values in slices.stream(checkpoint.index, checkpoint.read)}


def unbroken_and_resumed(config, folder):
    metrics = train(override(config, {"out": str(folder / "unbroken")}))
    train(override(config, {"out": str(folder / "resumed"), "train.epochs": 1}))
    train(override(config, {"out": str(folder / "resumed")}))
    return metrics["test"], evaluate(folder / "resumed", config.data.test)


def test_a_run_resumes_exactly_and_only_on_as_many_ranks(clicks, tmp_path):
    # 100,000 rows admit ids every third step, so the first epoch's 8 steps end with some waiting.
    features = {"C1": {"type": "id", "encoding": "zero_collision", "rows": 100_000}, "C2": "id", "C3": "id"}
    settings = {"train__epochs": 2, "train__batch_size": 500, "train__warmup": 0, "train__decay": 0}
    config = make_config(clicks / "train", features=features, data__test=clicks / "test", model__name="fm", **settings)
    trained, evaluated = run_ranks(2, unbroken_and_resumed, config, tmp_path)[0]
    assert evaluated["auc"] == trained["auc"] > 0.6
    unbroken, resumed = tables_of(tmp_path / "unbroken"), tables_of(tmp_path / "resumed")
    assert unbroken.keys() == resumed.keys()
    assert all(torch.equal(unbroken[key], resumed[key]) for key in unbroken)

    more = override(config, {"out": str(tmp_path / "resumed"), "train.epochs": 3})
    for function, *arguments in ((train, more), (evaluate, more.out, config.data.test)):
        with pytest.raises(UserError, match=r'"C1" uses zero-collision hashing.* Run with 2 ranks, not 1'):
            run_ranks(1, function, *arguments)


def test_what_it_cannot_work_with_is_refused():
    for settings, words in [
        ({"backend": "plain"}, "zero-collision hashing needs sharded tables"),
        ({"placement": {"user": "table_wise"}}, "always row_wise"),
        ({"host_memory": ["user"]}, "would bypass the cache"),
    ]:
        with pytest.raises(UserError, match=words):
            make_engine(network(), TablesConfig(**settings), Ranks(), 8)
