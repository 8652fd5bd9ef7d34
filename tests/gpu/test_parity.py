"""Parity and resume on every GPU of this machine, with the settings that only CUDA has. `make test-gpu` runs them."""

import numpy as np
import pytest
import torch

from shardrec.launch.local import on_ranks
from shardrec.sharding import slices
from shardrec.sharding.ranks import join
from tests.sharding.cases import Case, assert_same_changes, outcomes, plain_outcome, take_steps, whole_tables

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]

CACHED = {"host_memory": ["user", "item", "tags"], "cache_share": 0.5}
PLACEMENTS = ("table_wise", "row_wise", "column_wise", "table_row_wise")
RANKS = min(GPUS, 4)
"""The smallest table must leave each rank a row."""


def test_every_placement_optimizer_and_kernel_changes_as_the_plain_back_end(subtests):
    cases = [
        Case(optimizer, placement, regularised, settings)
        for placement in PLACEMENTS
        for optimizer in ("sgd", "adagrad", "rowwise_adagrad", "adam")
        for regularised, settings in ((False, {}), (True, {}), (False, CACHED))
        if (placement, optimizer) != ("column_wise", "rowwise_adagrad")
    ]
    for case, found in zip(cases, on_ranks(RANKS, outcomes, cases)):
        with subtests.test(f"{case} {case.settings}"):
            assert_same_changes(found, plain_outcome(case))


def test_lossy_settings_stay_close():
    cases = [Case("adagrad", "row_wise", settings={"dtype": "fp16"})]
    cases += [Case("sgd", "mixed", settings={"exchange": kind}) for kind in ("fp16", "bf16") if RANKS > 1]
    for case, found in zip(cases, on_ranks(RANKS, outcomes, cases)):
        assert_same_changes(found, plain_outcome(case), tolerance=0.1)


def unbroken_and_resumed(case):
    """The checkpoint goes into an engine with another plan, whose cache is warm and whose step count is wrong."""
    ranks, files = join(), {}
    first = case.engine(ranks)
    take_steps(first, [0, 1])
    index = slices.save(first.shards(), str(ranks.rank), files.__setitem__)
    second = Case(case.optimizer, "table_wise", settings=case.settings).engine(ranks)
    take_steps(second, [3, 1, 3])
    files = {name: data for theirs in ranks.gather(files) for name, data in theirs.items()}
    slices.load(second.shards(), [entry for theirs in ranks.gather(index) for entry in theirs], files.__getitem__)
    for name, tensor in second.dense_state().items():
        tensor.copy_(first.dense_state()[name])
    second.set_steps_taken(2)
    for engine in (first, second):
        take_steps(engine, [3, 1])
    return [whole_tables(engine.shards(), ranks) for engine in (first, second)]


@pytest.mark.parametrize("settings", [{}, CACHED], ids=["gpu", "cached"])
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_a_resumed_engine_goes_on_as_an_unbroken_one(optimizer, settings):
    unbroken, resumed = on_ranks(RANKS, unbroken_and_resumed, Case(optimizer, "row_wise", settings=settings))
    for key, values in unbroken.items():
        np.testing.assert_allclose(resumed[key], values, rtol=0, atol=1e-3 * np.abs(values).max(), err_msg=str(key))
