"""The multi-layer perceptron and its parts."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardrec.models.layers.precision import ALIGNMENT, in_product_dtype
from shardrec.models.options import MLPOptions

_LARGE_PRODUCT = 1 << 25
_IMAGES = 16
"""With fewer, torch keeps a 1 x 1 convolution from oneDNN."""


class Linear(nn.Linear):
    """On AMD processors torch's fp32 product, which is MKL's, runs at under half the rate of oneDNN's. So a large one
    is trained as a 1 x 1 convolution, which torch gives to oneDNN in both passes.

    For a GPU's bf16 products, the sizes are padded with zeros to the alignment.
    """

    def __init__(self, inputs: int, units: int, bias: bool = True) -> None:
        super().__init__(inputs, units, bias)
        self.as_convolution = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            return self._aligned(x)
        fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (self.as_convolution and self.training and fp32 and x.dim() == 2):
            return super().forward(x)
        if len(x) % _IMAGES or x.numel() * self.out_features < _LARGE_PRODUCT:
            return super().forward(x)
        images = x.reshape(_IMAGES, -1, 1, self.in_features).permute(0, 3, 1, 2)  # Channels last, with no copy.
        return F.conv2d(images, self.weight[:, :, None, None], self.bias).permute(0, 2, 3, 1).reshape(len(x), -1)

    def _aligned(self, x: Tensor) -> Tensor:
        more_inputs, more_units = -self.in_features % ALIGNMENT, -self.out_features % ALIGNMENT
        if not (more_inputs or more_units):
            return super().forward(x)
        x = F.pad(in_product_dtype(x), (0, more_inputs)) if more_inputs else x
        bias = None if self.bias is None else F.pad(self.bias, (0, more_units))
        y = F.linear(x, F.pad(self.weight, (0, more_inputs, 0, more_units)), bias)
        return y[..., : self.out_features] if more_units else y


class BatchNorm(nn.BatchNorm1d):
    """Batch norm for any number of rows: fewer than two have no spread, and use the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        measure = self.training and x.shape[0] > 1
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, measure, 0.1, self.eps)


class Dropout(nn.Dropout):
    """On the CPU, torch draws a whole random number for each unit, which costs more than the layer's product.
    This draws 16 bits for each, so the rate is rounded to a multiple of 1 / 65,536.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p) or x.device.type != "cpu" or torch.compiler.is_compiling():
            return super().forward(x)
        dropped = min(round(self.p * 65_536), 65_535)
        noise = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        noise = noise.view(torch.int16)[: x.numel()].view(x.shape)
        return x * noise.ge_(dropped - 32_768).to(x.dtype) * (65_536 / (65_536 - dropped))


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
