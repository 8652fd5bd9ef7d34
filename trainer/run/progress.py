"""Where a run stands. With the weights, this is all that resuming needs: randomness is a function of the step."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from shardrec.models.errors import UserError, nearest
from shardrec.trainer.config.schema import TrainConfig
from shardrec.trainer.data.partition import Span
from shardrec.trainer.metrics.direction import COUNTS, cost
from shardrec.trainer.metrics.pointwise import Metrics


class Diverged(UserError):
    """The loss or the weights are no longer finite. All ranks raise it together."""


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    unread: list[Span] = field(default_factory=list)
    """What is left of this epoch; empty between epochs."""
    shuffle: dict[str, int] | None = None
    """The parameters of the order to which `unread` refers, besides the seed and the files."""
    examples: int = 0
    seconds: float = 0.0
    """Spent on training steps, waiting for data included."""
    waiting: float = 0.0
    loss: float | None = None
    """The training loss, averaged over about the last tenth of the steps."""
    shift: float = 0.0
    """The objective's, as fitted at the last validation or at the end."""
    best_step: int | None = None
    best: Metrics = field(default_factory=dict)
    loss_at_best: float | None = None
    stale: int = 0
    """Validations since the best."""
    stopped_early: bool = False
    unvalidated: bool = False
    """The run was stopped during this step's validation, which it must repeat."""
    spent: dict[str, float] = field(default_factory=dict)
    """Seconds spent on features, validation and checkpoints."""

    def add_loss(self, step: int, loss: float, weight: float = 1.0) -> None:
        """`loss` is the step's weighted mean, and `weight` its examples' weight over that of an average step."""
        recent = 1.0 if self.loss is None else min(1.0, 10 / step)
        recent = recent * weight / (recent * weight + (1 - recent))
        self.loss = recent * loss + (1 - recent) * (self.loss or 0.0)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.spent[activity] = self.spent.get(activity, 0.0) + time.monotonic() - start

    def judge(self, metrics: Metrics, monitor: str) -> bool:
        """Records a validation, and says whether it is the best. An undefined metric gives way to log loss."""
        choices = [name for name in metrics if name not in COUNTS]
        if monitor not in choices:
            raise UserError(f'train.monitor: there is no metric "{monitor}".{nearest(monitor, choices)}')
        name = monitor if metrics[monitor] is not None else "logloss"
        now, before = metrics.get(name), self.best.get(name)
        if now is None or before is None or cost(name, now) < cost(name, before):
            self.best_step, self.best, self.stale = self.step, metrics, 0
            self.loss_at_best = self.loss
        else:
            self.stale += 1
        return not self.stale

    def exhausted(self, patience: int | None, steps_per_epoch: int) -> bool:
        """Whether to stop early. Without a `patience`, only overfitting stops a run: validation often stands still
        until the rates fall, but then so does the training loss.
        """
        if patience or self.stale < 2 or self.best_step is None or not (self.loss and self.loss_at_best):
            return self.stale >= (patience or math.inf)
        return self.step - self.best_step >= 2 * steps_per_epoch and self.loss < 0.9 * self.loss_at_best


def rate_factor(step: int, total: int, config: TrainConfig) -> float:
    """The share of the peak learning rates for a step counted from zero: a linear rise, a plateau, a linear fall."""
    rise = (step + 1) / (config.warmup * total + 1)
    fall = (total - step) / (config.decay * total + 1)
    return min(1.0, rise, fall)
