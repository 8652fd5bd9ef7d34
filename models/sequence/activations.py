"""The activations of the DIN paper. Each takes [rows, units], and has one slope for each unit."""

from typing import Any

import torch
from torch import Tensor, nn

EPS = 1e-8
MOMENTUM = 0.1


class PReLU(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.full((units,), 0.25))

    def forward(self, x: Tensor, measure: bool = True, real: Tensor | None = None) -> Tensor:
        return torch.addcmul(x.relu(), self.alpha.to(x.dtype), x.clamp(max=0))


class Dice(nn.Module):
    """p x + (1 - p) alpha x, with p = sigmoid((x - mean) / sqrt(var + 1e-8)) for each unit.

    Training takes the statistics from the batch. Inference, a batch of fewer than two rows, and one that the caller
    does not want to `measure`, use the running ones. With `real`, the other rows count for nothing.
    """

    mean: Tensor
    var: Tensor
    batches: Tensor

    def __init__(self, units: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(units))
        self.register_buffer("mean", torch.zeros(units))
        self.register_buffer("var", torch.ones(units))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, x: Tensor, measure: bool = True, real: Tensor | None = None) -> Tensor:
        mean, var = self.mean, self.var
        if self.training and measure and real is not None:
            mean, var = self._measure_real(x.float(), real)
        elif self.training and measure and x.shape[0] > 1:
            mean, var = torch.zeros_like(self.mean), torch.zeros_like(self.var)
            result = _MeasuredDice.apply(x, self.alpha, mean, var)
            self._remember(mean, var)
            return result
        return x * _slopes(((x - mean) * (var + EPS).rsqrt()).to(x.dtype).sigmoid(), self.alpha)

    def _measure_real(self, x: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """The statistics to use. How many rows are real is known only on the device."""
        count = real.sum()
        shares = real[:, None] / count.clamp(min=1)
        mean = (x * shares).sum(dim=0)
        var = ((x - mean).square() * shares).sum(dim=0)
        enough = count > 1
        mean, var = torch.where(enough, mean, self.mean), torch.where(enough, var, self.var)
        self._remember(mean.detach(), var.detach() * torch.where(enough, count / (count - 1), 1), enough)
        return mean, var

    def _remember(self, mean: Tensor, var: Tensor, counted: Tensor | int = 1) -> None:
        # The first batches are averaged evenly. Real variances can be 1e-6, which a fading start of 1 would swamp.
        self.batches += counted
        share = self.batches.reciprocal().clamp(MOMENTUM, 1)
        self.mean.lerp_(mean, share)
        self.var.lerp_(var, share)


def _slopes(p: Tensor, alpha: Tensor) -> Tensor:
    alpha = alpha.to(p.dtype)
    return torch.addcmul(alpha, 1 - alpha, p)


class _MeasuredDice(torch.autograd.Function):
    """Leaves the batch's statistics in `mean` and `var`. Its backward makes half as many passes as autograd's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        standard, *statistics = torch.native_batch_norm(x, None, None, mean, var, True, 1.0, EPS)
        p = standard.sigmoid_()
        slopes = _slopes(p, alpha)
        ctx.save_for_backward(x, alpha, p, slopes, *statistics)
        return x * slopes

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, alpha, p, slopes, *statistics = ctx.saved_tensors
        by_alpha = grad * x
        by_alpha.addcmul_(by_alpha, p, value=-1)
        # The standardised value's gradient is p (1 - alpha) times alpha's. The second factor enters as a norm's weight.
        through_p, *_ = torch.ops.aten.native_batch_norm_backward(
            by_alpha * p, x, 1 - alpha, None, None, *statistics, True, EPS, [True, False, False]
        )
        return through_p.addcmul_(grad, slopes), by_alpha.sum(dim=0).to(alpha.dtype), None, None


ACTIVATIONS = {"dice": Dice, "prelu": PReLU}
