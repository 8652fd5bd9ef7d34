"""The machines that a plan is made for: described by the user, or those of the running job."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from shardrec.models.errors import UserError, nearest

if TYPE_CHECKING:
    from shardrec.sharding.distributed.ranks import Ranks

DEVICE = "SHARDREC_DEVICE"
"""The variable with which a launcher or a user insists on `cuda` or `cpu`."""

GIB = 1 << 30
MAX_RANKS = 1024

GPUS = {
    "t4": 15, "v100": 16, "v100-32": 32, "a10g": 22, "l4": 22, "l40s": 44,
    "a100-40": 39, "a100": 79, "h100": 79, "h200": 139, "b200": 178,
}  # fmt: skip
"""Memory in GiB, rounded down from what CUDA offers a process."""

HOST_GIB_PER_GPU = 128
"""The host memory that a plan assumes, and that a job asks its scheduler for, unless they are told."""


@dataclass(frozen=True)
class Cluster:
    hosts: int
    ranks_per_host: int
    host_bytes: int
    """Memory of one host, which its ranks share equally."""
    gpu_bytes: int = 0
    """Memory of each rank's GPU, or zero for ranks on the CPU."""

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_per_host

    @property
    def device(self) -> str:
        return "cuda" if self.gpu_bytes else "cpu"

    @classmethod
    def described(cls, shape: str, gpu: str | None = None, host_gib: float | None = None) -> "Cluster":
        """`shape` is HOSTSxRANKS. `gpu` is a name from GPUS or a size in GiB; without it the ranks are on the CPU."""
        match = re.fullmatch(r"([1-9]\d{0,5})x([1-9]\d{0,5})", shape)
        if not match:
            raise UserError(f'--cluster is "{shape}", and must be HOSTSxRANKS, such as 8x8.')
        hosts, each = map(int, match.groups())
        if hosts * each > MAX_RANKS:
            raise UserError(f"--cluster has {hosts * each:,} ranks, and the limit is {MAX_RANKS:,}.")
        if host_gib is not None and not 0 < host_gib < 1e6:
            raise UserError("--host-memory must be a positive number of GiB.")
        usual = HOST_GIB_PER_GPU * GIB * each if gpu else host_memory()
        return cls(hosts, each, int(host_gib * GIB) if host_gib else usual, _gpu_memory(gpu) if gpu else 0)

    @classmethod
    def of(cls, ranks: "Ranks") -> "Cluster":
        """Every rank calls it. Machines of unequal memory all count as the smallest."""
        import torch

        gpu = torch.cuda.get_device_properties(ranks.device).total_memory if ranks.device.type == "cuda" else 0
        sizes, shares, gpus = zip(*ranks.gather((ranks.local_size, host_memory() // ranks.local_size, gpu)))
        each = sizes[0]
        if len(set(sizes)) > 1:  # TorchRec finds a rank's host and GPU by division.
            raise UserError(f"every host must run as many ranks, and these run from {min(sizes)} to {max(sizes)}.")
        return cls(ranks.size // each, each, min(shares) * each, min(gpus))


def _gpu_memory(gpu: str) -> int:
    if gpu.lower() in GPUS:
        return GPUS[gpu.lower()] * GIB
    if re.fullmatch(r"\d{1,6}(\.\d+)?", gpu) and float(gpu) * GIB >= 1:
        return int(float(gpu) * GIB)
    raise UserError(f'--gpu: there is no GPU "{gpu}".{nearest(gpu.lower(), GPUS)} Or give its memory in GiB.')


def host_memory() -> int:
    """This machine's memory, or less where a container or a scheduler limits the job."""
    limits = [psutil.virtual_memory().total]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            file = Path(f"/sys/fs/cgroup/{controllers}{folder}/{name}")
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                limits.append(int(limit))
    return min(limits)
