"""Products of every pair of fields."""

import torch
from torch import Tensor, nn

from shardrec.models.ops.pairs import element_products, inner_products


class InnerProducts(nn.Module):
    """<e_i, e_j> for i < j, in the order of `triu_indices`: [batch, fields, width] -> [batch, `size`]."""

    upper: Tensor
    pair_of: Tensor

    def __init__(self, fields: int) -> None:
        super().__init__()
        first, second = torch.triu_indices(fields, fields, 1)
        self.size = len(first)
        self.register_buffer("upper", first * fields + second, persistent=False)
        pair_of = torch.full((fields, fields), self.size)
        pair_of[first, second] = pair_of[second, first] = torch.arange(self.size)
        self.register_buffer("pair_of", pair_of.flatten(), persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        return inner_products(vectors, self.upper, self.pair_of)


class ElementProducts(nn.Module):
    """x_i * x_j for each pair in `first` and `second`: [fields, ...] -> [`size`, ...]. `squares` includes i = j.

    Pairs are in the order of j - i, so that those of one distance are a product of two slices, and nothing is gathered.
    """

    first: Tensor
    second: Tensor

    def __init__(self, fields: int, squares: bool = False) -> None:
        super().__init__()
        self.nearest = 0 if squares else 1
        pairs = [(i, i + distance) for distance in range(self.nearest, fields) for i in range(fields - distance)]
        self.size = len(pairs)
        self.register_buffer("first", torch.tensor([i for i, _ in pairs]), persistent=False)
        self.register_buffer("second", torch.tensor([j for _, j in pairs]), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return element_products(x, self.first, self.second, self.nearest)
