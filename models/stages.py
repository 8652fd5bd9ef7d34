"""Options of a model that starts from other models, which the same command trains first."""

from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from shardrec.models.options import Affects, Options, Section


@dataclass(frozen=True)
class Stage:
    options: Options
    """The model to train first, with its `name`."""
    column: int = 0
    """Where its rows begin within the rows of the final model."""


class Pretraining(Section):
    epochs: PositiveInt | None = None
    """`train.epochs` for the stages. By default, as for the final model."""
    lr: PositiveFloat | None = None
    """`train.lr` for the stages. By default each stage's model chooses."""
    table_lr: PositiveFloat | None = None
    """`tables.lr` for the stages. By default each stage's model chooses."""
    regularisation: NonNegativeFloat | None = None
    """`tables.regularisation` for the stages. By default each stage's model chooses."""


class StagedOptions(Options):
    pretrain: Annotated[bool, Affects.MATHS] = True
    """First train the models that this one starts from, in the folder `stages` of the run."""
    pretraining: Pretraining = Pretraining()

    def stages(self) -> list[Stage]:
        return []

    @model_validator(mode="after")
    def _pretraining_takes_effect(self) -> Self:
        if not self.pretrain and self.pretraining != Pretraining():
            raise ValueError('"pretraining" has no effect while "pretrain" is false')
        return self
