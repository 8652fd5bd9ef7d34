"""Parity with the plain back end on the CPU, and resume, with the settings that only CUDA has."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from shardrec.models import catalog
from shardrec.models.inputs import LABEL, IdFeature, Schema
from shardrec.models.network import Network
from shardrec.models.objectives import Binary
from shardrec.sharding import slices
from shardrec.sharding.backends import make_engine
from shardrec.sharding.batch import Batch
from shardrec.sharding.config import TablesConfig
from shardrec.sharding.distributed.ranks import Ranks, join
from shardrec.sharding.shards import WEIGHTS, initialise
from tests.gpu.machine import GPUS, needs_a_gpu, on_each_rank_count, takes_managed_memory
from tests.sharding.cases import Case, assert_same_changes, outcomes, plain_outcome, take_steps, whole_tables
from tests.sharding.zipf import LISTS, SINGLE, engine_and_batches
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu

CACHED = {"host_memory": ["user", "item", "tags"], "cache_share": 0.5}
OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad", *["adam"] * bool(GPUS))
in_each_memory = pytest.mark.parametrize(
    "settings", [pytest.param({}, id="device"), pytest.param(CACHED, id="host", marks=takes_managed_memory)]
)


def assert_parity(ranks, cases, subtests, tolerance=1e-3):
    for case, found in zip(cases, run_ranks(ranks, outcomes, cases)[0], strict=True):
        with subtests.test(f"{case} {case.settings}"):
            assert_same_changes(found, plain_outcome(case), tolerance)


@on_each_rank_count
@in_each_memory
@pytest.mark.parametrize("placement", ["table_wise", "row_wise", "column_wise", "table_row_wise", "replicated", None])
def test_every_placement_and_optimizer_changes_as_the_plain_back_end(placement, settings, ranks, subtests):
    cases = [
        Case(optimizer, placement, regularised, settings)
        for optimizer in OPTIMIZERS
        for regularised in (False, True)
        if (placement, optimizer) not in (("column_wise", "rowwise_adagrad"), ("replicated", "adam"))
    ]
    if placement == "replicated" and settings:
        pytest.skip("a table in host memory is never replicated")
    assert_parity(ranks, cases, subtests)


@on_each_rank_count
def test_batches_of_single_ids_and_every_route_in_one_step(ranks, subtests):
    placements = ("table_wise", "row_wise", "replicated")
    cases = [
        Case("rowwise_adagrad", placement, True, model=model) for placement in placements for model in ("lr", "fm")
    ]
    assert_parity(ranks, [*cases, Case("adagrad", "mixed"), Case("adagrad", "mixed", True)], subtests)


@on_each_rank_count
def test_clipped_micro_batches_take_the_plain_back_ends_whole_steps(ranks, subtests):
    cases = [Case("adagrad", placement, True, clip_norm=0.05) for placement in (None, "row_wise", "table_wise")]
    in_parts = [replace(case, micro_batches=2, graphed=True) for case in cases]
    for case, found in zip(cases, run_ranks(ranks, outcomes, in_parts)[0], strict=True):
        with subtests.test(str(case)):
            assert_same_changes(found, plain_outcome(case))


EVERY_ROUTE = {"user": "table_wise", "shop": "row_wise", "hour": "replicated", "item": "row_wise"}
EVERY_ROUTE["words"] = "table_row_wise"


def changes_of_many_steps(settings, examples, ranks=None):
    ranks = ranks or join()
    engine, batches = engine_and_batches(SINGLE + LISTS, settings, ranks, steps=12, examples=examples // ranks.size)
    initialise(engine.shards(), engine.tables, seed=0)
    engine.set_table_rate(10)
    start = whole_tables(engine.shards(), ranks)
    for _ in engine.train(iter(batches)):
        if GPUS and not settings.get("backend"):  # The host gets ahead, as it does of a large model.
            torch.cuda._sleep(20_000_000)
    return {key: values - start[key] for key, values in whole_tables(engine.shards(), ranks).items()}


@on_each_rank_count
def test_a_request_made_a_step_ahead_spoils_no_step_that_is_under_way(ranks):
    found = run_ranks(ranks, changes_of_many_steps, {"optimizer": "sgd", "placement": EVERY_ROUTE}, 2400)[0]
    for key, change in changes_of_many_steps({"optimizer": "sgd", "backend": "plain"}, 2400, Ranks()).items():
        assert np.abs(found[key] - change).sum() < 0.01 * np.abs(change).sum(), key


def waits_in_a_step(placements):
    found = []
    for placement in placements:
        engine, batches = engine_and_batches(SINGLE, {"placement": {"*": placement}}, join(), steps=4)
        list(engine.train(iter(batches)))
        steps = engine.train(iter(batches * 2))
        next(steps)
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as caught:
            count = len(list(steps))
        torch.cuda.set_sync_debug_mode("default")
        found.append(sum("synchronizing CUDA" in str(warning.message) for warning in caught) / count)
    return found


@needs_a_gpu
def test_cuda_counts_one_wait_in_a_step_of_single_ids_and_none_without_splits():
    assert run_ranks(2, waits_in_a_step, ["row_wise", "table_wise", "replicated"])[0] == [1, 0, 0]


def test_tables_of_one_column_and_the_plain_back_end_itself(subtests):
    cases = [Case("rowwise_adagrad", regularised=True, model=model) for model in ("lr", "wide_deep")]
    assert_parity(1, cases + [Case(optimizer, settings={"backend": "plain"}) for optimizer in OPTIMIZERS], subtests)


@on_each_rank_count
def test_lossy_settings_stay_close(ranks, subtests):
    cases = [Case("adagrad", "row_wise", settings={"dtype": "fp16"})]
    exchanges = ["fp16", *["bf16"] * bool(GPUS)] if ranks > 1 else []
    assert_parity(
        ranks, cases + [Case("sgd", "mixed", settings={"exchange": kind}) for kind in exchanges], subtests, 0.1
    )


def rows_that_one_step_moves(rows):
    network = Network(
        catalog.build(Schema((IdFeature("a", "a", rows),)), catalog.find("dnn").options(name="dnn")), Binary()
    )
    engine = make_engine(network, TablesConfig(dtype="fp16"), join(), 2)
    engine.set_table_rate(0.1)
    (weights,) = (shard.tensor for shard in engine.shards() if shard.part == WEIGHTS)
    weights[-1] = 1
    batch = Batch(torch.tensor([5, rows - 1]), torch.ones(1, 2, dtype=torch.int32), [2], {LABEL: torch.arange(2.0)}, 2)
    list(engine.train(iter([batch])))
    weights[-1] -= 1
    return torch.cat([part.any(dim=1) for part in weights.split(1 << 24)]).nonzero().flatten().tolist()


def test_a_table_of_over_two_billion_values_is_updated_at_its_end():
    rows = 140_000_000 if GPUS else 1000
    assert run_ranks(1, rows_that_one_step_moves, rows) == [[5, rows - 1]]


def unbroken_and_resumed(case):
    """The checkpoint goes into an engine with another plan, whose cache is warm and whose step count is wrong."""
    ranks, files = join(), {}
    first = case.engine(ranks)
    take_steps(first, [0, 1])
    shards = slices.snapshot(first.shards(), 3)
    index = slices.save(shards, str(ranks.rank), lambda name, pieces: files.update({name: b"".join(pieces)}), 3)
    second = Case(case.optimizer, "table_wise", settings=case.settings).engine(ranks)
    take_steps(second, [3, 1, 3])
    files = {name: data for theirs in ranks.gather(files) for name, data in theirs.items()}
    index = [entry for theirs in ranks.gather(index) for entry in theirs]
    slices.load(second.shards(), index, lambda name, span: bytearray(files[name][slice(*span)]), 3)
    for name, tensor in second.dense_state().items():
        tensor.copy_(first.dense_state()[name])
    second.set_steps_taken(2)
    for engine in (first, second):
        take_steps(engine, [3, 1])
    return [whole_tables(engine.shards(), ranks) for engine in (first, second)]


@on_each_rank_count
@in_each_memory
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", pytest.param("adam", marks=needs_a_gpu)])
def test_a_resumed_engine_goes_on_as_an_unbroken_one(optimizer, settings, ranks):
    unbroken, resumed = run_ranks(ranks, unbroken_and_resumed, Case(optimizer, "row_wise", settings=settings))[0]
    for key, values in unbroken.items():
        np.testing.assert_allclose(resumed[key], values, rtol=0, atol=1e-3 * np.abs(values).max(), err_msg=str(key))
