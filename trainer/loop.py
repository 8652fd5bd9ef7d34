"""The training loop."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict

import torch

from shardrec.models.heads import Loss
from shardrec.sharding.batch import Batch
from shardrec.sharding.engine import Engine
from shardrec.trainer.data.batches import Step, steps
from shardrec.trainer.data.partition import EpochPartition
from shardrec.trainer.data.reader import ParquetSource, Shuffle
from shardrec.trainer.metrics.pointwise import Metrics
from shardrec.trainer.run.checkpoints import Checkpoints
from shardrec.trainer.run.monitor import Monitor
from shardrec.trainer.run.preemption import Preempted, Preemption
from shardrec.trainer.run.progress import Diverged, Progress, rate_factor
from shardrec.trainer.tasks.task import Task

_TICK_SECONDS = 0.5
_VALIDATION_TICK = 8
"""Batches of a validation between the ranks' checks for a request to stop."""

OnValidation = Callable[[int, Metrics], None]


def total_steps(task: Task) -> int:
    train = task.resolved.train
    return min(train.epochs * -(-task.source().rows // train.batch_size), train.max_steps or 1 << 62)


class Loop:
    """Runs from `progress` to the last step. Without `checkpoints`, nothing is saved."""

    def __init__(
        self,
        task: Task,
        engine: Engine,
        progress: Progress,
        checkpoints: Checkpoints | None,
        monitor: Monitor,
        debug: bool = False,
        on_validation: OnValidation | None = None,
    ) -> None:
        self.task, self.engine, self.progress, self.checkpoints = task, engine, progress, checkpoints
        self.monitor, self.debug, self.on_validation = monitor, debug, on_validation
        self.config, self.ranks = task.resolved, task.ranks
        self.source, self.sampler = task.source(), task.sampler()
        self.row_weight = task.row_weight()
        self.total = total_steps(task)
        self.steps_per_epoch = -(-self.source.rows // self.config.train.batch_size)
        self.preemption, self.stopping = Preemption(), False
        self.saved_at = time.monotonic()
        self.next_tick = progress.step + 1
        self._restart_clock()

    def run(self) -> None:
        with self.preemption:
            try:
                if self.progress.unvalidated:
                    self.validate()
                    self.keep(True)
                while not self.finished():
                    self.run_epoch()
            except Exception:
                with suppress(Exception):  # A save in the background holds good weights, so it may finish.
                    if self.checkpoints:
                        self.checkpoints.wait()
                raise

    def finished(self) -> bool:
        return (self.progress.step >= self.total or self.progress.stopped_early) and not self.progress.unvalidated

    def run_epoch(self) -> None:
        progress, train = self.progress, self.config.train
        self.choose_shuffle()
        self.partition = EpochPartition(progress.unread or [(0, self.source.rows)], train.batch_size, self.ranks.size)
        self.partition_start = progress.step
        end = min(progress.step + self.partition.steps, self.total)
        with closing(self.read()) as coming:
            while progress.step < end and not self.finished():
                every = train.validate_every or self.total
                pause = min(end, (progress.step // every + 1) * every)
                self._restart_clock()
                self.prepare_step()
                for result in self.engine.train(self._timed(itertools.islice(coming, pause - progress.step))):
                    self.record(result.losses)
                    if progress.step < pause and (progress.step >= self.next_tick or self._save_is_due()):
                        self.keep(self.tick())
                    self.prepare_step()
                due = self.tick()
                self.keep(self.validate() or due or self.finished())

    def choose_shuffle(self) -> None:
        """An epoch that has been begun is finished in the order that it began in."""
        if isinstance(self.source, ParquetSource):
            begun = self.progress.shuffle if self.progress.unread else None
            self.source.shuffle = Shuffle(**begun) if begun else Shuffle.current()
            self.progress.shuffle = asdict(self.source.shuffle)

    def read(self) -> Generator[Step, None, None]:
        return steps(
            self.source,
            self.partition,
            self.engine.network,
            self.ranks,
            shuffle=(self.config.train.seed, self.progress.step // self.steps_per_epoch),
            sampler=self.sampler,
            first_step=self.progress.step,
            row_weight=self.row_weight,
            background=not self.debug,
        )

    def prepare_step(self) -> None:
        """Rates and dropout are functions of the step, so a resumed run repeats them."""
        step, config = self.progress.step, self.config
        factor = rate_factor(step, self.total, config.train)
        self.engine.dense_optimizer.lr = factor * config.train.lr
        self.engine.set_table_rate(factor * config.tables.lr)
        seed = hash((config.train.seed, step, self.ranks.rank)) % 2**63
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def record(self, losses: dict[str, Loss]) -> None:
        """Leaves the losses on the device: reading them would wait for it."""
        self.losses.append(losses)
        self.rows += self.partition.step_rows(self.progress.step - self.partition_start)
        self.progress.step += 1

    def tick(self) -> bool:
        """The ranks meet: they share their losses, and agree on when to meet again, to stop, and whether to save."""
        progress, count, names = self.progress, len(self.losses), list(self.losses[0])
        mine = torch.stack([part for step in self.losses for name in names for part in step[name]]).cpu().double()
        now, busy = time.monotonic(), bool(self.checkpoints and self.checkpoints.busy())
        overdue = (
            not self.config.checkpoint.every_steps and now - self.saved_at > 60 * self.config.checkpoint.every_minutes
        )
        state = [now - self.clock, self.waiting, overdue, busy, self.preemption.requested]
        shared = self.ranks.sum(torch.cat([mine.new_tensor(state), mine])) / self.ranks.size
        seconds, waiting, overdue, writing, stop = shared[: len(state)].tolist()
        losses, weights = shared[len(state) :].view(count, len(names), 2).unbind(dim=2)
        means = [total / (weight or 1) for total, weight in zip(losses.sum(0).tolist(), weights.sum(0).tolist())]
        if not all(map(math.isfinite, means)):
            raise Diverged(
                f"the loss is no longer finite at step {progress.step:,}. The last checkpoint is untouched. "
                "Lower train.lr or tables.lr, or find the cause with --debug."
            )
        progress.examples += self.rows
        progress.seconds += seconds
        progress.waiting += waiting
        # Step by step, so that the average does not depend on when the ranks happen to meet.
        each = zip(losses[:, 0].tolist(), weights[:, 0].tolist())
        for step, (loss, weight) in enumerate(each, start=progress.step - count + 1):
            if weight:
                progress.add_loss(step, loss / weight, weight)
        progress.epoch = progress.step // self.steps_per_epoch
        epoch, lr = (progress.step - 1) // self.steps_per_epoch, self.engine.dense_optimizer.lr
        self.monitor.training(progress.step, epoch, dict(zip(names, means)), self.rows / seconds, waiting / seconds, lr)
        self.next_tick = progress.step + max(1, min(4 * count, int(_TICK_SECONDS * count / seconds)))
        progress.unread = self.partition.unread(progress.step - self.partition_start)
        self.stopping = bool(stop)
        if writing:  # The interval starts when a save ends, so that a slow store never keeps training waiting.
            self.saved_at, overdue = now, False
        elif self.checkpoints:
            self.checkpoints.wait()
        self._restart_clock()
        return bool(overdue) or self._save_is_due()

    def validate(self) -> bool:
        """Returns whether this is the best model so far. A request to stop leaves the validation to the next job."""
        progress, config = self.progress, self.config
        if not config.data.valid:
            if self.finished():
                self.engine.share_statistics()
                self.fit_shift()
            return False
        self.engine.share_statistics()
        progress.unvalidated = True
        if not self.stopping:
            with suppress(Preempted), progress.timing("validation"), self._interruptible():
                self.fit_shift()
                metrics = self.task.evaluate(self.engine, config.data.valid, most_steps=10 if self.debug else None)
                progress.unvalidated = False
        if progress.unvalidated:
            return False
        best = progress.judge(metrics, config.train.monitor)
        progress.stopped_early = progress.exhausted(config.train.patience, self.steps_per_epoch)
        early = progress.stopped_early and progress.step < self.total
        self.monitor.validation(progress.step, metrics, " (best)" if best else "; stopping early" if early else "")
        if self.on_validation:
            self.on_validation(progress.step, metrics)
        return best

    def fit_shift(self) -> None:
        """It may read all the training data, which a run that saves nothing is spared."""
        if self.checkpoints:
            self.progress.shift = self.engine.network.objective.shift = self.task.fit_shift(self.engine)

    def keep(self, due: bool) -> None:
        """Saves if `due` or if the job has been told to stop, and then stops."""
        if self.checkpoints and (due or self.stopping):
            with self.progress.timing("checkpoints"):
                self.checkpoints.save(self.engine, asdict(self.progress), not (self.stopping or self.finished()))
            self.saved_at = time.monotonic()
            self._restart_clock()
        if self.stopping and not self.finished():
            raise Preempted(f"stopped on request at step {self.progress.step:,}. Run the same command to resume.")

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        batches = itertools.count(1)

        def check_stop() -> None:
            if next(batches) % _VALIDATION_TICK == 0 and self.ranks.sum(torch.tensor(int(self.preemption.requested))):
                self.stopping = True
                raise Preempted

        self.task.check_stop = check_stop
        try:
            yield
        finally:
            self.task.check_stop = lambda: None

    def _save_is_due(self) -> bool:
        every = self.config.checkpoint.every_steps
        return every is not None and self.progress.step % every == 0

    def _restart_clock(self) -> None:
        self.clock, self.waiting, self.rows = time.monotonic(), 0.0, 0
        self.losses: list[dict[str, Loss]] = []

    def _timed(self, coming: Iterator[Step]) -> Iterator[Batch]:
        while True:
            start = time.monotonic()
            step = next(coming, None)
            self.waiting += time.monotonic() - start
            if step is None:
                return
            yield step.batch
