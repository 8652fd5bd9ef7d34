"""How many values a step's exchanges hold, against the most that they can.

TorchRec multiplies int32 lengths by the width, and FBGEMM takes their sums as offsets without a check. One exchange
serves all the tables of a collection that share a placement, so the limit is on their sum, rank by rank.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardrec.models.inputs import Lookup, Table

LIMIT = 2**31 - 1
"""Values that one rank may send or receive in one exchange."""

USUAL_LENGTH = 20
"""What a list is taken to hold for each example where nothing is known of it."""

_OWN_VALUES = 1 << 26
"""Looked-up values in a rank's batch for inference. The model's activations are several times as many."""
_SERVED_VALUES = 1 << 29
"""Values that a rank may have to serve to all others in a step of inference: a quarter of the limit, and 2 GiB."""


@dataclass(frozen=True)
class Layout:
    """A table's lookups, and where its shards are."""

    reads: Sequence[Lookup]
    placement: str
    mapped: bool
    """Whether it uses zero-collision hashing."""
    ranks: Sequence[int]
    """Of each shard."""
    columns: int
    """Of the widest shard."""

    @property
    def table(self) -> Table:
        return self.reads[0].table

    @property
    def splits_rows(self) -> bool:
        return self.placement in ("row_wise", "table_row_wise")

    @property
    def exchange(self) -> tuple[str, bool, int | None]:
        return self.placement, self.mapped, None if self.reads[0].pooled else self.table.kernel_width

    def load(self, size: int, examples: int, ids: int, by_shard: float | np.ndarray) -> np.ndarray:
        """[2, size + 1]: the values and the ids that each rank serves, and last those that a rank asks for.

        Each of `size` ranks has so many `examples` and `ids`, of which `by_shard` go to each shard.
        """
        bags, pooled = examples * len(self.reads), self.reads[0].pooled
        load = np.zeros((2, size + 1))
        np.add.at(load[0], self.ranks, size * self.columns * (bags if pooled else by_shard))
        np.add.at(load[1], self.ranks, size * np.maximum(by_shard, bags))  # Each bag's length travels too.
        load[:, size] = self.table.kernel_width * (bags if pooled else ids), max(ids, bags)
        return load


@dataclass(frozen=True)
class Overflow:
    """One rank's part of an exchange that passes the limit."""

    rank: int | None
    """The rank that serves it, or None where a rank's own batch asks for so much."""
    parts: list[tuple[Layout, int]]
    """Each table's values, the most first."""

    @property
    def values(self) -> int:
        return sum(values for _, values in self.parts)

    def __str__(self) -> str:
        (first, _), *others = self.parts
        tables = f'the {first.placement} table "{first.table.name}"' + (f" and {len(others)} more" if others else "")
        who = "each rank" if self.rank is None else f"rank {self.rank}"
        return f"{who} would exchange {self.values:,} values in one step for {tables}, and the limit is {LIMIT:,}"


def overflows(layouts: Iterable[Layout], load: Callable[[Layout], np.ndarray]) -> Iterator[Overflow]:
    """`load` calls a layout's `load`. One rank exchanges nothing, and so has no limit."""
    exchanges: dict[object, list[Layout]] = {}
    for layout in layouts:
        exchanges.setdefault(layout.exchange, []).append(layout)
    for members in exchanges.values():
        loads = np.stack([load(layout) for layout in members])
        size = loads.shape[2] - 1
        for kind, rank in np.argwhere(loads.sum(axis=0) > LIMIT).tolist() if size > 1 else ():
            parts = [(layout, int(values)) for layout, values in zip(members, loads[:, kind, rank]) if values]
            yield Overflow(rank if rank < size else None, sorted(parts, key=lambda part: -part[1]))


def inference_rows(lookups: Collection[Lookup], lengths: Mapping[str, int], ranks: int, most: int) -> int:
    """Examples for each rank, up to `most`, that are safe under any placement if no list passes its length here."""
    served: dict[int | None, int] = {}
    for lookup in lookups:
        width, length = lookup.table.kernel_width, lengths[lookup.feature]
        collection = None if lookup.pooled else width
        served[collection] = served.get(collection, 0) + (max(width, length) if lookup.pooled else width * length)
    if served:
        most = min(most, _OWN_VALUES // sum(served.values()), _SERVED_VALUES // (ranks * max(served.values())))
    return max(1, most)
