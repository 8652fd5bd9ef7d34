"""Where a sampler's steps vary in size, the ranks share the sizes well before each step is due."""

from types import SimpleNamespace

import pytest

from shardrec.sharding.distributed.ranks import Ranks, join
from shardrec.trainer.data.stream import _shared_sizes
from tests.support.ranks import run_ranks


def shared(count):
    ranks, given, ages = join(), [], []

    class Noting(Ranks):
        def start_sum(self, tensor):
            sent_at, wait = len(given), ranks.start_sum(tensor)
            return lambda: ages.append(len(given) - sent_at) or wait()

    sizes = ((number * (1 + ranks.rank)) % 7 + 1 for number in range(count))
    steps = (SimpleNamespace(batch=SimpleNamespace(examples=size), weight=size / 2) for size in sizes)
    for step, stride, weight in _shared_sizes(steps, Noting(ranks.rank, ranks.size)):
        given.append((step.batch.examples, stride, weight))
    return given, ages


@pytest.mark.parametrize("count", [1, 43])
def test_each_step_gets_its_own_sizes_from_a_message_sent_long_before(count):
    (first, ages), (second, _) = run_ranks(2, shared, count)
    assert len(first) == count
    for (mine, stride, weight), (theirs, *same) in zip(first, second, strict=True):
        assert [stride, weight] == same == [max(mine, theirs), (mine + theirs) / 2]
    assert len(ages) == -(-count // 8) and all(age >= 7 for age in ages[1:])
