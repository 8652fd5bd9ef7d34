"""How many values a step's exchanges hold, against the most that they can.

TorchRec multiplies int32 lengths by the width, and FBGEMM takes their sums as offsets without a check. One exchange
serves all the tables of a collection that share a placement, so the limit is on their sum, rank by rank.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from shardrec.models.inputs import Lookup
from shardrec.sharding.planner.layout import Layout

LIMIT = 2**31 - 1
"""Values that one rank may send or receive in one exchange."""

ADVICE = "Give the table's lists a max_length, or lower train.batch_size."

USUAL_LENGTH = 20
"""What a list is taken to hold for each example where nothing is known of it."""

_OWN_VALUES = 1 << 26
"""Looked-up values in a rank's batch for inference. The model's activations are several times as many."""
_SERVED_VALUES = 1 << 29
"""Values that a rank may have to serve to all others in a step of inference: a quarter of the limit, and 2 GiB."""


def load(layout: Layout, size: int, examples: int, ids: int, by_shard: float | np.ndarray) -> np.ndarray:
    """[2, size + 1]: the values and the ids that each rank serves, and last those that a rank asks for.

    Each of `size` ranks has so many `examples` and asks for so many `ids`, of which `by_shard` go to each shard.
    """
    bags = 0 if layout.route == "distinct" else examples * len(layout.reads)
    pooled = bags and layout.reads[0].pooled
    found = np.zeros((2, size + 1))
    np.add.at(found[0], layout.ranks, size * layout.columns * (bags if pooled else by_shard))
    np.add.at(found[1], layout.ranks, size * np.maximum(by_shard, bags))  # Each bag's length travels too.
    found[:, size] = layout.table.kernel_width * (bags if pooled else ids), max(ids, bags)
    return found


def describe(rank: int | None, values: int, layouts: Sequence[Layout]) -> str:
    """`rank` serves so many values, or is None where a rank's own batch asks for them."""
    first, *others = layouts
    tables = f'the {first.placement} table "{first.table.name}"' + (f" and {len(others)} more" if others else "")
    who = "a rank" if rank is None else f"rank {rank}"
    return f"{who} would exchange {values:,} values in one step for {tables}, and the limit is {LIMIT:,}"


def overflow(layouts: Iterable[Layout], load_of: Callable[[Layout], np.ndarray]) -> str | None:
    """Describes the first exchange that passes the limit. `load_of` calls `load`. A lone rank or a replica has none."""
    exchanges: dict[object, list[Layout]] = {}
    for layout in layouts:
        if layout.route != "replica":
            exchanges.setdefault(layout.exchange, []).append(layout)
    for members in exchanges.values():
        loads = np.stack([load_of(layout) for layout in members])
        size = loads.shape[2] - 1
        for kind, rank in np.argwhere(loads.sum(axis=0) > LIMIT).tolist() if size > 1 else ():
            values = loads[:, kind, rank].astype(np.int64)
            largest_first = [members[place] for place in np.argsort(-values, kind="stable") if values[place]]
            return describe(rank if rank < size else None, int(values.sum()), largest_first)
    return None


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
