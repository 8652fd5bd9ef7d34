"""The models of a user and an item, and the one over tree leaves, with their options."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from shardrec.models.options import Affects, DataSize, FieldOptions, Many, MLPOptions, Options, Tuning
from shardrec.models.spec import ModelSpec
from shardrec.models.stages import Stage, StagedOptions

_HERE = "shardrec.models.ranking"

LEAVES = "leaves"
"""The feature that `gbdt_lr` reads."""


class PairOptions(FieldOptions):
    width: Annotated[int, Field(ge=1, le=1024)] = 32
    """Length of the user's vector and of the item's."""
    user: Annotated[Many[str], Field(min_length=1), Affects.WEIGHTS | Affects.FEATURES] = ["user"]
    """The user's id feature. With a list, the vectors of the user's side features are added to it."""
    item: Annotated[Many[str], Field(min_length=1), Affects.WEIGHTS | Affects.FEATURES] = ["item"]
    """The item's id feature. With a list, the vectors of the item's side features are added to it."""

    def tuning(self, size: DataSize) -> Tuning:
        return Tuning(table_lr=0.2, regularisation=8 / size.examples)

    @model_validator(mode="after")
    def _sides_differ(self) -> Self:
        if len({*self.user, *self.item}) < len(self.user) + len(self.item):
            raise ValueError('"user" and "item" may name each feature only once')
        return self


class PairMLPOptions(PairOptions, MLPOptions):
    hidden: Many[PositiveInt] = [64, 32, 16]
    """Units in each hidden layer."""
    batch_norm: bool = False
    """Normalise each hidden layer over the batch."""


class NeuMFOptions(PairMLPOptions, StagedOptions):
    width: Annotated[int, Field(ge=1, le=1024)] = 32
    """Length of the vectors that are multiplied."""
    mlp_width: Annotated[int, Field(ge=1, le=1024)] = 32
    """Length of the vectors that enter the MLP."""

    def stages(self) -> list[Stage]:
        sides = {"user": self.user, "item": self.item}
        layers = self.model_dump(include={"hidden", "batch_norm", "dropout"})
        return [
            Stage(PairOptions.model_validate({"name": "gmf", "width": self.width} | sides)),
            Stage(
                PairMLPOptions.model_validate({"name": "ncf_mlp", "width": self.mlp_width} | sides | layers), self.width
            ),
        ]


class LeavesOptions(Options):
    affects = Affects.WEIGHTS | Affects.FEATURES

    trees: Annotated[int, Field(ge=1, le=2000)] | None = None
    """Sets `trees` of the feature "leaves", which is added to the features if they lack it."""
    leaves: Annotated[int, Field(ge=2, le=64)] | None = None
    """Sets `leaves` of that feature."""

    def tuning(self, size: DataSize) -> Tuning:
        # Every example moves one weight in each tree, and those steps add up.
        return Tuning(table_lr=0.02, regularisation=30 / size.examples)


MODELS = {
    "gbdt_lr": ModelSpec(f"{_HERE}.gbdt_lr:GBDTLR", "He et al., 2014", LeavesOptions),
    "mf": ModelSpec(f"{_HERE}.mf:MF", "Koren et al., 2009", PairOptions),
    "gmf": ModelSpec(f"{_HERE}.ncf:GMF", "He et al., 2017", PairOptions),
    "ncf_mlp": ModelSpec(f"{_HERE}.ncf:NCFMLP", "He et al., 2017", PairMLPOptions),
    "neumf": ModelSpec(f"{_HERE}.ncf:NeuMF", "He et al., 2017", NeuMFOptions),
}
