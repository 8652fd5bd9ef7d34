"""The options of a command that is also a Python call."""

from typing import Any, ClassVar, Self

from pydantic import ValidationError, model_validator

from shardrec.models.errors import UserError, nearest
from shardrec.models.options import Section


class CommandSettings(Section):
    model_config = Section.model_config | {"coerce_numbers_to_str": True}

    command: ClassVar[str]

    def faults(self) -> dict[str, object]:
        """Each mistake that options can make together, and whether these do."""
        return {}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if found := [fault for fault, made in self.faults().items() if made]:
            raise ValueError(found[0])
        return self

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """None means the default. A mistake is named by its flag."""
        try:
            return cls.model_validate({key: value for key, value in given.items() if value is not None})
        except ValidationError as invalid:
            error = invalid.errors()[0]
            key = "".join(map(str, error["loc"][:1]))
            if error["type"] == "extra_forbidden":
                raise UserError(f'{cls.command} has no option "{key}".{nearest(key, cls.model_fields)}') from None
            raise UserError(f"{key and flag(key) + ': '}{error['msg'].removeprefix('Value error, ')}.") from None


def flag(key: str) -> str:
    return "--" + {"numbers": "number", "lists": "list", "quotes": "no-quotes"}.get(key, key).replace("_", "-")
