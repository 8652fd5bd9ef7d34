"""The config of a run. A key left at None is chosen from the data or the hardware, and the choice is saved."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, SerializeAsAny, field_validator, model_validator

from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.models.options import Many, Options, Section
from shardrec.models.retrieval import catalog as retrieval
from shardrec.sharding.config import TablesConfig
from shardrec.trainer.config.features import Feature, check_features

DEFAULT_MODEL = "deepfm"
TOP_K = 10

Share = Annotated[float, Field(ge=0, le=1)]


class DataConfig(Section):
    train: Many[str] = []
    """A Parquet file, folder, glob or URI, or a list of them."""
    valid: Many[str] = []
    """Data for early stopping and for choosing the best checkpoint."""
    test: Many[str] = []
    """Data on which the best checkpoint is evaluated at the end."""
    items: Many[str] = []
    """For retrieval models: a table of item features, one row for each item."""
    label: str = "label"
    """The label column: 0/1, -1/1, bool or a probability; any number under squared error."""
    weight: str | None = None
    """A column of sample weights."""
    group: str | None = None
    """The column, usually the user, within which grouped AUC ranks."""
    top_k: Annotated[int, Field(ge=1, le=100_000)] = TOP_K
    """The k of a ranking model's HR@k and NDCG@k."""
    ignore: Many[str] = []
    """Columns to leave out when features are inferred."""
    infer: bool | None = None
    """Infer features for the columns that `features` does not read. By default, only when `features` is empty."""
    crosses: list[Annotated[list[str], Field(min_length=2)]] = []
    """Features to cross, such as `[[city, item], [age, job]]`, in addition to the others."""
    max_vocabulary: Annotated[int, Field(ge=1, le=1 << 30)] = 2_000_000
    """A table with more distinct ids is hashed."""


class NegativesConfig(Section):
    draw: Annotated[int, Field(ge=1, le=1000)] | None = None
    """For data that holds only positives: negatives to draw for each row, anew in each epoch."""
    user: str | None = None
    """The user column. A user's own items are never drawn. By default that of `model.user`, or else `data.group`."""
    item: str | None = None
    """The item column. By default that of `model.item`."""
    item_features: Many[str] | None = None
    """The features that describe the item, and are drawn with it. By default those that go with the item
    more closely than with the user."""
    keep: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of the negatives to train on, chosen anew in each epoch. Scores stay probabilities in the whole data."""
    already_kept: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of the negatives that `data.train` holds, if it was down-sampled before. Scores are corrected for it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.draw and self.kept < 1:
            raise ValueError('"keep" and "already_kept" are for data with negatives, and "draw" for data without')
        if not self.draw and (self.user or self.item or self.item_features is not None):
            raise ValueError('"user", "item" and "item_features" need "draw"')
        return self

    @property
    def kept(self) -> float:
        return self.keep * self.already_kept


class TrainConfig(Section):
    batch_size: PositiveInt | None = None
    """Rows in a step, over all ranks. By default it grows with the data, from 256 to 8,192."""
    epochs: PositiveInt | None = None
    """The most passes over the data. By default up to 8: fewer for more data or rarer ids, and one without
    `data.valid`."""
    max_steps: PositiveInt | None = None
    """Stop after this many steps, even within an epoch."""
    seed: NonNegativeInt = 0
    """Seeds the starting weights, the order of the rows, sampling and dropout."""
    objective: Literal["binary", "squared_error"] = "binary"
    """For ranking models: log loss for clicks, or squared error for ratings."""
    lr: PositiveFloat | None = None
    """Peak learning rate of the dense module's Adam. By default the model chooses."""
    warmup: Share = 0.02
    """Share of the steps over which both learning rates rise to their peak."""
    decay: Share = 0.5
    """Share of the steps, at the end, over which both rates fall to zero."""
    validate_every: PositiveInt | None = None
    """Steps between validations, besides the one after each epoch."""
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a new best. By default a run stops early only when it
    overfits: two epochs without a new best while the training loss falls by a tenth."""
    monitor: str | None = None
    """The validation metric that defines "best". By default AUC, RMSE or NDCG, as suits the model. The best
    `calibration` is the nearest to 1."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Precision of the matrix products in training. `auto` is bf16 where the hardware has units for it."""
    compile: bool | None = None
    """Compile the dense step with torch.compile. By default, when the run is long enough to repay it."""
    cuda_graph: bool | None = None
    """On a GPU, replay the dense step as a CUDA graph while its shapes stay the same. It is on by default for the
    built-in models. Your own may use it if its `forward` keeps no state in Python, and reads no tensor's values."""
    threads: PositiveInt | None = None
    """Threads for each rank. By default the cores are divided among the ranks."""


class CheckpointConfig(Section):
    every_steps: PositiveInt | None = None
    """Steps between checkpoints. The default is by time."""
    every_minutes: PositiveFloat = 10
    """Minutes between checkpoints, unless `every_steps` is set."""


@dataclass(frozen=True)
class Origin:
    """Where a config's values came from. It plays no part in whether two configs are equal."""

    file: frozenset[str] = field(default=frozenset(), compare=False)
    """The dotted keys that a YAML file set, and nothing has overridden since."""

    def without(self, overridden: Iterable[str]) -> "Origin":
        prefixes = tuple(f"{key}." for key in overridden)
        return Origin(frozenset(key for key in self.file if not f"{key}.".startswith(prefixes)))


class Config(Section):
    data: DataConfig = DataConfig()
    features: dict[str, Feature] = {}
    """Features by name. Without any, they are inferred from the training data."""
    model: SerializeAsAny[Options] = Field(default={}, validate_default=True)
    negatives: NegativesConfig = NegativesConfig()
    tables: TablesConfig = TablesConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    start_from: str | None = None
    """An earlier run of the same model to carry on with new files. It is only read."""
    out: str | None = None
    """The run folder, local or a URI."""
    _origin: Origin = Origin()

    @property
    def origin(self) -> Origin:
        return self._origin

    def with_origin(self, origin: Origin) -> Self:
        config = self.model_copy()
        config._origin = origin
        return config

    def require(self, *keys: str) -> None:
        for key in keys:
            if not attrgetter(key)(self):
                raise UserError(f"{key} is not set. Give it in the config, or as {key}=...")

    @field_validator("model", mode="before")
    @classmethod
    def _options_of_the_named_model(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        name = str(value.get("name") or DEFAULT_MODEL)
        return catalog.find(name).options.model_validate(value | {"name": name})

    @field_validator("features")
    @classmethod
    def _features_agree(cls, features: dict[str, Feature]) -> dict[str, Feature]:
        check_features(features)
        return features

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        sampled = self.negatives != NegativesConfig()
        if sampled and self.train.objective != "binary":
            raise ValueError("the section negatives has no effect under squared error")
        zero_collision = any(feature.encoding == "zero_collision" for feature in self.features.values())
        if zero_collision and self.start_from:
            raise ValueError("start_from cannot carry on a table whose encoding is zero_collision")
        ranking_only = {
            "the section negatives": sampled,
            "start_from": self.start_from,
            "data.top_k": self.data.top_k != TOP_K,
            "the encoding zero_collision": zero_collision,
        }
        for what, used in ranking_only.items():
            if used and self.model.name in retrieval.MODELS:
                raise ValueError(f"{what} is for ranking models, and {self.model.name} is not one")
        return self
