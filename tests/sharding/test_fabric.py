"""A job says how fast its ranks exchange, and warns of GPUs that are left with TCP."""

import logging
import time

import pytest
import torch
import torch.distributed as dist

from shardrec.sharding.distributed.fabric import log_rate
from shardrec.sharding.distributed.ranks import Ranks, join
from tests.support.ranks import run_ranks


def rate_with_a_delay(seconds):
    exchange = dist.all_to_all_single

    def slowly(*tensors):
        exchange(*tensors)
        time.sleep(seconds if dist.get_rank() == 1 else 0)

    dist.all_to_all_single = slowly
    return join().all_to_all_rate


def test_all_ranks_get_the_rate_of_the_slowest():
    first, second = run_ranks(2, rate_with_a_delay, 0.25)
    assert first == second and 0 < first <= (512 << 10) / 0.25


@pytest.mark.parametrize(
    ("device", "size", "local_size", "rate", "line", "leaving"),
    [
        ("cuda", 64, 8, 0.3e9, "64 ranks on 8 hosts: 300 MB/s from each rank", "2.1 GB/s"),
        ("cuda", 64, 8, 1.5e9, "1.5 GB/s", None),  # One link of 100 Gb/s for each host.
        ("cuda", 2, 1, 1.5e9, "2 hosts", "1.5 GB/s"),
        ("cuda", 8, 8, 0.3e9, "one host", None),
        ("cpu", 64, 8, 0.1e9, "100 MB/s", None),
    ],
)
def test_gpus_on_several_hosts_warn_of_a_rate_like_tcps(monkeypatch, device, size, local_size, rate, line, leaving):
    said = []
    for level in ("info", "warning"):
        monkeypatch.setattr(logging.getLogger("shardrec.sharding.distributed.fabric"), level, said.append)
    log_rate(Ranks(0, size, local_size, torch.device(device), all_to_all_rate=rate))
    assert line in said[0]
    assert [text.partition(" leaves")[0] for text in said[1:]] == ([f"only {leaving}"] if leaving else [])
