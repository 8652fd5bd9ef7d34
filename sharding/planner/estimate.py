"""A rough time for a training step, from assumed rates. It ranks plans, and names what sets the pace."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardrec.sharding.cluster import Cluster
from shardrec.sharding.planner.job import Job
from shardrec.sharding.planner.layout import Route
from shardrec.sharding.planner.traffic import Work


@dataclass(frozen=True)
class Rates:
    """For one rank: seconds, or so much a second."""

    name: str
    flops: float
    pooled_values: float
    unpooled_values: float
    """These two are the looked-up values that the dense module gets through, apart from its products."""
    lookups: float
    """Bytes of rows, read and later updated."""
    near: float
    far: float
    """Bytes sent within a host, and to other hosts."""
    start: float
    """What the dense module takes however small the batch is, and the tables too."""
    host: float
    """Python's time in a step."""


H100 = Rates("an H100", 400e12, 95e9, 15e9, 600e9, 250e9, 40e9, start=0.2e-3, host=1.2e-3)
CPU = Rates("a CPU core", 100e9, 200e6, 50e6, 1e9, 1e9, 0.5e9, start=0.1e-3, host=1e-3)
SAVE_RATE = 2e9
"""Bytes of a checkpoint that a host writes in a second."""

_HOST_COST: dict[Route, float] = {"local": 0, "replica": 0.2, "fixed": 0.25, "distinct": 0.4, "torchrec": 1.5}
"""Of each exchange, as a share of the host's time without any."""


def rates(cluster: Cluster) -> Rates:
    return H100 if cluster.gpu_bytes else CPU


@dataclass(frozen=True)
class StepTime:
    """Seconds on the slowest rank."""

    dense: float
    tables: float
    network: float
    host: float
    host_overlaps: bool
    """A GPU works while Python goes on."""

    @classmethod
    def of(cls, job: Job, work: Work, exchanges: Iterable[Route]) -> "StepTime":
        rate = rates(job.cluster)
        dense = 6 * job.dense_parameters / rate.flops
        for table, reads in job.reads.items():
            pooled = reads[0].pooled
            rows = len(reads) / rate.pooled_values if pooled else job.usage[table].ids / rate.unpooled_values
            dense += rows * table.kernel_width
        return cls(
            rate.start + job.examples * dense,
            rate.start + (work.lookups.max() + work.copies) / rate.lookups,
            (work.near / rate.near + work.far / rate.far).max(),
            rate.host * (1 + sum(_HOST_COST[route] for route in exchanges)),
            host_overlaps=bool(job.cluster.gpu_bytes),
        )

    @property
    def parts(self) -> dict[str, float]:
        return {"dense": self.dense, "tables": self.tables, "network": self.network, "host": self.host}

    @property
    def seconds(self) -> float:
        device = self.dense + self.tables + self.network
        return max(device, self.host) if self.host_overlaps else device + self.host

    @property
    def bottleneck(self) -> str:
        """The longest part. A host that keeps ahead of its GPU is none."""
        if self.host_overlaps and self.host >= self.seconds:
            return "host"
        parts = {name: seconds for name, seconds in self.parts.items() if name != "host" or not self.host_overlaps}
        return max(parts, key=parts.__getitem__)

    @property
    def busy(self) -> float:
        """The share of the step in which the device computes."""
        return (self.dense + self.tables) / self.seconds
