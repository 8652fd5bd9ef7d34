"""Where each table lives, and what that costs each rank."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from torchrec.distributed.types import ShardingPlan

from shardrec.models.inputs import Table
from shardrec.sharding.cluster import Cluster
from shardrec.sharding.planner.exchanges import Layout
from shardrec.sharding.planner.memory import Memory, show_bytes

_MOST_TABLE_LINES = 8
_MOST_RANK_LINES = 4


@dataclass(frozen=True)
class Placed:
    layout: Layout
    kernel: str
    shards: list[tuple[int, Memory]]
    """Each shard's rank and memory."""

    @property
    def table(self) -> Table:
        return self.layout.table

    @property
    def placement(self) -> str:
        return self.layout.placement

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for rank, _ in self.shards})

    @property
    def memory(self) -> Memory:
        return sum((memory for _, memory in self.shards), Memory())

    @property
    def size(self) -> int:
        memory = self.memory
        return memory.device - memory.buffers + memory.host


@dataclass(frozen=True)
class Plan:
    cluster: Cluster
    room: int
    """Bytes that tables may take on each rank's device."""
    tables: list[Placed]
    sharding: ShardingPlan

    def rank_memory(self) -> list[Memory]:
        totals = [Memory()] * self.cluster.ranks
        for placed in self.tables:
            for rank, memory in placed.shards:
                totals[rank] += memory
        return totals

    def as_json(self) -> dict[str, Any]:
        tables = [
            {"name": p.table.name, "rows": p.table.rows, "width": p.table.kernel_width}
            | {"placement": p.placement, "kernel": p.kernel, "ranks": p.ranks, "bytes": asdict(p.memory)}
            for p in self.tables
        ]
        ranks = [asdict(memory) | {"total": memory.device} for memory in self.rank_memory()]
        return {"cluster": asdict(self.cluster), "room": self.room, "tables": tables, "ranks": ranks}

    def describe(self, every_table: bool = False) -> str:
        """The largest tables each have a line. Unless `every_table`, the rest are summed up by placement."""
        tables = sorted(self.tables, key=lambda placed: -placed.size)
        listed = len(tables) if every_table or len(tables) <= _MOST_TABLE_LINES else _MOST_TABLE_LINES - 3
        rows = [_row(p.table.name, f"{p.table.rows:,} x {p.table.kernel_width}", [p]) for p in tables[:listed]]
        kinds: dict[tuple[str, str], list[Placed]] = {}
        for placed in tables[listed:]:
            kinds.setdefault((placed.placement, placed.kernel), []).append(placed)
        for alike in kinds.values():
            rows.append(_row(f"{len(alike)} more", f"{sum(p.table.rows for p in alike):,} rows", alike))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        lines = [f"Tables: {len(tables)}, sharded; {show_bytes(sum(p.size for p in tables))} with optimizer state"]
        lines += [f"  {a:<{widths[0]}}  {b:>{widths[1]}}  {c:>{widths[2]}}  {where}" for a, b, c, where in rows]
        return "\n".join(lines + self._memory_lines())

    def _memory_lines(self) -> list[str]:
        alike: dict[str, list[int]] = {}
        for rank, memory in sorted(enumerate(self.rank_memory()), key=lambda item: -item[1].device):
            alike.setdefault(_show_memory(memory), []).append(rank)
        lines = [f"  {_show_ranks(ranks)}: {text}" for text, ranks in alike.items()]
        if len(lines) > _MOST_RANK_LINES:
            between = sum(map(len, list(alike.values())[2:-1]))
            lines = [*lines[:2], f"  ... {between} ranks between these", lines[-1]]
        where = "GPU" if self.cluster.gpu_bytes else "rank"
        return [f"Memory on each {where}, of {show_bytes(self.room)} that tables may take:", *lines]


def _row(name: str, shape: str, alike: Sequence[Placed]) -> tuple[str, str, str, str]:
    ranks = _show_ranks(rank for placed in alike for rank in placed.ranks)
    size = show_bytes(sum(placed.size for placed in alike))
    return name, shape, size, f"{alike[0].placement}, {alike[0].kernel}, on {ranks}"


def _show_memory(memory: Memory) -> str:
    parts = ", ".join(f"{name} {show_bytes(size)}" for name, size in asdict(memory).items() if size and name != "host")
    host = f", and {show_bytes(memory.host)} in host memory" if memory.host else ""
    return f"{show_bytes(memory.device)} ({parts}){host}" if parts else "no table"


def _show_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda item: item[1] - item[0])]
    if len(runs) > 6:
        return f"{len(ordered)} ranks"
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {spans}"
