"""Chooses where each table lives, with TorchRec's planner."""

import logging
from dataclasses import dataclass, field

from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.constants import DEFAULT_PERF_ESTIMATOR
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.estimator import EmbeddingPerfEstimatorFactory
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError, ShardEstimator, ShardingOption, Storage
from torchrec.distributed.types import CacheParams

from shardrec.models.inputs import Lookup, Table
from shardrec.models.network import Network
from shardrec.sharding import placements
from shardrec.sharding.cluster import Cluster
from shardrec.sharding.collections import Collections, mapped_tables
from shardrec.sharding.config import CACHE_SHARE, TablesConfig
from shardrec.sharding.memory import Memory, shard_memory
from shardrec.sharding.plan import Placed, Plan
from shardrec.sharding.sharders import sharders

RESERVE = 0.15
"""The share of memory that is kept for activations, the data reader and the libraries."""

_CACHED = "fused_uvm_caching"
_IDS_IN_A_LIST = 20
"""What an unpooled lookup is taken to hold for each example."""

# From 1.8, a topology warns that the job will fail unless it came from a factory for one company's hardware.
logging.getLogger(Topology.__module__).setLevel(logging.ERROR)


@dataclass(frozen=True)
class Job:
    """All that a plan depends on."""

    lookups: list[Lookup]
    config: TablesConfig
    cluster: Cluster
    batch: int
    """Examples in a step, over all ranks."""
    mapped: set[str] = field(default_factory=set)
    """The zero-collision tables."""
    dense_bytes: int = 0
    """What every rank holds besides tables."""

    @classmethod
    def of(cls, network: Network, config: TablesConfig, cluster: Cluster, batch: int) -> "Job":
        # A dense parameter has a gradient and Adam's two moments.
        dense = 4 * sum(p.nbytes for p in network.parameters()) + sum(b.nbytes for b in network.buffers())
        return cls(network.model.lookups, config, cluster, batch, mapped_tables(network), dense)

    @property
    def host_room(self) -> int:
        return int((1 - RESERVE) * self.cluster.host_bytes / self.cluster.ranks_per_host)

    @property
    def room(self) -> int:
        """Bytes that tables may take on each rank's device."""
        return max(0, (int((1 - RESERVE) * self.cluster.gpu_bytes) or self.host_room) - self.dense_bytes)

    def reads(self) -> dict[Table, list[Lookup]]:
        reads: dict[Table, list[Lookup]] = {}
        for lookup in self.lookups:
            reads.setdefault(lookup.table, []).append(lookup)
        return reads

    def offered(self, reads: list[Lookup]) -> list[str]:
        table = reads[0].table
        mapped = table.name in self.mapped
        return placements.offered(table, reads[0].pooled, mapped, self.config, self.cluster, self.room)

    def memory(self, reads: list[Lookup], rows: int, columns: int) -> Memory:
        """Of one shard. It answers every pooled bag of the step, but only those single ids that it holds."""
        table = reads[0].table
        each = 1 if reads[0].pooled else _IDS_IN_A_LIST * rows / table.rows
        cached, mapped = table.name in self.config.host_memory, table.name in self.mapped
        return shard_memory(rows, columns, self.config, self.batch * len(reads) * each, cached, mapped)


class _StorageEstimator(ShardEstimator):
    def __init__(self, job: Job, reads: dict[str, list[Lookup]]) -> None:
        self.job, self.reads = job, reads

    def estimate(self, sharding_options: list[ShardingOption], sharder_data_map: object) -> None:
        for option in sharding_options:
            for shard in option.shards:
                memory = self.job.memory(self.reads[option.name], *shard.size)
                on_gpu = self.job.cluster.device == "cuda"
                shard.storage = Storage(memory.device, memory.host) if on_gpu else Storage(0, memory.device)


def find_plan(job: Job) -> Plan | None:
    """The plan that TorchRec expects to be fastest, or None if the tables do not fit. It allocates nothing."""
    config, cluster = job.config, job.cluster
    module = Collections(job.lookups, config.dtype == "fp16", job.mapped, cluster.ranks)
    placements.check_settings(config, module.table_names, job.mapped, cluster)
    reads = {module.table_names[table.name]: lookups for table, lookups in job.reads().items()}
    constraints = {name: _constraints(job, lookups) for name, lookups in reads.items()}
    topology = Topology(
        world_size=cluster.ranks,
        local_world_size=cluster.ranks_per_host,
        compute_device=cluster.device,
        hbm_cap=job.room,
        ddr_cap=job.host_room if cluster.device == "cuda" else job.room,
    )
    batch = -(-job.batch // cluster.ranks)
    speed = EmbeddingPerfEstimatorFactory.create(DEFAULT_PERF_ESTIMATOR, topology=topology, constraints=constraints)
    planner = EmbeddingShardingPlanner(
        topology,
        batch,
        EmbeddingEnumerator(topology, batch, constraints, [speed, _StorageEstimator(job, reads)]),
        FixedPercentageStorageReservation(0),  # It would reserve GPU memory only, so `room` has done it.
        proposer=[GreedyProposer(), UniformProposer(), _MostSplit()],
        constraints=constraints,
        stats=[],
        debug=False,
    )
    try:
        sharding = planner.plan(module, sharders(config.exchange, job.batch))
    except PlannerError:
        return None
    chosen = {name: entry for collection in sharding.plan.values() for name, entry in collection.items()}
    tables = []
    for name, lookups in reads.items():
        entry = chosen[name]
        sizes = [job.memory(lookups, *shard.shard_sizes) for shard in entry.sharding_spec.shards]
        tables.append(Placed(lookups[0].table, entry.sharding_type, entry.compute_kernel, [*zip(entry.ranks, sizes)]))
    return Plan(cluster, job.room, tables, sharding)


def _constraints(job: Job, reads: list[Lookup]) -> ParameterConstraints:
    table, config = reads[0].table, job.config
    cached = table.name in config.host_memory
    return ParameterConstraints(
        sharding_types=job.offered(reads),
        compute_kernels=[_CACHED if cached else "fused"],
        cache_params=CacheParams(load_factor=config.cache_share or CACHE_SHARE) if cached else None,
        min_partition=placements.column_block(table, config, job.cluster),
        pooling_factors=[1.0 if lookup.pooled else _IDS_IN_A_LIST for lookup in reads],
    )


class _MostSplit(GreedyProposer):
    """Proposes each table's smallest shards, which TorchRec's own searches can miss when memory is tight."""

    def load(self, search_space: list[ShardingOption], enumerator: object = None) -> None:
        by_size = sorted(search_space, key=lambda option: -max(s.size[0] * s.size[1] for s in option.shards))
        super().load(list({option.fqn: option for option in by_size}.values()))
