"""Scores each item of a history against the target: [items, size], [batch, target size] -> [items]."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardrec.models.ops.precision import in_product_dtype
from shardrec.models.ops.segments import Segments
from shardrec.models.sequence.activations import ACTIVATIONS
from shardrec.models.sequence.catalog import AttentionOptions


class ActivationUnit(nn.Module):
    """DIN's MLP of (e; q; e * q), and of e - q if asked. An item's leading columns are those that the target has."""

    def __init__(self, size: int, target_size: int, options: AttentionOptions) -> None:
        super().__init__()
        self.parts = [size] + [target_size] * (3 if options.difference else 2)
        sizes = options.unit_sizes
        self.first = nn.Linear(sum(self.parts), sizes[0])
        self.later = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))
        self.head = nn.Linear(sizes[-1], 1)
        self.activations = nn.ModuleList(ACTIVATIONS[options.activation](units) for units in sizes)

    def forward(self, items: Tensor, target: Tensor, segments: Segments) -> Tensor:
        x = self._first_layer(items, target, segments)
        # A rank with no rows in a step holds one stand-in, whose items must reach no statistic.
        measure = self.training and target.shape[0] > 1
        for activation, layer in zip(self.activations, self.later):
            x = layer(activation(x, measure, segments.real))
        x = self.activations[-1](x, measure, segments.real)
        # In bf16, a matrix product with one column is slower than this.
        return (x * self.head.weight.to(x.dtype)).sum(dim=1).to(items.dtype) + self.head.bias

    def _first_layer(self, items: Tensor, target: Tensor, segments: Segments) -> Tensor:
        """The layer is linear, so e - q joins the weights of e and q, and q's part is computed once an example."""
        of_item, of_target, of_product, *of_difference = self.first.weight.split(self.parts, dim=1)
        for weight in of_difference:
            of_item, of_target = of_item + F.pad(weight, (0, self.parts[0] - self.parts[1])), of_target - weight
        x = segments.spread(F.linear(target, of_target, self.first.bias))
        items, target = in_product_dtype(items), in_product_dtype(target)
        product = items[:, : target.shape[1]] * segments.spread(target)
        return torch.addmm(torch.addmm(x, items, of_item.T), product, of_product.T)


class Bilinear(nn.Module):
    """h' W q."""

    def __init__(self, size: int, target_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(size, target_size))

    def forward(self, items: Tensor, target: Tensor, segments: Segments) -> Tensor:
        return (items * segments.spread(F.linear(target, self.weight).to(items.dtype))).sum(dim=1)
