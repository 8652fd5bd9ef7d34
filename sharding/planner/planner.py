"""Chooses where each table lives, with TorchRec's planner."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.constants import DEFAULT_PERF_ESTIMATOR
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.estimator import EmbeddingPerfEstimatorFactory
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError, ShardEstimator, ShardingOption, Storage
from torchrec.distributed.types import CacheParams

from shardrec.models.errors import UserError
from shardrec.models.inputs import Lookup, Table
from shardrec.models.network import Network
from shardrec.sharding.cluster import Cluster
from shardrec.sharding.collections import Collections, mapped_tables
from shardrec.sharding.config import CACHE_SHARE, TablesConfig
from shardrec.sharding.planner import exchanges, placements
from shardrec.sharding.planner.exchanges import USUAL_LENGTH, Layout, Overflow, overflows
from shardrec.sharding.planner.memory import Memory, shard_memory
from shardrec.sharding.planner.plan import Placed, Plan
from shardrec.sharding.sharders import sharders

RESERVE = 0.15
"""The share of memory that is kept for activations, the data reader and the libraries."""

_CACHED = "fused_uvm_caching"
_FULL_LISTS = 256
"""Buffers are counted for lists at their longest, up to this. A higher max_length is a cap that few lists reach."""


class ExchangeTooLarge(UserError):
    """No plan was found whose exchanges keep within their limit."""


@dataclass(frozen=True)
class Job:
    """All that a plan depends on."""

    lookups: list[Lookup]
    config: TablesConfig
    cluster: Cluster
    batch: int
    """Rows in a step, over all ranks."""
    mapped: set[str] = field(default_factory=set)
    """The zero-collision tables."""
    dense_bytes: int = 0
    """What every rank holds besides tables."""
    longest: dict[str, int] = field(default_factory=dict)
    growth: int = 1
    """These two are the network's."""
    barred: frozenset[tuple[str, str]] = frozenset()
    """Tables, with placements under which their exchanges would overflow."""

    @classmethod
    def of(cls, network: Network, config: TablesConfig, cluster: Cluster, batch: int) -> "Job":
        # A dense parameter has a gradient and Adam's two moments.
        dense = 4 * sum(p.nbytes for p in network.parameters()) + sum(b.nbytes for b in network.buffers())
        lookups, mapped = network.model.lookups, mapped_tables(network)
        return cls(lookups, config, cluster, batch, mapped, dense, network.longest, network.growth)

    @property
    def examples(self) -> int:
        """On each rank, in a step."""
        return -(-self.batch // self.cluster.ranks) * self.growth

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
        mapped, busy = table.name in self.mapped, self._is_busy(table)
        possible = placements.offered(table, reads[0].pooled, mapped, self.config, self.cluster, self.room, busy)
        return [placement for placement in possible if (table.name, placement) not in self.barred]

    def column_block(self, table: Table) -> int | None:
        return placements.column_block(table, self.config, self.cluster, self._is_busy(table))

    def usual_length(self, lookup: Lookup) -> int:
        return min(self.longest.get(lookup.feature, 1 if lookup.pooled else USUAL_LENGTH), _FULL_LISTS)

    def memory(self, reads: list[Lookup], rows: int, columns: int) -> Memory:
        """Of one shard. It answers every pooled bag of the step, but only those single ids that it holds."""
        table, examples = reads[0].table, self.batch * self.growth
        ids = examples * sum(map(self.usual_length, reads)) * rows / table.rows
        cached, mapped = table.name in self.config.host_memory, table.name in self.mapped
        given = examples * len(reads) if reads[0].pooled else ids
        return shard_memory(rows, columns, self.config, given, ids, cached, mapped)

    def overflows(self, layouts: Iterable[Layout]) -> list[Overflow]:
        """With every list at its longest. Lists without a limit, and hot blocks of rows, are left to the guard."""

        def load(layout: Layout) -> np.ndarray:
            ids = self.examples * sum(self.longest.get(lookup.feature, 1) for lookup in layout.reads)
            by_shard = ids / len(layout.ranks) if layout.splits_rows else ids
            return layout.load(self.cluster.ranks, self.examples, ids, by_shard)

        return list(overflows(layouts, load))

    def barring(self, layout: Layout) -> "Job":
        return replace(self, barred=self.barred | {(layout.table.name, layout.placement)})

    def _is_busy(self, table: Table) -> bool:
        return (table.name, "table_wise") in self.barred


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
    """The plan that TorchRec expects to be fastest, or None if the tables do not fit. It allocates nothing.

    A placement that overflows an exchange is barred: first for each table alone, and then for those that crowd a rank.
    """
    module = Collections(job.lookups, job.config.dtype == "fp16", job.mapped, job.cluster.ranks)
    placements.check_settings(job.config, module.table_names, job.mapped, job.cluster)
    last = None
    for reads in job.reads().values():
        for placement in ("table_wise", "table_row_wise", "column_wise", "row_wise"):
            if placement in job.offered(reads) and (found := job.overflows([_alone(job, reads, placement)])):
                job, last = _relieve(job, found[0]), found[0]
    while (plan := _search(job, module)) and (found := job.overflows(placed.layout for placed in plan.tables)):
        for last in found:
            job = _relieve(job, last)
    if last and not plan:
        raise ExchangeTooLarge(str(last))
    return plan


def _alone(job: Job, reads: list[Lookup], placement: str) -> Layout:
    table, cluster = reads[0].table, job.cluster
    columns = (placement == "column_wise" and job.column_block(table)) or table.kernel_width
    parts = {"row_wise": cluster.ranks, "table_row_wise": cluster.ranks_per_host}
    ranks = [shard % cluster.ranks for shard in range(parts.get(placement, table.kernel_width // columns))]
    return Layout(reads, placement, table.name in job.mapped, ranks, columns)


def _relieve(job: Job, overflow: Overflow) -> Job:
    """Bars the largest of the tables that could be placed otherwise, until the rest keep within the limit."""
    values = overflow.values
    for layout, part in overflow.parts:
        if values > exchanges.LIMIT and (other := job.barring(layout)).offered(list(layout.reads)):
            job, values = other, values - part
    if values > exchanges.LIMIT:
        raise ExchangeTooLarge(str(overflow))
    return job


def _search(job: Job, module: Collections) -> Plan | None:
    config, cluster = job.config, job.cluster
    reads = {module.table_names[table.name]: lookups for table, lookups in job.reads().items()}
    constraints = {name: _constraints(job, lookups) for name, lookups in reads.items()}
    topology = Topology(
        world_size=cluster.ranks,
        local_world_size=cluster.ranks_per_host,
        compute_device=cluster.device,
        hbm_cap=job.room,
        ddr_cap=job.host_room if cluster.device == "cuda" else job.room,
    )
    batch = job.examples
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
        columns = max(shard.shard_sizes[1] for shard in entry.sharding_spec.shards)
        layout = Layout(lookups, entry.sharding_type, lookups[0].table.name in job.mapped, entry.ranks, columns)
        tables.append(Placed(layout, entry.compute_kernel, [*zip(entry.ranks, sizes)]))
    return Plan(cluster, job.room, tables, sharding)


def _constraints(job: Job, reads: list[Lookup]) -> ParameterConstraints:
    table, config = reads[0].table, job.config
    cached = table.name in config.host_memory
    return ParameterConstraints(
        sharding_types=job.offered(reads),
        compute_kernels=[_CACHED if cached else "fused"],
        cache_params=CacheParams(load_factor=config.cache_share or CACHE_SHARE) if cached else None,
        min_partition=job.column_block(table),
        pooling_factors=[float(job.usual_length(lookup)) for lookup in reads],
    )


class _MostSplit(GreedyProposer):
    """Proposes each table's smallest shards, which TorchRec's own searches can miss when memory is tight."""

    def load(self, search_space: list[ShardingOption], enumerator: object = None) -> None:
        by_size = sorted(search_space, key=lambda option: -max(s.size[0] * s.size[1] for s in option.shards))
        super().load(list({option.fqn: option for option in by_size}.values()))
