"""One rank's part of a step, as both back ends take it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardrec.models.inputs import Lookup


def id_order(lookups: Sequence[Lookup]) -> list[Lookup]:
    """The order of the ids in a batch: pooled lookups, then the others, each in the model's order."""
    return sorted(lookups, key=lambda lookup: not lookup.pooled)


@dataclass
class Batch:
    ids: Tensor
    """Table rows, lookup after lookup in `id_order`."""
    lengths: Tensor
    """[lookups, examples]: ids in each example."""
    totals: list[int]
    """Ids in each lookup, kept on the host so that nothing has to ask the device."""
    dense: dict[str, Tensor]
    stride: int
    """The most examples that any rank has in this step. Exchanges are padded to it with empty examples."""
    scale: float | None = None
    """The number of ranks over the weight that the step is expected to have on all of them."""
    one_each: bool = False
    """Whether all lengths are known to be 1."""

    @property
    def examples(self) -> int:
        return self.lengths.shape[1]

    def to(self, device: torch.device) -> "Batch":
        dense = {name: tensor.to(device, non_blocking=True) for name, tensor in self.dense.items()}
        ids, lengths = self.ids.to(device, non_blocking=True), self.lengths.to(device, non_blocking=True)
        return replace(self, ids=ids, lengths=lengths, dense=dense)


def model_order(lookups: Sequence[Lookup]) -> list[int] | None:
    """Where each of the model's lookups stands in `id_order`, or None if the two orders are one."""
    features = [lookup.feature for lookup in id_order(lookups)]
    order = [features.index(lookup.feature) for lookup in lookups]
    return None if order == sorted(order) else order
