"""Losses and times between two syncs of the ranks."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from shardrec.models.heads import Loss
from shardrec.models.network import Result
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.stream import Step


@dataclass(frozen=True)
class Interval:
    """Some steps, averaged over the ranks."""

    rows: int
    seconds: float
    waiting: float
    """Seconds spent waiting for data."""
    losses: dict[str, float]
    steps: list[tuple[float, float]]
    """Each step's main loss times its weight, and its weight. An average step's is 1."""
    gradient_norm: float | None
    """The mean before clipping, where gradients are clipped."""


class Meter:
    """Leaves the losses on the device until they are shared: reading them would wait for it."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.clock, self.waiting, self.rows = time.monotonic(), 0.0, 0
        self.losses: list[dict[str, Loss]] = []
        self.norms: list[torch.Tensor] = []

    def timed(self, steps: Iterator[Step]) -> Iterator[Step]:
        while True:
            start = time.monotonic()
            step = next(steps, None)
            self.waiting += time.monotonic() - start
            if step is None:
                return
            yield step

    def add(self, step: Step, result: Result) -> None:
        self.losses.append(result.losses)
        if result.gradient_norm is not None:
            self.norms.append(result.gradient_norm)
        self.rows += step.source_rows

    def share(self, ranks: Ranks, flags: Sequence[bool]) -> tuple[Interval, list[bool]]:
        """The steps since the restart, and whether any rank has raised each of `flags`, in one all-reduce."""
        names = list(self.losses[0])
        mine = torch.stack([part for step in self.losses for name in names for part in step[name]]).cpu().double()
        state = [time.monotonic() - self.clock, self.waiting, *flags]
        shared = ranks.sum(torch.cat([mine.new_tensor(state), mine])) / ranks.size
        seconds, waiting, *raised = shared[: len(state)].tolist()
        losses, weights = shared[len(state) :].view(-1, len(names), 2).unbind(dim=2)
        sums = zip(names, losses.sum(0).tolist(), weights.sum(0).tolist())
        means = {name: total / (weight or 1) for name, total, weight in sums}
        steps = list(zip(losses[:, 0].tolist(), weights[:, 0].tolist()))
        norm = torch.stack(self.norms).mean().item() if self.norms else None
        return Interval(self.rows, seconds, waiting, means, steps, norm), list(map(bool, raised))
