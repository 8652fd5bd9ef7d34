"""The sequence models and their options."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from shardrec.models.options import DataSize, Many, MLPOptions, Tuning
from shardrec.models.spec import ModelSpec

_HERE = "shardrec.models.sequence"
_UNIT_SIZES = [32]

GAIN = 10
"""How much longer the vectors are kept than a field model's. Batch norm is blind to their length, but attention
multiplies two of them, and at the usual 0.01 such products are lost beside the other terms."""


class AttentionOptions(MLPOptions):
    activation: Literal["dice", "prelu"] = "dice"
    """The activation of the MLP and of the attention unit."""
    attention_hidden: Annotated[Many[PositiveInt], Field(min_length=1)] | None = None
    """Units in each hidden layer of the attention unit. The default is one layer of 32."""
    difference: bool = False
    """Give the attention unit e - q, besides the item e, the target q and e * q."""
    product: bool = True
    """Give the MLP each interest's element-wise product with the target, besides the two themselves."""
    targets: dict[str, str] = {}
    """The field that each history list is compared with. By default, the one that shares its table."""

    @property
    def unit_sizes(self) -> list[int]:
        return self.attention_hidden or _UNIT_SIZES

    def tuning(self, size: DataSize) -> Tuning:
        usual = super().tuning(size)
        if not self.batch_norm:
            return usual
        return replace(usual, table_lr=GAIN * usual.table_lr, regularisation=usual.regularisation / GAIN**2)


class DINOptions(AttentionOptions):
    softmax: bool = False
    """Normalise each history's weights to a sum of 1."""


class DIENOptions(AttentionOptions):
    evolution: Literal["augru", "agru", "aigru"] = "augru"
    """Attention scales the second GRU's update gate, replaces that gate, or scales its input."""
    attention: Literal["bilinear", "unit"] = "bilinear"
    """How a state is scored against the target: h' W q, or DIN's unit. A softmax follows."""
    auxiliary: NonNegativeFloat = 1.0
    """Strength of the loss that has each state predict the next item."""

    @model_validator(mode="after")
    def _check(self) -> "DIENOptions":
        if self.attention != "unit":
            self.refuse(["attention_hidden", "difference"], 'unless attention is "unit"')
        return self


MODELS = {
    "din": ModelSpec(f"{_HERE}.din:DIN", "Zhou et al., 2018", DINOptions),
    "dien": ModelSpec(f"{_HERE}.dien:DIEN", "Zhou et al., 2019", DIENOptions),
}
