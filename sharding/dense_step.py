"""The dense forward and backward passes of a step, replayed as a CUDA graph once their shapes have settled.

A GPU finishes most dense modules sooner than Python can launch their kernels one by one. A graph is one launch.
"""

from typing import Any

import torch
from torch import Tensor

from shardrec.models.inputs import Inputs
from shardrec.models.network import Network, Result

_EAGER_STEPS = 2
"""Steps of the same shapes before a capture. They let the libraries and the compiler do what they do only once."""
_MOST_COPIED_BYTES = 256 << 20
"""A graph reads its own copy of the looked-up rows. Beyond this size the GPU, not the host, sets the pace."""


class DenseStep:
    """Is called as the network is. With `network.graphed`, the dense gradients are there on return, and the loss's
    backward pass only takes the rows' gradients to the tables.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.reset()

    def reset(self) -> None:
        """Drops the graph, which knows nothing of later changes to how the network runs."""
        self.graph: _Graph | None = None
        self._shapes: object = None
        """The graph's, or until there is one, the last step's."""
        self._repeats = 0

    def __call__(self, inputs: Inputs, ids: Tensor, scale: float | None = None) -> tuple[Tensor, Result]:
        network = self.network
        if not (network.graphed and network.training):
            return network(inputs, ids, scale)
        ids = ids if network.regulariser else ids[:0]  # Nothing else reads them, and their number varies in bags.
        looked_up = _looked_up(inputs)
        shapes = [tensor.shape for tensor in _tensors(inputs, ids)], list(inputs.dense), scale is None
        if self.graph is None:
            self._repeats, self._shapes = self._repeats + 1 if shapes == self._shapes else 0, shapes
            if self._repeats == _EAGER_STEPS and sum(rows.nbytes for rows in looked_up) <= _MOST_COPIED_BYTES:
                self.graph = _Graph(network, inputs, ids, scale)
        if self.graph and shapes == self._shapes:
            names, losses, grads = self.graph.replay(inputs, ids, scale)
        else:
            names, losses, grads = _gradients(network, inputs, ids, scale)
        return _KnownGradients.apply(losses[:1], grads, *looked_up), Result(dict(zip(names, losses[1:].unbind())))


Gradients = tuple[list[str], Tensor, list[Tensor | None]]
"""The losses' names, their sum followed by each, and the gradient of each of `_looked_up`."""


def _gradients(network: Network, inputs: Inputs, ids: Tensor, scale: float | Tensor | None) -> Gradients:
    """No autograd node outlives the call: one left from an eager step would tie the capture to that step's stream."""
    pooled, *rows = leaves = [found.detach().requires_grad_() for found in _looked_up(inputs)]
    total, result = network(Inputs(pooled, dict(zip(inputs.rows, rows)), inputs.lengths, inputs.dense), ids, scale)
    total.backward()
    return list(result.losses), torch.stack([total.detach()[0], *result.losses.values()]), [x.grad for x in leaves]


class _Graph:
    def __init__(self, network: Network, inputs: Inputs, ids: Tensor, scale: float | None) -> None:
        self.tensors = [tensor.detach().clone() for tensor in _tensors(inputs, ids)]
        own = iter(self.tensors)
        pooled, rows = next(own), dict(zip(inputs.rows, own))
        dense = dict(zip(inputs.dense, own))
        lengths, ids = own
        self.scale = scale
        self.scale_on_device = None if scale is None else pooled.new_full((), scale)
        self.graph = torch.cuda.CUDAGraph()
        # Other threads go on using CUDA: the reader pins memory, and NCCL polls events.
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.outputs = _gradients(network, Inputs(pooled, rows, lengths, dense), ids, self.scale_on_device)

    def replay(self, inputs: Inputs, ids: Tensor, scale: float | None) -> Gradients:
        with torch.no_grad():
            for own, given in zip(self.tensors, _tensors(inputs, ids)):
                own.copy_(given)
        if self.scale_on_device is not None and scale not in (None, self.scale):
            self.scale = scale
            self.scale_on_device.fill_(scale or 0)
        self.graph.replay()
        names, losses, grads = self.outputs
        return names, losses.clone(), grads


class _KnownGradients(torch.autograd.Function):
    """A loss whose gradients with respect to the rows have been worked out already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor | None], *rows: Tensor) -> Tensor:
        ctx.grads = grads
        return loss

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.grads


def _looked_up(inputs: Inputs) -> list[Tensor]:
    return [inputs.pooled, *inputs.rows.values()]


def _tensors(inputs: Inputs, ids: Tensor) -> list[Tensor]:
    assert inputs.lengths is not None
    return [*_looked_up(inputs), *inputs.dense.values(), inputs.lengths, ids]
