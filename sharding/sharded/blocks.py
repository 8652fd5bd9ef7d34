"""Tables of one width that share their messages, as one block of rows on each rank.

An address counts rows through the blocks, rank after rank. Sorting addresses therefore sorts them by rank, and one
kernel call answers all ranks in the order that they asked in.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shardrec.models.inputs import Lookup, Table
from shardrec.sharding.planner.layout import Layout
from shardrec.sharding.shards import Shard

_TABLE_SPAN = 1 << 44
"""More than any table's rows."""


class Blocks:
    """`ranks` are those that a table may have shards on."""

    def __init__(self, layouts: Sequence[Layout], ranks: Sequence[int]) -> None:
        self.layouts, self.width = layouts, layouts[0].table.kernel_width
        self.heights = dict.fromkeys(ranks, 0)
        self._starts: dict[tuple[Table, int], int] = {}
        """Where a table's shard starts in a rank's block."""
        for layout in layouts:
            for rank in layout.ranks:
                self._starts[layout.table, rank] = self.heights[rank]
                self.heights[rank] += layout.stripes.height
        self.edges = list(accumulate(self.heights.values(), initial=0))
        """Each block's first address, and the end of the last."""

    def addresses(self, layout: Layout) -> np.ndarray:
        """Of each stripe's first row. A replicated table's are those of the first copy."""
        edge = dict(zip(self.heights, self.edges))
        shards = np.array([edge[rank] + self._starts[layout.table, rank] for rank in layout.ranks])
        return shards[layout.stripes.shard] + layout.stripes.offset

    def shards(self, block: Shard, rank: int) -> Iterator[Shard]:
        """The stripes in a rank's block of weights or optimizer state."""
        for layout in self.layouts:
            if rank in layout.ranks:
                table, stripes, copied = layout.table, layout.stripes, layout.route == "replica"
                own = stripes.shard == (0 if copied else layout.ranks.index(rank))
                starts = stripes.offset[own] + self._starts[table, rank]
                for first, start, rows in zip(stripes.first[own].tolist(), starts.tolist(), stripes.rows[own].tolist()):
                    values = block.tensor[start : start + rows, : table.stored_width]
                    yield replace(block, table=table.name, row=first, tensor=values, replica=copied and rank > 0)


class AddressMap:
    """Turns the ids of some lookups into addresses. An id that its table lacks gets one that the kernel refuses."""

    def __init__(self, lookups: Sequence[Lookup], blocks: Sequence[Blocks], device: torch.device) -> None:
        """`blocks` lay out the lookups' tables. The ids of any other table are left as they are."""
        known = {layout.table: (layout.stripes.first, b.addresses(layout)) for b in blocks for layout in b.layouts}
        tables = list(dict.fromkeys(lookup.table for lookup in lookups))
        self.end = max(*(b.edges[-1] for b in blocks), *(0 if table in known else table.rows for table in tables))
        self.dtype = torch.int32 if self.end < 2**31 - 1 else torch.int64
        # All tables lie on one line, far apart. A stripe shifts its part of the line, and a gap goes past the end.
        origin = {table: number * _TABLE_SPAN for number, table in enumerate(tables, start=1)}
        firsts, shifts = [], [np.array([self.end])]
        for table in tables:
            first, address = known.get(table, (np.zeros(1, int), np.zeros(1, int)))
            firsts.append(origin[table] + np.append(first, table.rows))
            shifts.append(np.append(address - first - origin[table], self.end))
        self._origins = torch.tensor([[origin[lookup.table]] for lookup in lookups], device=device)
        self._firsts, self._shifts = (torch.from_numpy(np.concatenate(x)).to(device) for x in (firsts, shifts))

    def __call__(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        """`lengths` is [lookups, examples], or None if every length is 1."""
        if lengths is None:
            line = (ids.view(len(self._origins), -1) + self._origins).view(-1)
        else:
            line = self._origins.view(-1).repeat_interleave(lengths.sum(dim=1), output_size=len(ids)).add_(ids)
        line += self._shifts.index_select(0, torch.bucketize(line, self._firsts, right=True))
        return line.clamp_(max=self.end).to(self.dtype)
