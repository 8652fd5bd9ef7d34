"""A stuck kernel ends the job, and NCCL's flight recorder names the rank. Every kernel here ends by itself."""

import re
import time

import pytest
import torch
import torch.distributed as dist

from shardrec.sharding.distributed.ranks import join
from shardrec.sharding.distributed.watchdog import Watchdog
from tests.support.ranks import exit_codes, run_ranks, start_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="it needs a GPU")]

LIMIT = 4
STUCK_CYCLES = 18 * 10**9
"""Of the GPU's clock: 9 s at 2 GHz, and 15 s at 1.2 GHz."""


def warm_up(folder=None):
    """Connecting and loading kernels may take longer than the limit, so that is lowered afterwards."""
    ranks = join()
    values = torch.ones(1024, device=ranks.device)
    torch.cuda._sleep(1000)
    if ranks.size > 1:
        dist.all_reduce(values)
    values.sum().item()
    ranks.barrier()
    if ranks.size > 1:
        dist.all_reduce(values)  # The watchdog counts from the last exchange.
    values.sum().item()
    time.sleep(1.5)
    Watchdog.running.limit = LIMIT
    if folder:
        Watchdog.running.report = (folder / f"message-{ranks.rank}").write_text
    return ranks, values


def stick(folder, meeting):
    ranks, values = warm_up(folder)
    if ranks.rank == ranks.size - 1:
        torch.cuda._sleep(STUCK_CYCLES)
    if meeting == "exchange":
        dist.all_reduce(values)
    values.sum().item()
    ranks.barrier()


@pytest.mark.parametrize(
    ("size", "meeting", "message"),
    [
        (2, "exchange", r"nccl:all_reduce \(collective \d+\) has not finished in 4 s: rank 1 \(on \S+\) never started"),
        (2, "message", r"the GPU of rank 1 \(on \S+\) has not finished its work in 4 s, and its host is in stick"),
        (1, "message", r"the GPU of rank 0 \(on \S+\) has not finished its work in 4 s, and its host is in stick"),
    ],
)
def test_a_stuck_kernel_ends_the_job(tmp_path, monkeypatch, size, meeting, message):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    codes = exit_codes(start_ranks(tmp_path, size, stick, tmp_path, meeting), timeout=90)
    assert codes == [1] * size
    assert (tmp_path / "message-0").exists(), [path.read_bytes() for path in tmp_path.glob("failure-*")]
    assert re.match(message, (tmp_path / "message-0").read_text())


def work_without_exchanges():
    ranks, values = warm_up()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        values.zero_()
        time.sleep(2.5)  # The watchdog records its events meanwhile.
    end = time.monotonic() + LIMIT
    while time.monotonic() < end:
        graph.replay()
        torch.cuda._sleep(10**8)
        assert values.sum().item() == 0
    return ranks.all_to_all_rate


def test_a_busy_gpu_is_no_hang_and_a_capture_is_left_alone():
    first, second = run_ranks(2, work_without_exchanges)
    assert first == second > 1e6
