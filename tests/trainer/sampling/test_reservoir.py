"""Samples of each key's rows are bounded and even, and do not depend on how the rows are divided."""

import numpy as np
import pytest

from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.sampling.reservoir import COUNT, PairSample, Reservoir, prioritised

KEYS = np.random.default_rng(0).zipf(1.5, 20_000) % 500


class Numbered:
    rows = len(KEYS)

    def read(self, spans):
        ((start, stop),) = spans
        for numbers in np.array_split(np.arange(start, stop), 9):
            yield Rows({"key": KEYS[numbers], "number": numbers}, len(numbers))


def filled(make, size):
    samples = [make() for _ in range(size)]
    for rank, sample in enumerate(samples):
        for rows in prioritised(Numbered(), Ranks(rank, size)):
            sample.add(rows)
            assert sum(map(len, sample.parts)) < 2 * 3000
    for sample in samples[1:]:
        samples[0].merge(sample)
    return samples[0].rows()


@pytest.mark.parametrize("make", [lambda: Reservoir("key", 3000, 2), lambda: PairSample("key", 1000)])
def test_any_rank_count_keeps_the_same_rows(make):
    one, five = filled(make, 1), filled(make, 5)
    np.testing.assert_array_equal(one["number"], five["number"])
    assert make().size * 0.9 < len(one) <= make().size
    assert one["number"].mean() == pytest.approx(len(KEYS) / 2, rel=0.06)


def test_every_key_is_kept_and_counted():
    rows = filled(lambda: Reservoir("key", 0, 2), 3)
    np.testing.assert_array_equal(np.bincount(rows["key"], rows[COUNT]), np.bincount(KEYS))
    np.testing.assert_array_equal(np.bincount(rows["key"]), np.bincount(KEYS).clip(max=2))
