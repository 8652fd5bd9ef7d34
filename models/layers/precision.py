"""Which dtype a layer works in."""

import torch
from torch import Tensor

ALIGNMENT = 8
"""A GPU's fast bf16 products need sizes that divide by this. Others take several times as long."""


def in_product_dtype(x: Tensor) -> Tensor:
    """`x` as the matrix products will take it. Casting before an expansion halves the memory that it passes through."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def full_precision(x: Tensor) -> torch.autocast:
    """A context without autocast, for products that are too thin to gain from it."""
    return torch.autocast(x.device.type, enabled=False)
