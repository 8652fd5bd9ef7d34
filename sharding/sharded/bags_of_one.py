"""Runs a CPU kernel's unpooled lookups as bags of one id each.

FBGEMM's unpooled backward pass on the CPU takes about 1.4 microseconds for each distinct row, ten times what the pooled
one does, and would be half of a DIN step. The two give the same rows and the same updates.
"""

from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor

_MOST_BAGS_AN_ID = 8
"""Every feature has as many bags as the fullest. Beyond this, the empty ones cost more than is saved."""


class BagsOfOne:
    """A pair of forward hooks. The caller still passes its jagged ids, and gets one row for each."""

    def __init__(self, kernel: Any) -> None:
        self.features = [len(list(run)) for _, run in groupby(kernel.feature_table_map)]
        """How many adjacent features read each table. A table's ids may fill the bags of any of them."""
        self.sizes: list[int] | None = None
        """For the call in progress: each table's full bags, and then its empty ones."""

    @classmethod
    def attach(cls, kernel: Any) -> None:
        """Leaves pooled kernels and those on a GPU as they are."""
        if kernel.use_cpu and kernel.pooling_mode == PoolingMode.NONE:
            hooks = cls(kernel)
            kernel.register_forward_pre_hook(hooks.before, with_kwargs=True)
            kernel.register_forward_hook(hooks.after, always_call=True)

    def before(self, kernel: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        self.sizes = None
        if not torch.is_grad_enabled():
            return None
        offsets, features = kwargs["offsets"], sum(self.features)
        examples = (len(offsets) - 1) // features
        bounds = offsets[[examples * first for first in (0, *accumulate(self.features))]].tolist()
        tables = [(start, stop - start, count) for (start, stop), count in zip(pairwise(bounds), self.features)]
        bags = max(-(-ids // count) for _, ids, count in tables)
        if not 0 < bags * features <= _MOST_BAGS_AN_ID * bounds[-1]:
            return None
        self.sizes = [size for _, ids, count in tables for size in (ids, count * bags - ids)]
        kernel.pooling_mode = PoolingMode.SUM
        starts = [torch.arange(start, start + count * bags).clamp_(max=start + ids) for start, ids, count in tables]
        return args, kwargs | {"offsets": torch.cat([*starts, offsets[-1:]]).to(offsets.dtype)}

    def after(self, kernel: Any, args: tuple, output: Tensor | None) -> Tensor | None:
        """[bags, features * width] -> [ids, width]."""
        kernel.pooling_mode = PoolingMode.NONE
        if self.sizes is None or output is None:
            return None
        rows = torch.cat(output.view(len(output), sum(self.features), -1).unbind(dim=1))
        return torch.cat(rows.split(self.sizes)[::2])
