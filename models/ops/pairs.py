"""Products of every pair of fields."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardrec.models.ops.precision import ALIGNMENT, in_product_dtype


def inner_products(vectors: Tensor, upper: Tensor, pair_of: Tensor) -> Tensor:
    """`upper` is each pair's place in the flat matrix of all products, and `pair_of` is each place's pair."""
    vectors, fields = in_product_dtype(vectors), vectors.shape[1]
    if vectors.is_cuda and vectors.dtype == torch.bfloat16 and (more := -fields % ALIGNMENT):
        vectors, upper = F.pad(vectors, (0, 0, 0, more)), upper + upper // fields * more
        pair_of = F.pad(pair_of.view(fields, fields), (0, more, 0, more), value=len(upper)).flatten()
    if torch.is_grad_enabled():
        return _UpperProducts.apply(vectors, upper, pair_of)
    return _upper_products(vectors, upper)


def _upper_products(vectors: Tensor, upper: Tensor) -> Tensor:
    return torch.bmm(vectors, vectors.mT).flatten(1).gather(1, upper.expand(vectors.shape[0], -1))


class _UpperProducts(torch.autograd.Function):
    """With the gradient laid out as a symmetric matrix, one product serves both fields of every pair."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, upper: Tensor, pair_of: Tensor) -> Tensor:
        ctx.save_for_backward(vectors, pair_of)
        return _upper_products(vectors, upper)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        vectors, pair_of = ctx.saved_tensors
        batch, fields, _ = vectors.shape
        symmetric = F.pad(grad, (0, 1)).gather(1, pair_of.expand(batch, -1))
        return torch.bmm(symmetric.view(batch, fields, fields), vectors), None, None


def element_products(x: Tensor, first: Tensor, second: Tensor, nearest: int) -> Tensor:
    """x[first] * x[second], for all pairs in the order of their distance, from `nearest` up."""
    if x.is_cpu and not torch.compiler.is_compiling():
        return _SlicedProducts.apply(x.contiguous(), nearest)
    return x.index_select(0, first) * x.index_select(0, second)


class _SlicedProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, nearest: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.counts = list(range(len(x) - nearest, 0, -1))
        products = x.new_empty(sum(ctx.counts), *x.shape[1:])
        for count, part in zip(ctx.counts, products.split(ctx.counts)):
            torch.mul(x[:count], x[-count:], out=part)
        return products

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        total = torch.zeros_like(x)
        for count, part in zip(ctx.counts, grad.split(ctx.counts)):
            total[:count].addcmul_(part, x[-count:])
            total[-count:].addcmul_(part, x[:count])
        return total, None


def field_aware_sum(vectors: Tensor) -> Tensor:
    """The sum of <v_ij, v_ji> over i < j: [batch, fields, fields, width] -> [batch]."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return _FieldAwareSum.apply(vectors)
    upper = vectors.new_ones(vectors.shape[1:3]).triu(1)
    return ((vectors * vectors.transpose(1, 2)).sum(dim=3) * upper).sum(dim=(1, 2))


class _FieldAwareSum(torch.autograd.Function):
    """The gradient of v_ij is v_ji, so one transposed copy serves both directions."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        partners = vectors.transpose(1, 2).clone(memory_format=torch.contiguous_format)
        partners.diagonal(dim1=1, dim2=2).zero_()
        ctx.save_for_backward(partners)
        return 0.5 * (vectors * partners).flatten(1).sum(dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (partners,) = ctx.saved_tensors
        return partners * grad[:, None, None, None]
