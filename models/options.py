"""The settings that models share. Nothing here imports torch, so a config is checked at once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

T = TypeVar("T")
Many = Annotated[list[T], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)]
"""A list, where one item may be written bare."""


class Affects(Flag):
    """What changes with a key. Which keys may differ between two configs follows from these marks."""

    MATHS = auto()  # The steps that training takes.
    WEIGHTS = auto()  # The shape or the meaning of the stored weights.
    DATA = auto()  # The examples, and how they are read.
    FEATURES = auto()  # What a model has fitted besides, from the same examples.
    METRICS = auto()  # How the model is judged.
    LENGTH = auto()  # When training ends.
    OUTPUT = auto()  # Where the run goes, and what it reports at the end.
    EXECUTION = auto()  # Speed, memory and rounding.


Dropout = Annotated[float, Field(ge=0, lt=1), Affects.MATHS]


class Section(BaseModel):
    """A part of the config. Unknown keys are refused, and each key's docstring is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )
    affects: ClassVar[Affects] = Affects.MATHS
    """The mark of each key that is not annotated with its own."""


@dataclass(frozen=True)
class DataSize:
    """What a default may depend on."""

    examples: int
    ids: int
    """Table rows that the training data uses."""

    @property
    def examples_per_id(self) -> float:
        return self.examples / self.ids


@dataclass(frozen=True)
class Tuning:
    """A model's choices for the settings that the config leaves open."""

    lr: float = 0.002
    table_lr: float = 0.05
    regularisation: float = 0.0
    epochs: int | None = None
    batch_size: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Values for the model's own options. They are chosen after the features are fitted, so must not affect those."""


class Options(Section):
    """The `model` section."""

    affects = Affects.WEIGHTS

    name: str = ""
    """A name from `shardrec models`, or `package.module:Class`."""

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        """For a validator. A key that the user set, even to its default, must take effect."""
        if unused := sorted(self.model_fields_set.intersection(keys)):
            raise ValueError(f'"{unused[0]}" has no effect {reason}')

    def tuning(self, size: DataSize) -> Tuning:
        # A Gaussian prior of fixed strength on each row counts for less as the examples grow.
        return Tuning(regularisation=4 / size.examples)


class FieldOptions(Options):
    width: Annotated[int, Field(ge=1, le=2048)] = 16
    """Length of each field's vector."""


class MLPOptions(FieldOptions):
    hidden: Many[PositiveInt] = [256, 128, 64]
    """Units in each hidden layer."""
    batch_norm: bool = True
    """Normalise each hidden layer over the batch."""
    dropout: Dropout = 0.0
    """Share of hidden units dropped in training."""

    def tuning(self, size: DataSize) -> Tuning:
        if not self.batch_norm:
            return super().tuning(size)
        # Under batch norm the scale of the vectors is free, and strong decay keeps them learning. The mean pull on an
        # example grows with the number of ids, and ids that are seen only a few times cannot hold out against it.
        return Tuning(table_lr=0.02, regularisation=min(0.05, 250 / size.ids) * min(1, size.examples_per_id / 10))
