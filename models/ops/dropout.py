"""Dropout. On the CPU, torch draws a whole random number for each unit, which costs more than the layer's product."""

import torch
import torch.nn.functional as F
from torch import Tensor


def dropout(x: Tensor, rate: float) -> Tensor:
    """A CPU draws 16 bits for each unit, so there the rate is rounded to a multiple of 1 / 65,536."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    dropped = min(round(rate * 65_536), 65_535)
    noise = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    noise = noise.view(torch.int16)[: x.numel()].view(x.shape)
    return x * noise.ge_(dropped - 32_768).to(x.dtype) * (65_536 / (65_536 - dropped))
