"""Makes a plan, or says by how much the tables or the batch do not fit and what would.

Every remedy is tried on the planner.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from shardrec.models.errors import UserError
from shardrec.sharding.cluster import MAX_RANKS
from shardrec.sharding.planner.memory import Memory, show_bytes
from shardrec.sharding.planner.plan import Plan
from shardrec.sharding.planner.planner import ExchangeTooLarge, Job, find_plan

_Remedy = tuple[str, Job]


def make_plan(job: Job) -> Plan:
    try:
        if plan := find_plan(job):
            return plan
    except ExchangeTooLarge as overflow:
        if largest := _largest_batch(job):
            raise UserError(
                f"a batch of {job.batch:,} is too large: with every list at its longest, {overflow}. The largest "
                f"that would do is train.batch_size={largest}. A lower max_length or width allows more."
            ) from None
        if _load(job) <= 1:
            raise UserError(f"no batch is small enough: {overflow}. Lower max_length or the width.") from None
    kinds = [*_other_settings(job), _host_memory(job), _more_hosts(job), _fewer_rows(job)]
    remedies = [found for kind in kinds if (found := next((text for text, other in kind if _fits(other)), None))]
    advice = "".join(f"\n  - {remedy}" for remedy in remedies)
    raise UserError(
        f"the tables do not fit: {_excess(job)}." + (f" Each of these would fit:{advice}" if advice else "")
    )


def _fits(job: Job) -> bool:
    try:
        return _load(job) <= 1 and find_plan(job) is not None
    except UserError:
        return False


def _largest_batch(job: Job) -> int:
    """Of as many rows on each rank, or zero if none would do."""
    ranks = job.cluster.ranks
    rows = range(1, -(-job.batch // ranks))
    return ranks * bisect_left(rows, True, key=lambda each: not _fits(replace(job, batch=each * ranks)))


def _least(job: Job) -> dict[str, tuple[Memory, int]]:
    """Each table's shard and their number, when it is split as far as it may be."""
    parts = {"table_wise": 1, "table_row_wise": job.cluster.ranks_per_host, "row_wise": job.cluster.ranks}
    least = {}
    for table, reads in job.reads().items():
        offered = job.offered(reads)
        if offered == ["column_wise"]:
            count = min(job.cluster.ranks, table.kernel_width // 4)
            least[table.name] = job.memory(reads, table.rows, table.kernel_width // count), count
        else:
            count = max(parts.get(placement, 1) for placement in offered)
            least[table.name] = job.memory(reads, -(-table.rows // count), table.kernel_width), count
    return least


def _bounds(job: Job) -> list[tuple[str, float, int]]:
    """What needs room on a rank, the least that it needs, and the room."""
    least, ranks = _least(job), job.cluster.ranks
    device = "GPU" if job.cluster.gpu_bytes else "rank"
    stored = sum((memory.device - memory.buffers) * count for memory, count in least.values()) / ranks
    buffers = sum(memory.buffers * count for memory, count in least.values()) / ranks
    host = sum(memory.host * count for memory, count in least.values()) / ranks
    bounds = [
        (f"with optimizer state and buffers, each {device} needs", stored + buffers, job.room),
        ("in host memory, each rank needs", host, job.host_room),
    ]
    for name, (memory, count) in least.items():
        what = f'"{name}"' if count == 1 else f'each of the {count} shards of "{name}"'
        bounds += [
            (f"{what} needs", memory.device, job.room),
            (f"in host memory, {what} needs", memory.host, job.host_room),
        ]
    return bounds


def _load(job: Job) -> float:
    return max(need / max(room, 1) for _, need, room in _bounds(job))


def _excess(job: Job) -> str:
    what, need, room = max(_bounds(job), key=lambda bound: bound[1] / max(bound[2], 1))
    if need > room:
        return f"{what} {show_bytes(need)}, which is {show_bytes(need - room)} more than its {show_bytes(room)} of room"
    return f"{what} {show_bytes(need)} of its {show_bytes(room)} of room, and the shards do not pack that tightly"


def _with(job: Job, **settings: Any) -> Job:
    return replace(job, config=job.config.model_copy(update=settings))


def _other_settings(job: Job) -> Iterable[list[_Remedy]]:
    config = job.config
    if config.placement:
        yield [("leaving out tables.placement", _with(job, placement={}))]
    if config.optimizer in ("adagrad", "adam"):
        yield [("tables.optimizer=rowwise_adagrad", _with(job, optimizer="rowwise_adagrad"))]
    if config.dtype == "fp32":
        yield [("tables.dtype=fp16", _with(job, dtype="fp16"))]
    if config.host_memory:
        shares = (0.1, 0.05, 0.02, 0.01)
        yield [(f"tables.cache_share={share}", _with(job, cache_share=share)) for share in shares]


def _host_memory(job: Job) -> Iterator[_Remedy]:
    """The largest tables move first."""
    names = list(job.config.host_memory)
    for table in sorted(job.reads(), key=lambda table: -table.rows * table.kernel_width):
        if job.cluster.gpu_bytes and table.name not in {*names, *job.mapped}:
            names = [*names, table.name]
            yield f"tables.host_memory=[{','.join(names)}]", _with(job, host_memory=names)


def _more_hosts(job: Job) -> Iterator[_Remedy]:
    hosts, each = job.cluster.hosts, job.cluster.ranks_per_host
    while (hosts := math.ceil(1.04 * hosts)) * each <= MAX_RANKS:
        yield f"{hosts} such hosts ({hosts}x{each})", replace(job, cluster=replace(job.cluster, hosts=hosts))


def _fewer_rows(job: Job) -> Iterator[_Remedy]:
    most = max(table.rows for table in job.reads())
    while (most := int(float(f"{0.9 * most:.2g}"))) >= 1000:
        lookups = [replace(read, table=replace(read.table, rows=min(read.table.rows, most))) for read in job.lookups]
        yield f"at most {most:,} rows in each table", replace(job, lookups=lookups)
