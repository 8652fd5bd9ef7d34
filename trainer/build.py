"""Opens a run's best checkpoint, for whatever is to use it."""

from shardrec.models.errors import UserError
from shardrec.models.model import Model
from shardrec.sharding.backends import make_engine
from shardrec.sharding.distributed.ranks import Ranks, join
from shardrec.sharding.engine import Engine
from shardrec.sharding.plain.engine import PlainEngine
from shardrec.trainer.config.loading import override
from shardrec.trainer.data.frames import Path
from shardrec.trainer.export.folder import is_export
from shardrec.trainer.export.fusion import fuse
from shardrec.trainer.export.tables import stored_bytes
from shardrec.trainer.run import hardware
from shardrec.trainer.run.checkpoints import Checkpoint, Checkpoints
from shardrec.trainer.run.folder import RunFolder
from shardrec.trainer.run.mapped_engine import MappedEngine
from shardrec.trainer.run.memory import free_memory
from shardrec.trainer.tasks.ranking import RankingTask
from shardrec.trainer.tasks.task import Task, make_task


def open_run(run: Path, ranks: Ranks, retrieval_advice: str | None = None) -> tuple[Task, Checkpoint]:
    """The run's task and its best checkpoint. With `retrieval_advice`, the model must be one that ranks."""
    folder = RunFolder(run)
    if ranks.from_leader(lambda: is_export(folder.root)):
        raise UserError(f"{folder.root} is an export, and this needs the run that it was made from.")
    # How the tables were placed for training says nothing about these ranks. One rank has no need of TorchRec.
    backend = "plain" if ranks.size == 1 else "sharded"
    config = override(ranks.from_leader(folder.config), {"tables.placement": None, "tables.backend": backend})
    task = make_task(config, ranks)
    if retrieval_advice and not isinstance(task, RankingTask):
        raise UserError(f"{folder.root}: {config.model.name} retrieves items, and scores no rows. {retrieval_advice}")
    checkpoint = Checkpoints(folder.checkpoints, ranks).best()
    ranks.from_leader(folder.require_whole_features)
    task.load(folder.features)
    task.shift = checkpoint.shift
    return task, checkpoint


def load_run(run: Path, retrieval_advice: str | None = None) -> tuple[Task, Engine]:
    """The run's task and its best weights, placed for the current job's ranks. The engine is for inference alone."""
    ranks = join()
    hardware.use_cores(ranks)
    task, checkpoint = open_run(run, ranks, retrieval_advice)
    network = task.network(training=False)
    alone = ranks.size == 1 and not network.zero_collision
    engine: Engine
    # Half is left for the vocabularies, the batches and everything else on the machine.
    if alone and stored_bytes(network.model.tables) > free_memory(ranks.device) // 2:
        restore_model(network.model, checkpoint)
        engine = MappedEngine(network, checkpoint, ranks)
    elif not network.model.lookups:  # Nothing to shard, so each rank scores its own rows.
        restore_model(network.model, checkpoint)
        engine = PlainEngine(network, task.config.tables, ranks, training=False)
    else:
        rows = task.inference_rows(network.model.lookups)
        engine = make_engine(network, task.config.tables, ranks, rows, training=False)
        checkpoint.restore(engine)
    fuse(network.model)
    return task, engine


def restore_model(model: Model, checkpoint: Checkpoint) -> None:
    """The dense weights alone."""
    try:
        model.load_state_dict(checkpoint.model_state())
    except RuntimeError as error:
        fault = " ".join(str(error).split())[:300]
        raise UserError(f"{checkpoint.folder}: the model's code has changed since it was trained: {fault}") from error
