"""`shardrec plan`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torchrec.distributed import DistributedModelParallel
from typer.testing import CliRunner

from shardrec.launch.cli import app
from shardrec.models.errors import UserError
from shardrec.sharding.cluster import GIB, Cluster
from shardrec.sharding.collections import Collections
from shardrec.sharding.distributed.ranks import join
from shardrec.sharding.sharders import fuse_optimizer, sharders
from shardrec.trainer.config.loading import load_config
from shardrec.trainer.planning import _task_without_data, plan
from shardrec.trainer.train import fitted_task, training_engine
from tests.support.ranks import run_ranks
from tests.support.runs import make_config

BILLION = str(Path(__file__).parents[2] / "examples" / "billion_rows.yaml")
LARGE = {"user", "item", "query", "device"}


def sized(**rows):
    return [f"features.{name}={{type: id, encoding: hash, rows: {count}}}" for name, count in rows.items()]


def planned(*words, cluster="1x2", gpu=None, host_gib=None):
    return plan(load_config(*words), Cluster.described(cluster, gpu, host_gib))


def test_the_example_fits_its_cluster_with_no_data_and_no_gpu():
    result = CliRunner().invoke(app, ["plan", BILLION, "--cluster", "8x8", "--gpu", "h100", "--json"])
    found = json.loads(result.stdout)
    large = [table for table in found["tables"] if table["rows"] > 10**9]
    assert {table["name"] for table in large} == LARGE
    for table in large:
        assert (table["width"], table["kernel"]) == (128, "fused")
        assert (table["bytes"]["weights"], table["bytes"]["optimizer"]) == (512 * table["rows"], 4 * table["rows"])
    assert len(found["ranks"]) == 64
    assert max(rank["total"] for rank in found["ranks"]) <= found["room"] < 80 * GIB


def test_a_shortfall_is_measured_and_each_remedy_fits():
    words = [*sized(a=600_000_000, b=300_000_000), "model.name=dnn", "model.width=64", "tables.optimizer=adagrad"]
    with pytest.raises(UserError) as refusal:
        planned(*words, cluster="1x4", gpu="h100")
    need, excess, room = map(float, re.findall(r"([\d.]+) GiB", str(refusal.value)))
    assert need == pytest.approx(900e6 * 64 * 8 / 4 / GIB, abs=0.1)
    assert excess == pytest.approx(need - room, abs=0.11)

    *settings, hosts, rows = str(refusal.value).split("\n  - ")[1:]
    assert settings == ["tables.optimizer=rowwise_adagrad", "tables.host_memory=[a]"]  # fp16 alone is not enough.
    for setting in settings:
        planned(*words, setting, cluster="1x4", gpu="h100")
    assert hosts == "2 such hosts (2x4)"
    planned(*words, cluster="2x4", gpu="h100")
    most = int(re.sub(r"\D", "", rows))
    assert most > 240_000_000
    planned(*sized(a=most, b=most), *words[2:], cluster="1x4", gpu="h100")


def test_a_table_that_may_not_be_split_is_named():
    with pytest.raises(UserError, match=r'(?s)"a" needs 78\.2 GiB, which is .* more .*leaving out tables.placement'):
        planned(*sized(a=10**9, b=10), "tables.placement.a=table_wise", cluster="1x8", gpu="h100")


def test_host_memory_tables_leave_only_a_cache_on_the_gpu():
    words = [*sized(a=10**9, b=10), "tables.host_memory=a", "tables.cache_share=0.1"]
    found = planned(*words, cluster="1x1", gpu="24")
    cached, other = found.tables
    assert (cached.kernel, other.kernel) == ("fused_uvm_caching", "fused")
    assert cached.memory.weights == pytest.approx(0.1 * 80e9) and cached.memory.host > 80e9
    assert next(iter(found.sharding.plan.values()))["t0_a"].cache_params.load_factor == 0.1
    with pytest.raises(UserError, match="in host memory"):
        planned(*words, cluster="1x1", gpu="24", host_gib=64)


def test_small_tables_stay_whole_and_their_plan_is_short():
    found = planned(*sized(**{f"f{n}": 3 + 40 * n**3 for n in range(39)}), cluster="8x8", gpu="h100")
    assert {placed.placement for placed in found.tables} == {"table_wise"}
    assert len(found.describe().splitlines()) <= 12
    assert len(found.describe(every_table=True).splitlines()) > 39


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        (["tables.optimizer=adam"], {}, "only on CUDA"),
        (["tables.host_memory=a"], {}, "needs a GPU"),
        (["tables.host_memory=aa"], {"gpu": "t4"}, 'no table "aa". Did you mean "a"'),
        (["tables.cache_share=0.5"], {"gpu": "t4"}, "no effect without"),
        (["tables.exchange=bf16"], {}, "needs GPUs"),
        (["tables.exchange=fp16"], {"cluster": "1x1"}, "no effect on one rank"),
        (["tables.placement.a=column_wise"], {}, "one accumulator"),
        (["tables.placement.b=row_wise"], {"cluster": "1x8"}, "leave one of 8 ranks"),
        (["features.c={type: history, table: a}", "tables.placement.a=table_row_wise"], {}, "not pooled"),
        (["model.width=2048"], {"gpu": "t4"}, "take at most 2,048"),
        (["features.c=id"], {}, 'table "c" has a vocabulary.* needs data.train'),
        ([], {"cluster": "8"}, "HOSTSxRANKS"),
        ([], {"cluster": "9999x8"}, "the limit is"),
        ([], {"gpu": "h1000"}, 'Did you mean "h100"'),
    ],
)
def test_what_cannot_work_is_refused(words, options, message):
    with pytest.raises(UserError, match=message):
        planned(*sized(a=1000, b=3), *words, **options)


def trainings_plan(config):
    return training_engine(fitted_task(config, join())).plan.as_json()["tables"]


def test_training_follows_the_plan_that_was_shown(clicks):
    config = make_config(clicks / "train", tables__placement={"C1": "row_wise"})
    assert run_ranks(2, trainings_plan, config)[0] == plan(config, Cluster.described("1x2")).as_json()["tables"]


def first_rank_of_a_fake_cluster():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
    # Only pooled tables: a sequence collection gathers its shards' places, and a fake group cannot.
    settings = ["model.width=127", "tables.dtype=fp16", "tables.placement={a: table_row_wise, b: row_wise}"]
    config = load_config(*sized(a=10**9, b=10**9, c=100), *settings)
    found = plan(config, Cluster.described("8x8", "h100"))
    for entry in (entry for collection in found.sharding.plan.values() for entry in collection.values()):
        shards = entry.sharding_spec.shards
        assert [str(shard.placement) for shard in shards] == [f"rank:{r}/cuda:{r % 8}" for r in entry.ranks]
        shards[:] = [replace(shard, placement=f"rank:{rank}/meta") for shard, rank in zip(shards, entry.ranks)]
    module = Collections(_task_without_data(config).network(False).model.lookups, True, (), 64)
    fuse_optimizer(module.table_parameters(), config.tables)
    DistributedModelParallel(module, None, torch.device("meta"), found.sharding, sharders("bf16"), False)
    memory = found.rank_memory()[0]
    held = sum(shard.tensor.nbytes for shard in module.shards())
    dist.destroy_process_group()
    return held, memory.weights + memory.optimizer


def test_torchrec_builds_the_cuda_plan_as_it_was_counted():
    held, counted = run_ranks(1, first_rank_of_a_fake_cluster)[0]
    assert held == counted > 10 * GIB
