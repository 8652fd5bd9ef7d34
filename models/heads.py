"""What a model predicts. A head ties one column of its output to a label, a loss and a link."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardrec.models.inputs import LABEL, named
from shardrec.models.objectives import Objective


class Loss(NamedTuple):
    """A sum over examples or positions. Both parts add up over ranks and steps, and their ratio is the mean loss."""

    total: Tensor
    weight: Tensor

    @classmethod
    def of(cls, each: Tensor, shares: Tensor) -> "Loss":
        return cls((each * shares).sum(), shares.sum())


@dataclass(frozen=True)
class Head:
    objective: Objective
    name: str = ""
    weight: float = 1.0
    """Its part in the joint loss of several."""
    partial: bool = False
    """Whether its label may be NaN, which leaves the example out of this head."""

    def loss(self, value: Tensor, dense: dict[str, Tensor], shares: Tensor) -> Loss:
        if self.name:
            dense = dense | {LABEL: dense[named(LABEL, self.name)]}
        if self.partial:
            shares = torch.where(dense[LABEL].isnan(), 0, shares)
            dense = dense | {LABEL: dense[LABEL].nan_to_num()}
        return Loss.of(self.objective.loss(value.float(), dense), shares)
