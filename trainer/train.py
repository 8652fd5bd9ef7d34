"""`shardrec train`: from a config to a finished run folder."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from shardrec.models.errors import UserError
from shardrec.sharding.backends import check_early, make_engine
from shardrec.sharding.distributed.ranks import Ranks, join
from shardrec.sharding.engine import Engine
from shardrec.trainer.config.resolving import resolve, with_absolute_paths
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.fingerprint import fingerprints
from shardrec.trainer.features.infer import describe_features
from shardrec.trainer.io.lock import lock
from shardrec.trainer.io.storage import Location
from shardrec.trainer.loop import Loop, OnValidation, total_steps
from shardrec.trainer.run import hardware
from shardrec.trainer.run.checkpoints import Checkpoints
from shardrec.trainer.run.folder import RunFolder
from shardrec.trainer.run.monitor import Monitor, format_metrics
from shardrec.trainer.run.preemption import Preempted
from shardrec.trainer.run.progress import Progress
from shardrec.trainer.tasks.task import Task, make_task

log = logging.getLogger(__name__)


def train(config: Config, fitted: Location | None = None, on_validation: OnValidation | None = None) -> dict[str, Any]:
    """Trains or resumes as one rank of the current job, or alone, and returns what `metrics.json` holds.

    A new run takes its features from the folder `fitted`, if there is one. `on_validation` is called on every rank.
    """
    config.require("data.train", "out")
    config = with_absolute_paths(config)
    ranks = join()
    check_early(config.tables, ranks)
    hardware.use_cores(ranks, config.train.threads)
    folder = RunFolder(config.out or "")
    try:
        with ExitStack() as stack:
            still_locked = stack.enter_context(lock(folder.root)) if ranks.leader else lambda: None
            return _run(config, folder, ranks, still_locked, fitted, on_validation)
    except Preempted:
        ranks.barrier()  # The first rank to exit ends the rest, so the lock is given up before that.
        raise


def _run(
    config: Config,
    folder: RunFolder,
    ranks: Ranks,
    still_locked: Callable[[], None],
    fitted: Location | None,
    on_validation: OnValidation | None,
) -> dict[str, Any]:
    checkpoints = Checkpoints(folder.checkpoints, ranks, still_locked)
    latest = checkpoints.latest()
    progress = Progress(**latest.progress) if latest else Progress()
    with progress.timing("features"):
        task = open_task(config, folder, ranks, latest is not None, fitted, still_locked)
    if not latest:
        task.pretrain()
    engine = training_engine(task, folder.plan)
    if latest:
        latest.restore(engine)
        log.info(f"Resuming from step {progress.step:,}.")
    else:
        task.start(engine)
        ranks.barrier()
    if progress.step < total_steps(task) and not progress.stopped_early:
        ranks.from_leader(folder.metrics.delete)  # A run that is being lengthened is no longer finished.
    with closing(Monitor(folder.events if ranks.leader else None, total_steps(task))) as monitor:
        Loop(task, engine, progress, checkpoints, monitor, on_validation=on_validation).run()
    if task.config.data.test and progress.best_step not in (None, progress.step):
        checkpoints.best().restore(engine)
    return conclude(task, engine, progress, folder)


def fitted_task(config: Config, ranks: Ranks, fitted: Location | None = None) -> Task:
    """A task with its features fitted, or loaded from `fitted`, and its config resolved."""
    task = make_task(config, ranks)
    task.require_held_out()
    if fitted:
        task.load(fitted)
    else:
        task.fit()
        log.info(describe_features(task.features))
    earlier = ranks.from_leader(RunFolder(config.start_from).config) if config.start_from else None
    task.config = resolve(config, task.features.specs, task.size(), task.monitor, earlier)
    return task


def open_task(
    asked: Config,
    folder: RunFolder,
    ranks: Ranks,
    resuming: bool,
    fitted: Location | None = None,
    still_locked: Callable[[], None] = lambda: None,
) -> Task:
    """A folder without a checkpoint holds nothing to lose, so it is fitted afresh for whatever config is asked."""
    if resuming:
        task = make_task(ranks.from_leader(lambda: folder.resume(asked)), ranks)
    else:
        ranks.from_leader(folder.begin)
        task = fitted_task(asked, ranks, fitted)
    sources = [file for data in (asked.data.train, asked.data.items) if data for file in task.dataset(data).files]
    files = fingerprints(sources, ranks, ranks.from_leader(folder.files) if resuming else {})
    if resuming:
        ranks.from_leader(lambda: folder.require_same_files(files))
        task.load(folder.features)
        ranks.from_leader(folder.require_whole_features)
    for data in filter(None, (task.config.data.valid, task.config.data.test)):
        task.check(data)

    def write() -> None:
        still_locked()
        if not resuming:
            task.save(folder.features)
        folder.write(task.resolved, files)

    ranks.from_leader(write)
    return task


def training_engine(task: Task, plan: Location | None = None) -> Engine:
    """Logs where the tables are and what runs them, and keeps that in the file `plan`."""
    config, ranks = task.resolved, task.ranks
    train, batch = config.train, config.train.batch_size
    if batch < ranks.size:
        raise UserError(f"train.batch_size is {batch}, which is fewer rows than the {ranks.size} ranks.")
    if not config.data.valid and (train.validate_every or train.patience):
        raise UserError("train.validate_every and train.patience need data.valid.")
    network = task.network(training=True)
    engine = make_engine(network, config.tables, ranks, -(-batch // ranks.size))
    tables = engine.describe()
    machine = hardware.tune_network(network, train, ranks, total_steps(task) * batch)
    log.info(tables)
    log.info(
        f"Training {config.model.name} on {task.source().rows:,} rows: batch {batch:,}, "
        f"at most {train.epochs} epoch{'s' * (train.epochs != 1)}, lr {train.lr}, table lr {config.tables.lr}, "
        f"regularisation {config.tables.regularisation}\n{machine}"
    )
    if plan and ranks.leader:
        plan.write(f"{tables}\n{machine}\n".encode())
    return engine


def conclude(
    task: Task, engine: Engine, progress: Progress, folder: RunFolder, most_steps: int | None = None
) -> dict[str, Any]:
    """Evaluates the engine's weights on the test data, and writes the run's metrics."""
    rate = progress.examples / progress.seconds
    metrics: dict[str, Any] = {
        "train": {
            "examples": progress.examples,
            "seconds": progress.seconds,
            "examples_per_second": rate,
            "data_wait": progress.waiting / progress.seconds,
            "steps": progress.step,
            "best_step": progress.best_step or progress.step,
            "loss": progress.loss,
        },
        "time": {"training": progress.seconds, "data_wait": progress.waiting}
        | {activity: progress.spent.get(activity, 0.0) for activity in ("features", "validation", "checkpoints")},
    }
    log.info(f"Trained on {progress.examples:,} examples in {progress.seconds:,.1f} s: {rate:,.0f} examples/s.")
    if task.config.data.valid:
        metrics["valid"] = progress.best
    if task.config.data.test:
        metrics["test"] = task.evaluate(engine, task.config.data.test, most_steps)
    for split in ("valid", "test"):
        if split in metrics:
            log.info(f"{split}: {format_metrics(metrics[split])}")
    if task.no_better_than_constant(metrics.get("valid") or metrics.get("test") or {}, progress.loss):
        log.warning("This model is no better than a constant. Check the label and the features, or try other rates.")
    task.ranks.from_leader(lambda: folder.metrics.write_json(metrics))
    log.info(f"The run is in {folder.root}")
    return metrics
