"""Moves between one row for each example and one row for each item of its history, with no padding between them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardrec.models.ops.jagged import owners, pool, real_items


@dataclass(frozen=True)
class Segments:
    """Where each example's items lie among all the batch's."""

    lengths: Tensor
    """[batch]"""
    starts: Tensor
    """[batch]"""
    owner: Tensor
    """[items]"""
    real: Tensor | None = None
    """[items]: false for the rows of zeros after the last example's, where there may be any."""

    @classmethod
    def of(cls, lengths: Tensor, items: int, padded: bool = False) -> "Segments":
        lengths, real = lengths.long(), real_items(lengths, items) if padded else None
        return cls(lengths, lengths.cumsum(0) - lengths, owners(lengths, items, padded), real)

    def spread(self, rows: Tensor) -> Tensor:
        """[batch, width] -> [items, width]: each item gets its example's row."""
        if torch.compiler.is_compiling() or self.real is not None:
            return rows.float().index_select(0, self.owner).to(rows.dtype)  # So that the gradient adds up in fp32.
        return _Spread.apply(rows, self)

    def spread_real(self, values: Tensor) -> Tensor:
        """[batch] -> [items]: each item gets its example's value, and the padding zero."""
        spread = values.index_select(0, self.owner)
        return spread if self.real is None else torch.where(self.real, spread, 0)

    def sum(self, values: Tensor, weights: Tensor) -> Tensor:
        """[items, width], [items] -> [batch, width]. An empty history gives zero."""
        if torch.compiler.is_compiling() or self.real is not None:
            return pool(values, self.lengths, "sum", weights, self.real is not None)
        return _WeightedSum.apply(values, weights, self)

    def total(self, values: Tensor) -> Tensor:
        """[items] -> [batch]."""
        return values.new_zeros(self.lengths.shape[0]).scatter_add(0, self.owner, values)

    def softmax(self, scores: Tensor) -> Tensor:
        """[items] -> [items], summing to 1 within each history."""
        if self.real is not None:  # Beside any real item, the padding then gets exactly zero.
            scores = torch.where(self.real, scores, torch.finfo(scores.dtype).min)
        lowest = scores.new_full((self.lengths.shape[0],), -torch.inf)
        top = lowest.scatter_reduce(0, self.owner, scores.detach(), "amax")
        powers = (scores - top.index_select(0, self.owner)).exp()
        return powers / self.total(powers).index_select(0, self.owner)


def _add_up(values: Tensor, segments: Segments, weights: Tensor | None = None) -> Tensor:
    """A bag lookup adds up adjacent rows several times faster than a scatter, and in a fixed order on CUDA."""
    items = torch.arange(values.shape[0], device=values.device)
    return F.embedding_bag(items, values.detach().contiguous(), segments.starts, mode="sum", per_sample_weights=weights)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, segments: Segments) -> Tensor:
        ctx.segments = segments
        return rows.contiguous().index_select(0, segments.owner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _add_up(grad, ctx.segments), None


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weights: Tensor, segments: Segments) -> Tensor:
        ctx.save_for_backward(values, weights)
        ctx.owner = segments.owner
        return _add_up(values, segments, weights.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        values, weights = ctx.saved_tensors
        each = grad.contiguous().index_select(0, ctx.owner)
        weights_grad = (each * values).sum(dim=1)
        return each.mul_(weights[:, None]), weights_grad, None
