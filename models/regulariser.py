"""Mini-batch-aware regularisation (Zhou et al., 2018), in its exact form.

Each looked-up id j adds (strength / 2) |e_j|^2 N / n_j to its example's loss, where n_j is its count in the N training
examples. Over an epoch that is L2 on the whole table, yet a step touches only the rows in its batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardrec.models.inputs import Inputs, Lookup
from shardrec.models.ops.jagged import owners

COUNT_SLOTS = 1 << 22
"""Row r is counted in slot r % COUNT_SLOTS, which bounds the counts of a table of any size."""


class _Decay(torch.autograd.Function):
    """Passes `rows` through, and adds `rate * rows` to their gradient. The penalty's value is never needed."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, rate: Tensor) -> Tensor:
        ctx.save_for_backward(rows, rate)
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows, rate = ctx.saved_tensors
        return torch.addcmul(grad, rows, rate), None


class Regulariser(nn.Module):
    """`counts` holds each table's count in each slot. Pooled lookups must have one id for each example."""

    rates: Tensor
    pooled_starts: Tensor
    column_lookup: Tensor

    def __init__(self, lookups: Sequence[Lookup], counts: Mapping[str, Tensor], examples: int, strength: float) -> None:
        super().__init__()
        self.lookups = list(lookups)
        tables = {lookup.table.name: lookup.table for lookup in lookups}
        slots = [counts[table.ids or name].float().clamp(min=1) for name, table in tables.items()]
        ends = torch.tensor([0] + [len(s) for s in slots]).cumsum(0).tolist()
        self.starts = dict(zip(tables, ends))
        self.register_buffer("rates", strength * examples / torch.cat(slots), persistent=False)

        pooled = [lookup.table for lookup in lookups if lookup.pooled]
        widths = torch.tensor([table.stored_width for table in pooled], dtype=torch.long)
        self.num_pooled = len(pooled)
        self.uniform = len(widths.unique()) == 1
        narrowest = torch.int32 if ends[-1] < 2**31 else torch.int64
        starts = torch.tensor([self.starts[table.name] for table in pooled], dtype=narrowest)
        self.register_buffer("pooled_starts", starts[:, None], persistent=False)
        self.register_buffer("column_lookup", torch.repeat_interleave(widths), persistent=False)

    def forward(self, inputs: Inputs, ids: Tensor, shares: Tensor) -> Inputs:
        """`ids` holds the pooled lookups' ids and then the others'; `shares` is each example's part in the loss."""
        assert inputs.lengths is not None
        batch = shares.shape[0]
        slots = ids & (COUNT_SLOTS - 1)
        pooled, used = inputs.pooled, self.num_pooled * batch
        if self.num_pooled:
            where = slots[:used].view(self.num_pooled, batch) + self.pooled_starts
            rate = (self.rates.index_select(0, where.flatten()).view_as(where) * shares).T  # [batch, lookups]
            if self.uniform:
                pooled = _Decay.apply(pooled.view(batch, self.num_pooled, -1), rate.contiguous()[..., None]).flatten(1)
            else:
                pooled = _Decay.apply(pooled, rate[:, self.column_lookup])
        rows = {}
        for index, lookup in enumerate(self.lookups):
            if not lookup.pooled:
                found = inputs.rows[lookup.feature]
                count = found.shape[0]
                rate = self.rates.index_select(0, slots[used : used + count] + self.starts[lookup.table.name])
                rate = rate * shares.index_select(0, owners(inputs.lengths[index], count, inputs.padded))
                rows[lookup.feature] = _Decay.apply(found, rate[:, None])
                used += count
        return replace(inputs, pooled=pooled, rows=rows)
