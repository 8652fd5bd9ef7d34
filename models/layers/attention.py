"""Attention among the fields of one example."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardrec.models.layers.pairs import ElementProducts
from shardrec.models.ops.attention import attention_weights
from shardrec.models.ops.precision import autocast, in_product_dtype
from shardrec.models.ops.tiles import Tiled, tiles

_NARROW = 64
"""Up to this many values in all heads' copies of a field's vector, moving data costs more than multiplying it."""


class SelfAttention(Tiled):
    """e_i <- relu(heads of sum_j softmax_j(<Q e_i, K e_j>) V e_j + W e_i): [batch, fields, inputs] -> [.., `size`]."""

    def __init__(self, inputs: int, heads: int, head_width: int, scaled: bool = False) -> None:
        super().__init__()
        self.heads, self.size = heads, heads * head_width
        self.scale = head_width**-0.5 if scaled else 1.0
        self.project = nn.Linear(inputs, 4 * self.size, bias=False)  # Q, K, V and W.

    def forward(self, vectors: Tensor) -> Tensor:
        _, fields, inputs = vectors.shape
        q, k, v, w = self.project.weight.view(4, self.heads, -1, inputs).unbind()
        if self.heads * inputs <= _NARROW:
            with autocast(vectors, bf16=False):
                matrices = (self.scale * k.mT @ q).flatten(0, 1), torch.block_diag(*v), w.flatten(0, 1)
            attend: Callable[[Tensor], Tensor] = partial(self._all_heads, *map(in_product_dtype, matrices))
        else:
            attend = partial(self._each_head, in_product_dtype(torch.cat([self.scale * q, k, v, w]).flatten(0, 1)))
        values = fields * max(4 * self.size, self.heads * fields)
        parts = [attend(tile).relu() for tile in tiles(in_product_dtype(vectors), values)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _all_heads(self, kq: Tensor, v: Tensor, w: Tensor, x: Tensor) -> Tensor:
        """<Q e_i, K e_j> is <K'Q e_i, e_j>, and V can follow the sum. So every head attends to `x` as it lies."""
        _, fields, inputs = x.shape
        queries = F.linear(x, kq).view(-1, fields * self.heads, inputs)
        sums = (attention_weights(queries, x) @ x).view(-1, self.heads * inputs)
        return torch.addmm(F.linear(x.flatten(0, 1), w), sums, v.T).view(-1, fields, self.size)

    def _each_head(self, qkvw: Tensor, x: Tensor) -> Tensor:
        projected = F.linear(x, qkvw).unflatten(2, (4, self.heads, -1))
        query, key, value, residual = projected.permute(2, 0, 3, 1, 4).contiguous().flatten(1, 2).unbind()
        sums = torch.baddbmm(residual, attention_weights(query, key), value)
        return sums.unflatten(0, (-1, self.heads)).transpose(1, 2).flatten(2)


class PairAttention(Tiled):
    """p.sum_ij a_ij (e_i * e_j), a = softmax of h.relu(W (e_i * e_j) + b): [batch, fields, width] -> [batch].

    p is applied before the pooling, which leaves one number for each pair to be weighted, and not a vector.
    """

    def __init__(self, fields: int, width: int, units: int) -> None:
        super().__init__()
        self.products = ElementProducts(fields)
        self.hidden = nn.Linear(width, units)
        self.h = nn.Parameter(torch.randn(units) / units**0.5)
        # The weights start even and sum to 1, so this starts the layer as a factorization machine.
        self.p = nn.Parameter(torch.full((width,), float(self.products.size)))

    def forward(self, vectors: Tensor) -> Tensor:
        size = self.products.size * max(self.hidden.weight.shape)
        return torch.cat([torch.mul(*self.attend(tile)).sum(dim=0) for tile in tiles(vectors, size)])

    def attend(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """a_ij and p.(e_i * e_j), each [pairs, batch]."""
        products = self.products(in_product_dtype(vectors).transpose(0, 1)).flatten(0, 1)  # [pairs * batch, width]
        # p is one more row of W, so one product reads the pairs for both.
        weight, bias = torch.cat([self.hidden.weight, self.p[None]]), F.pad(self.hidden.bias, (0, 1))
        hidden, values = torch.addmm(bias[:, None], weight, products.T).split([len(self.h), 1])
        shape = (self.products.size, vectors.shape[0])
        return (self.h[None] @ hidden.relu()).view(shape).softmax(dim=0, dtype=vectors.dtype), values.view(shape)
