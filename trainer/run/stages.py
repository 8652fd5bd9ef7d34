"""Ranking models that start from other models, such as FNN from an FM.

Each stage is an ordinary run in the folder `stages`, so it resumes as any run does, and a finished one is not repeated.
"""

from collections.abc import Sequence

from shardrec.models.errors import UserError
from shardrec.models.stages import Stage, StagedOptions
from shardrec.sharding.engine import Engine
from shardrec.trainer.config.loading import override
from shardrec.trainer.config.schema import Config
from shardrec.trainer.io.addresses import below
from shardrec.trainer.run.fitted import Fitted
from shardrec.trainer.run.saved import Copy, SavedRun

Stages = Sequence[tuple[Stage, Config]]


def stages_of(fitted: Fitted) -> Stages:
    """The runs to train before a new one, in order."""
    config, options = fitted.resolved, fitted.config.model
    if not isinstance(options, StagedOptions) or not options.pretrain or config.start_from:
        return []
    if fitted.features.zero_collision():
        raise UserError("a zero-collision table cannot pass from one stage to the next. Set model.pretrain=false.")
    settings, stages = options.pretraining, []
    for stage in options.stages():
        changes = {
            "model": stage.options,
            "features": config.features,
            "train.batch_size": config.train.batch_size,
            "train.epochs": settings.epochs or config.train.epochs,
            "train.lr": settings.lr,
            "tables.lr": settings.table_lr,
            "tables.regularisation": settings.regularisation,
            "out": below(config.out or "", f"stages/{stage.options.name}"),
        }
        stages.append((stage, override(config.given, changes)))
    return stages


def start_from_stages(stages: Stages, fitted: Fitted, engine: Engine) -> None:
    """A model with several stages has a method `join_stages`, which makes its dense weights of theirs."""
    own_width = {feature.table for feature in fitted.schema().ids if feature.width}
    dense = []
    for stage, config in stages:
        run = SavedRun.open(config.out or "", fitted.ranks)
        copies = {name: Copy(name, t.width, 0 if name in own_width else stage.column) for name, t in run.tables.items()}
        run.copy_tables(engine, copies)
        dense.append(run.checkpoint.model_state())
    model = engine.network.model
    weights = dense[0] if len(dense) == 1 else model.join_stages(*dense)  # type: ignore[operator]
    for name, tensor in model.state_dict().items():
        if name in weights and weights[name].shape == tensor.shape:
            tensor.copy_(weights[name])
