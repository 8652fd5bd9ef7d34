"""A GRU over jagged histories, with DIEN's attentional gates."""

from typing import Literal

import torch
from torch import Tensor, nn

from shardrec.models.ops.gru import gru, has_kernel

Gate = Literal["gru", "augru", "agru"]


class GRU(nn.Module):
    """From h = 0, for each item x with attention a:

        r = sigmoid(W_r x + U_r h)      z = sigmoid(W_z x + U_z h)      c = tanh(W_c x + r * U_c h)
        h <- (1 - u) h + u c, where u is z ("gru"), a z ("augru") or a ("agru", which has no z)

    `input` holds W and `state` holds U, each with biases, in the order r, z, c.
    """

    def __init__(self, size: int, gate: Gate = "gru", last: bool = False) -> None:
        super().__init__()
        self.size, self.gate, self.last = size, gate, last
        self.waits_for_device = not has_kernel(size)
        gates = 2 if gate == "agru" else 3
        self.input = nn.Linear(size, gates * size)
        self.state = nn.Linear(size, gates * size)
        with torch.no_grad():
            # Random biases would drown vectors that start near zero. With W_c = I, states start in the items' space.
            self.input.bias.zero_()
            self.state.bias.zero_()
            self.input.weight[-size:] = torch.eye(size)

    def forward(self, x: Tensor, lengths: Tensor, attention: Tensor | None = None) -> Tensor:
        """[items, size] -> every state, or if `last`, [batch, size]: each history's last, and zero for an empty one."""
        weights = self.input.weight, self.input.bias, self.state.weight, self.state.bias
        return gru(x, lengths, attention, weights, self.last, not self.waits_for_device)
