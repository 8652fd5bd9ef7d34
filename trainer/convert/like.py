"""`--like`: a later file gets the text and list columns of an earlier conversion, whatever its own values suggest."""

import pyarrow as pa

from shardrec.trainer.convert.settings import Settings
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.retyped import TEXT, is_list

SEPARATOR = b"shardrec.separator"
"""The key under which a list column's metadata holds what it was split at."""


class Like:
    """Numbers need no help: they mean the same in any type. A column that an option names follows the option."""

    def __init__(self, settings: Settings) -> None:
        data = Dataset([settings.like]) if settings.like else None
        named = {*settings.text, *settings.numbers, *settings.lists, settings.label, settings.by_time}
        types = {name: kind for name, kind in (data.types if data else {}).items() if name not in named}
        fields = [field for file in (data.files if data else ()) for field in file.schema if field.name in types]
        self.lists: dict[str, str | None] = {name: None for name, kind in types.items() if is_list(kind)}
        """With their separators, where those are known."""
        self.lists |= {f.name: f.metadata[SEPARATOR].decode() for f in fields if SEPARATOR in (f.metadata or {})}
        self.texts = {name for name, kind in types.items() if (kind.value_type if is_list(kind) else kind) in TEXT}
        """The columns of text, or of lists of text."""


def with_separator(field: pa.Field, separator: str | None) -> pa.Field:
    return field.with_metadata({SEPARATOR: separator}) if separator else field
