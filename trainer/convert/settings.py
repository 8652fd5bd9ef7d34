"""What a conversion may be told. Each setting is an option of `shardrec convert`."""

import io
import os
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from shardrec.models.errors import UserError
from shardrec.models.options import Many
from shardrec.trainer.config.command_settings import CommandSettings, flag

Format = Literal["csv", "tsv", "jsonl", "parquet", "criteo", "avazu", "movielens", "libfm"]
Share = Annotated[float, Field(gt=0, lt=1)]


class Settings(CommandSettings):
    format: Format | None = None
    """By default it follows from the files' names."""
    encoding: str = "utf-8-sig"
    delimiter: Annotated[str, Field(min_length=1)] | None = None
    """By default the one that gives the first lines equal numbers of cells."""
    quotes: bool = True
    """Whether a double quote opens a quoted cell."""
    skip: NonNegativeInt | None = None
    """Lines above the table. By default, those that look like a title."""
    header: bool | None = None
    """Whether the first row holds names. By default it does, unless `columns` is given."""
    columns: Many[str] = []
    drop: Many[str] = []
    missing: Many[str] = []
    """Values that mean "missing" in every column."""
    text: Many[str] = []
    numbers: Many[str] = []
    lists: dict[str, str | None] = {}
    """List columns and their separators. None finds the separator."""
    like: str | None = None
    """Parquet from an earlier conversion, whose text and list columns stay so."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Once it is known, the other mark and spaces may separate thousands."""
    time_format: str | None = None
    label: str = "label"
    positive: Many[str] = []
    negative: Many[str] = []
    valid: Share | None = None
    test: Share | None = None
    by_time: str | None = None
    valid_from: str | None = None
    test_from: str | None = None
    seed: NonNegativeInt = 0
    shard_rows: PositiveInt = 1 << 20

    command: ClassVar[str] = "convert"

    def refuse(self, keys: tuple[str, ...], where: str) -> None:
        for key in self.model_fields_set.intersection(keys):
            raise UserError(f"{flag(key)} has no effect on {where}.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except LookupError:
            raise ValueError(f'there is no text encoding "{name}"') from None
        return name

    @field_validator("like", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("lists", mode="before")
    @classmethod
    def _names_alone(cls, value: Any) -> Any:
        return dict.fromkeys([value] if isinstance(value, str) else value) if not isinstance(value, dict) else value

    def faults(self) -> dict[str, object]:
        shares, starts = self.valid or self.test, self.valid_from or self.test_from
        typed = [*self.text, *self.numbers, *self.lists]
        return {
            "--valid and --test leave no rows to train on": (self.valid or 0) + (self.test or 0) >= 1,
            "give the split as shares or as --valid-from and --test-from, not both": shares and starts,
            "--valid-from and --test-from need --by-time": starts and not self.by_time,
            "--by-time needs --valid, --test, --valid-from or --test-from": self.by_time and not (shares or starts),
            "--seed needs a random split": "seed" in self.model_fields_set and (self.by_time or not shares),
            "--negative needs --positive": self.negative and not self.positive,
            "a file without a header needs --columns": self.header is False and not self.columns,
            "a column is named twice by --text, --number and --list": len(set(typed)) < len(typed),
        }
