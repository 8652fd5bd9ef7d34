"""A linear layer's product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardrec.models.ops.precision import ALIGNMENT, in_product_dtype

AS_CONVOLUTION = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
"""On AMD processors torch's fp32 product, which is MKL's, runs at under half the rate of oneDNN's. So a large one is
trained as a 1 x 1 convolution, which torch gives to oneDNN in both passes."""
_LARGE_PRODUCT = 1 << 25
_IMAGES = 16
"""With fewer, torch keeps a 1 x 1 convolution from oneDNN."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, training: bool) -> Tensor:
    if x.is_cuda and torch.is_autocast_enabled("cuda"):
        return _aligned(x, weight, bias)
    fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (AS_CONVOLUTION and training and fp32 and x.dim() == 2):
        return F.linear(x, weight, bias)
    if len(x) % _IMAGES or x.numel() * len(weight) < _LARGE_PRODUCT:
        return F.linear(x, weight, bias)
    images = x.reshape(_IMAGES, -1, 1, x.shape[1]).permute(0, 3, 1, 2)  # Channels last, with no copy.
    return F.conv2d(images, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(len(x), -1)


def _aligned(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a GPU's bf16 products, the sizes are padded with zeros to the alignment."""
    units, inputs = weight.shape
    more_inputs, more_units = -inputs % ALIGNMENT, -units % ALIGNMENT
    if not (more_inputs or more_units):
        return F.linear(x, weight, bias)
    x = F.pad(in_product_dtype(x), (0, more_inputs)) if more_inputs else x
    bias = None if bias is None else F.pad(bias, (0, more_units))
    y = F.linear(x, F.pad(weight, (0, more_inputs, 0, more_units)), bias)
    return y[..., :units] if more_units else y
