"""Steps the routes by which a rank gets its rows, so that their messages travel while other work goes on.

A route is a generator for each step, which yields wherever it would otherwise wait. Its stages are:

1. request, during the step before: it works out what to ask each rank for.
2. send: the ids start on their way.
3. look up: it answers the other ranks, and their answers start on their way.
4. deliver: it adds its rows to the step.
5. return, in training: the rows' gradients start on their way, ahead of the dense all-reduce.
6. update, in training: the fused kernel takes the gradients that have come, while that all-reduce runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec import KeyedTensor

from shardrec.models.network import Result
from shardrec.sharding.batch import Batch
from shardrec.sharding.collections import DenseHalf
from shardrec.sharding.engine import DenseOptimizer
from shardrec.sharding.profiling import labelled


class Step:
    """What the routes of one step share."""

    def __init__(self, batch: Batch, main: torch.cuda.Stream | None) -> None:
        self.batch, self._main = batch, main
        self.stages: list[Iterator[None]] = []
        self.bags: list[KeyedTensor] = []
        self.rows: dict[str, Tensor] = {}
        self._counts: list[Tensor] = []
        self.hand_over(batch.ids, batch.lengths, *batch.dense.values())

    def hand_over(self, *made: Any) -> None:
        """The first two stages have a CUDA stream of their own. What they make for later ones must be named here."""
        if self._main:
            for tensors in made:
                tensors.record_stream(self._main)

    def announce(self, counts: Tensor) -> Callable[[], tuple[list[int], list[int]]]:
        """`counts` are the ids that go to each rank. From stage 2, the result gives them, and those that come."""
        place = len(self._counts)
        self._counts.append(counts)
        return lambda: (self._splits[place][: len(counts)], self._splits[place][len(counts) :])

    def send_counts(self) -> None:
        """One message serves all routes."""
        if self._counts:
            going = torch.stack(self._counts, dim=1)
            coming = torch.empty_like(going)
            self._message = going, coming, dist.all_to_all_single(coming, going, async_op=True)

    def advance(self, label: str) -> None:
        with labelled(label):
            for stage in self.stages:
                next(stage, None)

    @cached_property
    def _splits(self) -> list[list[int]]:
        """The one wait for the device, and for no more of its work than was queued before the request."""
        going, coming, message = self._message
        message.wait()
        return torch.cat([going, coming]).T.tolist()


Route = Callable[[Step], Iterator[None]]


class Pipeline:
    def __init__(self, routes: Sequence[Route], dense: DenseHalf, optimizer: DenseOptimizer) -> None:
        self.routes, self.dense, self.optimizer, self.device = routes, dense, optimizer, optimizer.ranks.device
        on_gpu = self.device.type == "cuda"
        self._main = torch.cuda.current_stream(self.device) if on_gpu else None
        self._side = torch.cuda.Stream(self.device, priority=-1) if on_gpu else None

    def run(self, batches: Iterator[Batch], training: bool) -> Iterator[Result]:
        """It reads one batch ahead."""
        if self._side and self._main:
            self._side.wait_stream(self._main)  # The routes' own tensors were made there.
        coming = self._request(next(batches, None))
        while step := coming:
            with self._aside():
                step.advance("[ids]")
            if self._side and self._main:
                self._main.wait_stream(self._side)
            with torch.set_grad_enabled(training):
                step.advance("[lookup]")
            coming = self._request(next(batches, None))
            # Handing the backward pass to the GPU's own thread costs more than the little that it has to launch.
            with torch.set_grad_enabled(training), torch.autograd.set_multithreading_enabled(False):
                result = self._finish(step, training)
            step.stages.clear()  # Each refers to the step, and that cycle would keep the rows until a collection.
            yield result

    def _request(self, batch: Batch | None) -> Step | None:
        if batch is None:
            return None
        with self._aside():
            step = Step(batch.to(self.device), self._main)
            step.stages = [route(step) for route in self.routes]
            step.advance("[ids]")
            step.send_counts()
        return step

    def _finish(self, step: Step, training: bool) -> Result:
        step.advance("[rows]")
        if training:
            self.optimizer.zero_grad()
        batch = step.batch
        loss, result = self.dense.run(step.bags, step.rows, batch.ids, batch.lengths, batch.dense, batch.scale)
        if training:
            loss.backward()
            step.advance("[rows]")
            self.optimizer.start_all_reduce()
            step.advance("[table update]")
            self.optimizer.step()
        return result

    def _aside(self) -> AbstractContextManager:
        return torch.cuda.stream(self._side) if self._side else nullcontext()
