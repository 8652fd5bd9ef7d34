"""The regulariser's L2 on the tables of bags, applied where the rows are stored. It needs no ids and no exchange.

Every few steps, each row in use takes the optimizer's step for the L2 gradient of all of them. The step is implicit,
w / (1 + x) for w (1 - x), so it cannot overshoot zero.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shardrec.models.network import Network
from shardrec.models.regulariser import COUNT_SLOTS
from shardrec.sharding.config import ADAM_BETAS
from shardrec.sharding.shards import WEIGHTS, Shard

_BLOCK_ROWS = 1 << 16
"""It divides COUNT_SLOTS, and bounds the temporary tensors."""
_SPARSE = 0.25
"""Where a smaller share of a block is in use, those rows are picked out."""


@dataclass(frozen=True)
class _Block:
    weights: Tensor
    squares: Tensor | None
    """The optimizer's sum or mean of squared gradients. SGD has none."""
    rows: slice | Tensor
    strengths: Tensor
    """[rows, 1]"""


class BagDecay:
    def __init__(self, network: Network, shards: Iterable[Shard]) -> None:
        assert network.regulariser is not None
        self.steps = network.regulariser.bag_period / network.growth
        """How many steps' gradient one decay stands for. Drawn negatives add to the counts, and so weaken it."""
        by_table = network.regulariser.bag_strengths
        # The counts of a zero-collision table are not by row.
        by_table = {t: s.max().expand(COUNT_SLOTS) if t in network.zero_collision else s for t, s in by_table.items()}
        places: dict[tuple[str, int, int], dict[str, Tensor]] = {}
        for shard in shards:
            if shard.table in by_table and shard.table not in network.frozen:
                places.setdefault((shard.table, shard.row, shard.column), {})[shard.part] = shard.tensor
        self.adam = any("momentum2" in parts for parts in places.values())
        self.blocks = [
            block
            for (table, first, _), parts in places.items()
            if WEIGHTS in parts
            for block in _blocks(parts, first, by_table[table])
        ]

    def apply(self, lr: float, steps_taken: int) -> None:
        size = lr * self.steps * (1 - ADAM_BETAS[1] ** steps_taken) ** 0.5 if self.adam else lr * self.steps
        for block in self.blocks:
            if block.squares is None:
                kept = 1 / (1 + size * block.strengths)
            else:  # A row that has had no gradient yet keeps its starting values.
                root = block.squares[block.rows].sqrt()
                kept = torch.where(root > 0, root / root.add(block.strengths, alpha=size), 1)
            block.weights[block.rows] *= kept


def _blocks(parts: dict[str, Tensor], first: int, by_slot: Tensor) -> Iterator[_Block]:
    """`parts` are a shard's weights and state, which start at the table's row `first`."""
    weights, squares = parts[WEIGHTS], parts.get("momentum2", parts.get("momentum1"))
    for edge in range(-(first % _BLOCK_ROWS), len(weights), _BLOCK_ROWS):
        own = slice(max(0, edge), edge + _BLOCK_ROWS)
        strengths = by_slot[(first + own.start) % COUNT_SLOTS :][: len(weights[own]), None]
        used = strengths[:, 0].nonzero()[:, 0]
        if len(used) >= _SPARSE * len(strengths) > 0:
            rows: slice | Tensor = slice(None)
        elif len(used):
            rows, strengths = used.to(weights.device), strengths[used]
        else:
            continue
        yield _Block(weights[own], None if squares is None else squares[own], rows, strengths.to(weights.device))
