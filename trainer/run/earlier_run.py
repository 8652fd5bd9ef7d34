"""A run that another one starts from. It is only read."""

from dataclasses import dataclass

from shardrec.models.inputs import Table
from shardrec.sharding import slices
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.sharding.engine import Engine
from shardrec.sharding.shards import WEIGHTS
from shardrec.trainer.config.schema import ResolvedConfig
from shardrec.trainer.features.transform import Features
from shardrec.trainer.run.checkpoints import Checkpoint, Checkpoints
from shardrec.trainer.run.folder import RunFolder


@dataclass(frozen=True)
class EarlierRun:
    config: ResolvedConfig
    features: Features
    tables: dict[str, Table]
    checkpoint: Checkpoint
    """The best."""

    @classmethod
    def open(cls, address: str, ranks: Ranks) -> "EarlierRun":
        from shardrec.trainer.tasks.task import make_task  # Tasks start from earlier runs, so they import this module.

        folder = RunFolder(address)
        task = make_task(ranks.from_leader(folder.config), ranks)
        checkpoint = Checkpoints(folder.checkpoints, ranks).best()
        task.load(folder.features)
        ranks.from_leader(folder.require_whole_features)
        tables = {table.name: table for table in task.network(training=False).model.tables}
        return cls(task.resolved, task.features, tables, checkpoint)

    def paste(self, table: str, columns: int, engine: Engine, into: str, column: int = 0) -> None:
        """Copies the first `columns` of a table, row for row, to `column` of one of the engine's.

        A rank reads only the slices that hold its rows, one at a time.
        """
        for shard in engine.shards():
            if (shard.table, shard.part) == (into, WEIGHTS):
                wanted = [
                    entry
                    for entry in self.checkpoint.index
                    if (entry.table, entry.part) == (table, WEIGHTS)
                    and entry.column < columns
                    and -entry.rows < entry.row - shard.row < len(shard.tensor)
                ]
                for entry, values in slices.stream(wanted, self.checkpoint.read):
                    shard.paste(values[:, : columns - entry.column], entry.row, column + entry.column)
