"""Which dtype a layer works in."""

import torch
from torch import Tensor

ALIGNMENT = 8
"""A GPU's fast bf16 products need sizes that divide by this. Others take several times as long."""


def in_product_dtype(x: Tensor) -> Tensor:
    """`x` as the matrix products will take it. Casting before an expansion halves the memory that it passes through."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def autocast(x: Tensor, bf16: bool) -> torch.autocast:
    """A context in which the products on the device of `x` take bf16, or else their operands as they are."""
    return torch.autocast(x.device.type, torch.bfloat16, enabled=bf16)
