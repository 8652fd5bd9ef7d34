"""Operations on lists stored end to end: `values` is [items, ...] and `lengths` is [batch]."""

import torch
from torch import Tensor

from shardrec.models.inputs import Pooling


def owners(lengths: Tensor, items: int, padded: bool = False) -> Tensor:
    """[items]: the example that each item belongs to. Knowing `items` spares a wait for the device.

    If `padded`, there may be more items than the lengths add up to. Those fall to the last example.
    """
    if padded:
        return torch.searchsorted(lengths[:-1].cumsum(0), torch.arange(items, device=lengths.device), right=True)
    return torch.repeat_interleave(lengths.long(), output_size=items)


def real_items(lengths: Tensor, items: int) -> Tensor:
    """[items]: false for the padding."""
    return torch.arange(items, device=lengths.device) < lengths.sum()


def pool(
    values: Tensor, lengths: Tensor, pooling: Pooling, weights: Tensor | None = None, padded: bool = False
) -> Tensor:
    """[items, width] -> [batch, width]. An empty list gives zero, and a weighted mean divides by the total weight.

    If `padded`, the values and weights may end in zeros that belong to no example.
    """
    owner = owners(lengths, values.shape[0], padded)
    zeros = values.new_zeros(lengths.shape[0], values.shape[1])
    if weights is not None:
        values = values * weights[:, None]
    if pooling == "max":
        if padded:
            values = torch.where(real_items(lengths, values.shape[0])[:, None], values, -torch.inf)
        # Starting from zeros would give them a share of the gradient wherever the maximum is zero.
        top = (zeros - torch.inf).scatter_reduce(0, owner[:, None].expand_as(values), values, "amax")
        return torch.where(lengths[:, None] > 0, top, zeros)
    total = zeros.scatter_add(0, owner[:, None].expand_as(values), values)
    if pooling == "sum":
        return total
    size = lengths if weights is None else weights.new_zeros(lengths.shape[0]).scatter_add(0, owner, weights)
    return total / torch.where(size == 0, 1, size)[:, None]
