"""Works through a batch in pieces that fit a CPU's cache."""

import torch
from torch import Tensor, nn

_TILE_VALUES = 1 << 20
"""A tile's largest tensor has about this many values, so that each operation finds it in the cache."""


class Tiled(nn.Module):
    """A layer that works through `tiles`. On a CPU that beats compiling it, which would take the batch whole."""


def tiles(x: Tensor, values_per_example: int) -> tuple[Tensor, ...]:
    """Splits a batch on a CPU. A GPU does better with the whole, and a compiler would unroll the tiles."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return (x,)
    return x.split(max(16, _TILE_VALUES // values_per_example // 16 * 16))
