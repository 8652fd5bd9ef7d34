"""Measures the all-to-all rate between the ranks. NCCL falls back to TCP in silence, and only the rate shows it."""

import logging
import time
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from shardrec.sharding.distributed.ranks import Ranks

_BYTES = {"cuda": 64 << 20, "cpu": 1 << 20}
"""What each rank exchanges in a round."""
_ROUNDS = 3
"""The first also makes the connections."""
_TCP_LIKE = 5e9
"""Bytes a second out of one host. A single RDMA link of 100 Gb/s carries more than twice as much."""

log = logging.getLogger(__name__)


def measure_rate(ranks: "Ranks") -> float:
    """Bytes a second that the slowest rank sends to the others on the tables' group, in its best round."""
    share = _BYTES[ranks.device.type] // ranks.size // 1024 * 1024 or 1024
    sent = torch.zeros(share * ranks.size, dtype=torch.uint8, device=ranks.device)
    received = torch.empty_like(sent)
    seconds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        dist.all_to_all_single(received, sent)
        received[0].item()  # Waits for the GPU.
        seconds.append(time.perf_counter() - start)
    return share * (ranks.size - 1) / max(ranks.gather(min(seconds)))


def log_rate(ranks: "Ranks") -> None:
    rate, hosts = ranks.all_to_all_rate or 0, ranks.size // ranks.local_size
    where = f"{hosts} hosts" if hosts > 1 else "one host"
    log.info(f"All-to-all between {ranks.size} ranks on {where}: {_show(rate)} from each rank.")
    leaving = rate * ranks.local_size * (ranks.size - ranks.local_size) / (ranks.size - 1)
    if ranks.device.type == "cuda" and hosts > 1 and leaving < _TCP_LIKE:
        log.warning(
            f"only {_show(leaving)} leaves each host, which is a rate of TCP and not of RDMA, so exchanges will set "
            "the pace. With NCCL_DEBUG=INFO, the line NET/Socket confirms it: the job then lacks the RDMA devices, "
            "their libraries or the right to lock memory."
        )


def _show(rate: float) -> str:
    return f"{rate / 1e9:,.1f} GB/s" if rate >= 1e9 else f"{rate / 1e6:,.0f} MB/s"
