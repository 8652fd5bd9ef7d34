"""The processes of a job, and the small messages between them."""

import atexit
import os
import pickle
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardrec.sharding.distributed import fabric
from shardrec.sharding.distributed.backlog import Backlog, record_starts
from shardrec.sharding.distributed.devices import CPU, choose_device
from shardrec.sharding.distributed.stall import stuck_seconds
from shardrec.sharding.distributed.watchdog import Watchdog, connect

T = TypeVar("T")

RENDEZVOUS = "SHARDREC_RENDEZVOUS"
"""The variable in which the local launcher names its rendezvous file. Under torchrun it is unset."""

# One rank may fit, save or merge for a long time while the others wait. The watchdog tells work from a hang.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """Messages travel on a gloo group of their own, so they never queue behind the tables' exchanges."""

    rank: int = 0
    size: int = 1
    local_size: int = 1
    device: torch.device = CPU
    group: Any = None
    second_group: Any = None
    all_to_all_rate: float | None = None
    """Bytes a second that each rank sent to the others when the job began. One rank has none."""

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def aside(self) -> "Ranks":
        """The same ranks for a background thread, whose messages must not mix with the main thread's."""
        return replace(self, group=self.second_group)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks of a tensor on the host."""
        return self.start_sum(tensor)()

    def start_sum(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns at once. The result waits for the sum."""
        if self.size == 1:
            return lambda: tensor
        total = tensor.clone()
        summing = dist.all_reduce(total, group=self.group, async_op=True)

        def wait() -> Tensor:
            with _waiting():
                summing.wait()
            return total

        return wait

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with _waiting():
                dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_to(self, rank: int, value: T) -> list[T]:
        """Every rank's value on `rank`, and an empty list elsewhere."""
        values = [value] * self.size if rank == self.rank else []
        if self.size > 1:
            with _waiting():
                dist.gather_object(value, values or None, dst=rank, group=self.group)
        return values

    def all_to_all(self, values: Sequence[T]) -> list[T]:
        """Sends each rank its entry of `values`, and returns what each has sent to this one."""
        if self.size == 1:
            return list(values)
        parts = [pickle.dumps(value) for value in values]
        sizes = torch.tensor([len(part) for part in parts])
        coming = torch.empty_like(sizes)
        with _waiting():
            dist.all_to_all_single(coming, sizes, group=self.group)
            sent = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
            received = sent.new_empty(int(coming.sum()))
            dist.all_to_all_single(received, sent, coming.tolist(), sizes.tolist(), group=self.group)
        return [pickle.loads(part.numpy().data) for part in received.split(coming.tolist())]

    def from_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone, and gives every rank its result."""
        box = [work() if self.leader else None]
        if self.size > 1:
            with _waiting():
                dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]  # type: ignore[return-value]

    def merge(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Combines the ranks' values in rank order, two at a time. Only rank 0 gets the whole."""
        stride = 1
        while stride < self.size:
            if self.rank % (2 * stride):
                with _waiting():
                    dist.send_object_list([value], dst=self.rank - stride, group=self.group)
                break
            if self.rank + stride < self.size:
                box: list[Any] = [None]
                with _waiting():
                    dist.recv_object_list(box, src=self.rank + stride, group=self.group)
                value = combine(value, box[0])
            stride *= 2
        return value

    def barrier(self) -> None:
        if self.size > 1:
            with _waiting():
                dist.barrier(group=self.group)


@cache
def join() -> Ranks:
    """Joins the job described by torchrun's variables, or stands alone. NCCL serves GPUs, and gloo the CPU."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    device = choose_device(int(os.environ.get("LOCAL_RANK", 0)), local_size)
    if size == 1:
        if device.type == "cuda" and "TORCHELASTIC_RUN_ID" in os.environ:  # Any other process is not ours to end.
            atexit.register(Watchdog(0, [socket.gethostname()], {}, Backlog(device, None)).close)
        return Ranks(device=device)
    rank = int(os.environ["RANK"])
    if not dist.is_initialized():
        record_starts()
        dist.init_process_group(_backend(device), os.environ.get(RENDEZVOUS), _backstop(device), size, rank)
    group, second_group = (dist.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2))
    ranks = Ranks(rank, size, local_size, device, group, second_group)
    hosts = ranks.gather(socket.gethostname())
    host = None if local_size == size else os.environ.get("MASTER_ADDR", hosts[0])
    peers = connect(rank, size, host, lambda value: ranks.from_leader(lambda: value))
    atexit.register(Watchdog(rank, hosts, peers, Backlog(device, table_group(ranks))).close)
    with _waiting():  # NCCL connects in its first collective, before the flight recorder hears of it.
        ranks = replace(ranks, all_to_all_rate=fabric.measure_rate(ranks))
    fabric.log_rate(ranks)
    return ranks


def table_group(ranks: Ranks) -> Any:
    """The process group for tables and gradients. TorchRec wants one even for a single rank."""
    if not dist.is_initialized():
        dist.init_process_group(_backend(ranks.device), store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD


def leave() -> None:
    if Watchdog.running:
        Watchdog.running.close()
    if dist.is_initialized():
        dist.destroy_process_group()
    join.cache_clear()


def _waiting() -> AbstractContextManager[None]:
    return Watchdog.running.waiting() if Watchdog.running else nullcontext()


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def _backstop(device: torch.device) -> timedelta:
    """The collectives' own timeout, which names no rank, and so comes after the watchdog's.

    NCCL's follows closely, as a hung driver can freeze the watches of all ranks. Nothing does that on the CPU.
    """
    return timedelta(seconds=stuck_seconds() + 120 if device.type == "cuda" else max(1800, 2 * stuck_seconds()))
