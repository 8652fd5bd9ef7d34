"""Finds a model by the name in the config."""

import inspect
import pkgutil
import typing
from typing import TYPE_CHECKING

from shardrec.models.errors import UserError, nearest
from shardrec.models.options import Entry, Options
from shardrec.models.ranking import catalog as ranking
from shardrec.models.retrieval import catalog as retrieval
from shardrec.models.sequence import catalog as sequence

if TYPE_CHECKING:
    from shardrec.models.inputs import Schema
    from shardrec.models.model import Model

MODELS: dict[str, Entry] = ranking.MODELS | sequence.MODELS | retrieval.MODELS


def find(name: str) -> Entry:
    """The entry for a built-in name or for a user's `package.module:Class`."""
    if name in MODELS:
        return MODELS[name]
    if ":" not in name:
        raise UserError(f'model.name: there is no model "{name}".{nearest(name, MODELS)} See `shardrec models`.')
    return _users_entry(name)


def build(schema: "Schema", options: Options) -> "Model":
    return pkgutil.resolve_name(find(options.name).path)(schema, options)


def _users_entry(path: str) -> Entry:
    from shardrec.models.model import Model

    try:
        model = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f'model.name: cannot import "{path}": {error}') from error
    if not (inspect.isclass(model) and issubclass(model, Model)):
        raise UserError(f'model.name: "{path}" is not a subclass of shardrec.models.fields.FieldModel.')
    options = typing.get_type_hints(model.__init__).get("options")
    if not (inspect.isclass(options) and issubclass(options, Options)):
        raise UserError(
            f'model.name: "{path}" needs `__init__(self, schema, options: MLPOptions)`, '
            "annotated with a class from shardrec.models.options or a subclass of one."
        )
    return Entry(path, paper="", options=options)
