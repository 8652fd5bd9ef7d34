"""Real ranks send and look up what the plan says, and wait for the device at most once in a step."""

import os
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

from shardrec.models.errors import UserError
from shardrec.models.inputs import IdFeature
from shardrec.sharding.distributed.ranks import join
from shardrec.sharding.planner import exchanges
from tests.sharding.zipf import EXAMPLES, LISTS, SINGLE, engine_and_batches
from tests.support.ranks import run_ranks

STEPS = 3
CASES = {
    "planned": {},
    "row_wise": {"placement": {"*": "row_wise"}, "exchange": "fp16"},
    "table_wise": {"placement": {"*": "table_wise"}},
    "table_row_wise": {"placement": {"words": "table_row_wise", "user": "table_row_wise", "*": "replicated"}},
    "column_wise": {"placement": {"*": "column_wise"}, "optimizer": "sgd"},
}


class Wire:
    """Counts the bytes that leave this rank, as a ring would send them where a collective is no all-to-all."""

    def __init__(self, patch):
        self.sent, self.calls = 0, []
        for name in ("all_to_all_single", "all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor"):
            for known in {name, name.replace("_into", "").replace("_tensor", "_single")} & set(dir(dist)):
                patch.setattr(dist, known, partial(self.count, name, getattr(dist, known)))

    def count(self, name, collective, *tensors, **options):
        group = options.get("group")
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        named = dict(zip(("output", "input", "output_split_sizes", "input_split_sizes"), tensors)) | options
        if name == "all_to_all_single" and (splits := named.get("input_split_sizes")):
            self.sent += named["input"].nbytes * (1 - splits[rank] / max(sum(splits), 1))
        else:
            whole = max(each.nbytes for each in named.values() if isinstance(each, torch.Tensor))
            self.sent += whole * (1 - 1 / size) * (2 if name == "all_reduce" else 1)
        self.calls.append((name, bool(options.get("async_op"))))
        return collective(*tensors, **options)


def counted(settings):
    engine, batches = engine_and_batches(SINGLE + LISTS, settings, join(), STEPS)
    lookups = []

    def note(kernel, _, given):
        ids = given["offsets"][:: (len(given["offsets"]) - 1) // len(kernel.feature_dims)].diff()
        lookups.append(4 * int((ids * kernel.feature_dims).sum()))

    for kernel in engine.kernels:
        kernel.register_forward_pre_hook(note, with_kwargs=True, prepend=True)
    with pytest.MonkeyPatch.context() as patch:
        wire = Wire(patch)
        list(engine.train(iter(batches)))
    planned = engine.plan.as_json()["ranks"][engine.ranks.rank]
    return wire.sent / STEPS, planned["traffic"], sum(lookups) / STEPS, planned["lookups"]


def every_case():
    os.environ.update(LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(int(os.environ["RANK"]) % 2))
    return [counted(settings) for settings in CASES.values()]


@cache
def on_two_hosts_of_two():
    """For each case: [sent, as planned, looked up, as planned] by rank."""
    return dict(zip(CASES, np.array(run_ranks(4, every_case)).transpose(1, 2, 0)))


def test_four_ranks_send_and_look_up_what_was_planned_and_share_it_evenly(subtests):
    for name, (sent, planned, lookups, planned_lookups) in on_two_hosts_of_two().items():
        with subtests.test(name):
            np.testing.assert_allclose(sent, planned, rtol=0.1)
            np.testing.assert_allclose(lookups, planned_lookups, rtol=0.1)
            if name in ("planned", "row_wise"):
                assert lookups.max() < 1.3 * lookups.mean() and sent.max() < 1.3 * sent.mean()
    whole = on_two_hosts_of_two()["table_wise"][2]
    assert whole.max() > 2 * whole.mean()


class Waits(torch.overrides.TorchFunctionMode):
    """Reads of a tensor's values, but for FBGEMM's of the single numbers that it keeps on the host."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.Tensor.tolist, torch.Tensor.nonzero, torch.Tensor.numpy, torch.Tensor.cpu) and (
            args[0].numel() > 1
        )
        return func(*args, **kwargs or {})


def messages_and_waits(placements):
    found = []
    for placement in placements:
        features = (*SINGLE, IdFeature("ad", "ad", 900, width=8))
        engine, batches = engine_and_batches(features, {"placement": {"*": placement}}, join(), STEPS)
        with pytest.MonkeyPatch.context() as patch, Waits() as waits:
            wire = Wire(patch)
            list(engine.train(iter(batches)))
        assert all(in_background for _, in_background in wire.calls)
        found.append((sum(name == "all_to_all_single" for name, _ in wire.calls) / STEPS, waits.count / STEPS))
    return found


def test_single_ids_of_two_widths_need_one_wait_at_most_and_whole_tables_no_splits():
    found = run_ranks(2, messages_and_waits, ["row_wise", "table_wise", "replicated"])
    assert found == [[(7, 1), (6, 0), (0, 0)]] * 2  # Each width sends ids, rows and gradients.


def with_an_id_past_the_end(placement):
    engine, batches = engine_and_batches(SINGLE, {"placement": {"*": placement}}, join())
    batches[0].ids[EXAMPLES] = 3000
    list(engine.infer(iter(batches[:1])))


@pytest.mark.parametrize("placement", ["row_wise", "table_wise", "replicated"])
def test_an_id_past_the_end_never_reads_the_next_table_in_its_block(placement):
    with pytest.raises(RuntimeError, match=r"(?i)(bounds|out of range|idx >= num_rows|idx < num_rows)"):
        run_ranks(2, with_an_id_past_the_end, placement)


def refusal_of_a_lopsided_step():
    """Only the last rank has many distinct ids, and only one rank serves them."""
    engine, batches = engine_and_batches(LISTS[:2], {"placement": {"*": "table_wise"}}, join(), steps=1)
    if engine.ranks.rank < 2:
        batches[0].ids.zero_()
    exchanges.LIMIT = 10_000
    with pytest.raises(UserError) as refusal:
        list(engine.train(iter(batches)))
    return str(refusal.value)


def test_every_rank_refuses_a_step_that_would_overflow_on_one():
    (message,) = set(run_ranks(3, refusal_of_a_lopsided_step, timeout=60))
    assert 'the table_wise table "item", and the limit is 10,000' in message
