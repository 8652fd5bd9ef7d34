"""Ranking models that start from other models, such as FNN from an FM.

Each stage is an ordinary run in the folder `stages`, so it resumes as any run does, and a finished one is not repeated.
"""

import gc
import logging

from shardrec.models.errors import UserError
from shardrec.models.stages import Stage, StagedOptions
from shardrec.sharding.engine import Engine
from shardrec.trainer.config.loading import override
from shardrec.trainer.io.addresses import below
from shardrec.trainer.run.earlier_run import EarlierRun
from shardrec.trainer.run.folder import RunFolder
from shardrec.trainer.tasks.ranking import RankingTask
from shardrec.trainer.train import train

log = logging.getLogger(__name__)


class StagedTask(RankingTask):
    trained: tuple[tuple[Stage, str], ...] = ()
    """Each stage that has finished, with its run folder."""

    def pretrain(self) -> None:
        config, options = self.resolved, self.config.model
        assert isinstance(options, StagedOptions)
        if not options.pretrain or config.start_from:
            return
        if self.features.zero_collision():
            raise UserError("a zero-collision table cannot pass from one stage to the next. Set model.pretrain=false.")
        self.ranks.barrier()  # The stages load the features that rank 0 has saved.
        settings = options.pretraining
        for stage in options.stages():
            out = below(config.out or "", f"stages/{stage.options.name}")
            changes = {
                "model": stage.options,
                "features": config.features,
                "train.batch_size": config.train.batch_size,
                "train.epochs": settings.epochs or config.train.epochs,
                "train.lr": settings.lr,
                "tables.lr": settings.table_lr,
                "tables.regularisation": settings.regularisation,
                "out": out,
            }
            log.info(f"First {stage.options.name}, from which {options.name} starts.")
            train(override(config.given, changes), fitted=RunFolder(config.out or "").features)
            gc.collect()  # TorchRec's modules refer to each other, which would keep the stage's tables in memory.
            self.trained += ((stage, out),)

    def start(self, engine: Engine) -> None:
        """A model with several stages has a method `join_stages`, which makes its dense weights of theirs."""
        super().start(engine)
        if not self.trained:
            return
        own_width = {feature.table for feature in self.schema().ids if feature.width}
        dense = []
        for stage, out in self.trained:
            run = EarlierRun.open(out, self.ranks)
            for name, table in run.tables.items():
                run.paste(name, table.width, engine, name, 0 if name in own_width else stage.column)
            dense.append(run.checkpoint.model_state())
        model = engine.network.model
        weights = dense[0] if len(dense) == 1 else model.join_stages(*dense)  # type: ignore[operator]
        for name, tensor in model.state_dict().items():
            if name in weights and weights[name].shape == tensor.shape:
                tensor.copy_(weights[name])


TASK = StagedTask
