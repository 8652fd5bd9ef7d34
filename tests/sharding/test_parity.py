"""The plan never changes the maths."""

import os
from functools import cache

import numpy as np
import pytest

from tests.sharding.cases import MIXED, Case, assert_same_changes, outcomes, plain_outcome
from tests.support.ranks import run_ranks

OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad")
CASES = [
    Case(optimizer, placement)
    for placement in ("table_wise", "row_wise", "column_wise", "table_row_wise", "replicated")
    for optimizer in OPTIMIZERS
    if (placement, optimizer) != ("column_wise", "rowwise_adagrad")
]
CASES += [Case("adagrad", placement, True) for placement in ("table_wise", "row_wise", "column_wise", "replicated")]
CASES += [Case("adagrad", "mixed"), Case("rowwise_adagrad"), Case("rowwise_adagrad", "replicated", model="lr")]
CASES += [Case(optimizer, "row_wise", regularised=True, model="lr") for optimizer in OPTIMIZERS]
CASES += [Case("adagrad", "column_wise", model="lr"), Case("rowwise_adagrad", "table_wise", True, model="fm")]
CASES += [Case("rowwise_adagrad", "table_wise", regularised, model="wide_deep") for regularised in (False, True)]
EXPECTED = {"mixed": set(MIXED.values()), "table_row_wise": {"table_row_wise", "row_wise"}}
LOSSY = [Case("sgd", "mixed", settings={"exchange": "fp16"}), Case("adagrad", "row_wise", settings={"dtype": "fp16"})]


@cache
def on_ranks(size):
    cases = CASES + LOSSY * (size == 2)
    return run_ranks(size, outcomes, cases)[0]


def on_hosts_of_two(cases):
    os.environ.update(LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(int(os.environ["RANK"]) % 2))
    return outcomes(cases)


# One test for each rank count, so that its ranks start once however the tests are spread over processes.
@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_placement_starts_and_changes_as_the_plain_back_end(size, subtests):
    for case, found in zip(CASES, on_ranks(size)):
        with subtests.test(str(case)):
            expected = plain_outcome(case)
            if case.placement:
                assert found.placements == EXPECTED.get(case.placement, {case.placement})
            for key, values in expected.start.items():
                np.testing.assert_array_equal(found.start[key], values)
            assert_same_changes(found, expected)


def test_table_row_wise_over_two_hosts():
    cases = [Case("rowwise_adagrad", "table_row_wise"), Case("adagrad", "mixed")]
    for case, found in zip(cases, run_ranks(4, on_hosts_of_two, cases)[0], strict=True):
        assert_same_changes(found, plain_outcome(case))


def test_fp16_exchange_and_fp16_tables_round_but_stay_close():
    for case, found in zip(LOSSY, on_ranks(2)[len(CASES) :], strict=True):
        assert_same_changes(found, plain_outcome(case), tolerance=0.05)
        with pytest.raises(AssertionError):
            assert_same_changes(found, plain_outcome(case), tolerance=5e-5)
