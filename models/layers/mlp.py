"""The multi-layer perceptron and its parts."""

from collections.abc import Callable
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from shardrec.models.ops.dropout import dropout
from shardrec.models.ops.linear import linear
from shardrec.models.options import MLPOptions


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, self.training)


class BatchNorm(nn.BatchNorm1d):
    """Batch norm for any number of rows: fewer than two have no spread, and use the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        measure = self.training and x.shape[0] > 1
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, measure, 0.1, self.eps)


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training and self.p else x


def hidden_layer(
    inputs: int, units: int, options: MLPOptions, activation: Callable[[int], nn.Module] | None = None
) -> nn.Sequential:
    """Linear, batch norm, activation (ReLU, or made from the number of units), dropout."""
    layer = nn.Sequential(Linear(inputs, units, bias=not options.batch_norm))
    if options.batch_norm:
        layer.append(BatchNorm(units))
    layer.append(activation(units) if activation else nn.ReLU(inplace=True))
    if options.dropout:
        layer.append(Dropout(options.dropout))
    return layer


class Tower(nn.Sequential):
    """The hidden layers alone: [batch, inputs] -> [batch, `size`]."""

    def __init__(self, inputs: int, options: MLPOptions, activation: Callable[[int], nn.Module] | None = None) -> None:
        sizes = [inputs, *options.hidden]
        super().__init__(*(hidden_layer(a, b, options, activation) for a, b in pairwise(sizes)))
        self.size = sizes[-1]


class MLP(nn.Module):
    """Hidden layers and one output unit: [batch, inputs] -> [batch]."""

    def __init__(self, inputs: int, options: MLPOptions, activation: Callable[[int], nn.Module] | None = None) -> None:
        super().__init__()
        self.tower = Tower(inputs, options, activation)
        self.head = nn.Linear(self.tower.size, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.tower(x)).squeeze(1).to(x.dtype)
