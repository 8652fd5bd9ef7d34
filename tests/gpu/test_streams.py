"""The pipeline takes up a second CUDA stream only after a trial, which changes nothing."""

import logging
from unittest import mock

import numpy as np
import pytest

from shardrec.sharding.distributed.ranks import join
from shardrec.sharding.sharded.streams import OneStream
from tests.gpu.machine import GPUS
from tests.sharding.cases import Case, batches, take_steps, whole_tables
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu


class Racing(OneStream):
    """As if the memory of each request's places had been given to the next."""

    def hand_over(self, *made):
        if len(made) == 2:
            made[1].copy_(made[1].flip(0))


def trained(kind):
    """Whether the streams were taken up, the warnings, and the tables."""
    ranks = join()
    case = Case("adam", "row_wise") if GPUS else Case("adagrad", "row_wise")
    engine = case.engine(ranks)
    pipeline = engine.runner
    sound = pipeline.untried or OneStream()
    pipeline.untried = tried = {"none": None, "sound": sound, "racing": Racing() if ranks.rank else sound}[kind]
    with mock.patch.object(logging.Logger, "warning") as warn:
        list(engine.infer(batches(engine.network.model.lookups, ranks, [1, 3])))
        assert pipeline.untried is tried and pipeline.streams is not tried
        take_steps(engine, [0, 1, 3, 2, 1])
    assert pipeline.untried is None
    warnings = sum("second CUDA stream" in str(call) for call in warn.call_args_list)
    return pipeline.streams is tried, warnings, whole_tables(engine.shards(), ranks)


def each_kind():
    return [trained(kind) for kind in ("none", "sound", "racing")]


def test_all_ranks_step_aside_if_one_finds_a_difference_and_the_tables_end_the_same():
    for rank, (ordinary, sound, racing) in enumerate(run_ranks(2, each_kind)):
        assert sound[:2] == (True, 0) and racing[:2] == (False, int(rank == 0))
        for key, values in ordinary[2].items():
            for found in (sound, racing):
                np.testing.assert_allclose(found[2][key], values, rtol=0, atol=1e-3 * np.abs(values).max() * bool(GPUS))


def passes_the_trial(placements):
    passed = []
    for placement in placements:
        engine = Case("adagrad", placement).engine(join())
        engine.runner.untried = tried = engine.runner.untried or OneStream()
        take_steps(engine)
        passed.append(engine.runner.streams is tried)
    return passed


def test_every_route_passes_the_trial():
    assert run_ranks(2, passes_the_trial, ["mixed", "table_row_wise"]) == [[True, True]] * 2
