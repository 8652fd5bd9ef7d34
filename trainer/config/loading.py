"""Configs as text: YAML files and KEY=VALUE overrides."""

import copy
import os
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from shardrec.models import catalog
from shardrec.models.errors import UserError, nearest
from shardrec.trainer.config.schema import DEFAULT_MODEL, Config, Origin

MAX_CONFIG_BYTES = 4 << 20
_MAX_VALUES = 500_000


class _Loader(yaml.CSafeLoader):
    """Leaves scalars as text for the typed config to read, so a column named `no` or `007` keeps its name."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f'the key "{key.value}" is given twice', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_config(*arguments: str | os.PathLike[str]) -> Config:
    """Reads `[CONFIG.yaml] [KEY=VALUE ...]`, as the command line takes them."""
    file, overrides = split_words([os.fspath(argument) for argument in arguments])
    tree = load_tree(file)
    origin = Origin(frozenset(flatten(tree))).without(word.partition("=")[0] for word in overrides)
    return from_tree(_apply(tree, overrides)).with_origin(origin)


def load_tree(file: str | None, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """What `load_config` reads, not yet checked."""
    return _apply({} if file is None else _read_file(file), overrides)


def split_words(words: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """The config file, if there is one, and the overrides."""
    if words and not re.match(r"[\w.*-]+=", words[0]):
        return words[0], words[1:]
    return None, words


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """A copy with the given dotted keys changed."""
    tree = as_tree(config)
    if "model.name" in changes:  # Another model has other options, with defaults of its own.
        tree["model"] = config.model.model_dump(exclude_unset=True)
    for key, value in changes.items():
        _assign(tree, key, value)
    return from_tree(tree).with_origin(config.origin.without(changes))


def as_tree(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_none=True)


def from_tree(tree: dict[str, Any]) -> Config:
    """The inverse of `as_tree`. Keys that the tree lacks take their defaults."""
    try:
        return Config.model_validate(_in_full(tree))
    except ValidationError as invalid:
        raise _refusal(invalid.errors(), tree) from None


def check_part(tree: dict[str, Any]) -> None:
    """Refuses the keys and values that are wrong whatever the rest of the config holds."""
    try:
        Config.model_validate(_in_full(tree))
    except ValidationError as invalid:
        # Our own validators, which raise ValueError, hold the rules between keys.
        if errors := [error for error in invalid.errors() if error["type"] not in ("missing", "value_error")]:
            raise _refusal(errors, tree) from None


def model_name(tree: Mapping[str, Any]) -> str | None:
    model = tree.get("model")
    name = model.get("name") if isinstance(model, dict) else model
    return name if isinstance(name, str) else None


def dump_yaml(tree: Mapping[str, Any]) -> str:
    """One line for each feature, and one for each other key."""
    node = yaml.SafeDumper(None, sort_keys=False).represent_data(dict(tree))  # type: ignore[arg-type]
    node.flow_style = False  # type: ignore[attr-defined]
    for _, section in node.value:
        if isinstance(section, yaml.MappingNode):
            section.flow_style = False
            for _, value in section.value:
                value.flow_style = True
    return yaml.serialize(node, allow_unicode=True, width=120)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _read_file(path: str) -> dict[str, Any]:
    if "://" in path:
        from shardrec.trainer.io.storage import Location

        return _parse_tree(Location.of(path).read(), path)
    try:
        with Path(path).expanduser().open("rb") as file:
            return _parse_tree(file.read(MAX_CONFIG_BYTES + 1), path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Give a YAML config, then KEY=VALUE overrides.") from error


def _parse_tree(text: bytes, source: str) -> dict[str, Any]:
    if len(text) > MAX_CONFIG_BYTES:
        raise UserError(f"{source}: a config may hold at most {MAX_CONFIG_BYTES >> 20} MiB.")
    tree = _parse_yaml(text, source) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{source}: a config is a YAML mapping with sections such as data, model and train.")
    return tree


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        tree = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: {error.problem}.{_stray_character(text)}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{source}: this is not YAML text in UTF-8.") from error
    pending = [tree]
    for value in pending:  # Anchors can make a small file stand for a huge or endless tree.
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        if len(pending) > _MAX_VALUES:
            raise UserError(f"{source}: a config may hold at most {_MAX_VALUES:,} values.")
    return tree


def _stray_character(text: str | bytes) -> str:
    shown = text if isinstance(text, str) else text.decode(errors="replace")
    for stray, name in {"\t": "a tab", "\u00a0": "a no-break space", "```": "a Markdown fence"}.items():
        if stray in shown:
            return f" Line {shown[: shown.index(stray)].count(chr(10)) + 1} holds {name}, which YAML does not take."
    return ""


def _apply(tree: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    for word in overrides:
        key, equals, text = word.partition("=")
        if not equals:
            raise UserError(f'"{word}" is not KEY=VALUE. Write a list as KEY=[a,b], and quote a glob.')
        value = _parse_yaml(text, key) if text.startswith(("[", "{")) else None if text in ("", "null") else text
        _assign(tree, key, value)
    return tree


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for depth, parent in enumerate(parents):
        child = tree.get(parent)
        if isinstance(child, str) and depth == 1 and parents[0] == "features":
            child = {"type": child}
        # A copy, because a YAML anchor may share this mapping with other keys.
        tree[parent] = tree = copy.copy(child) if isinstance(child, dict) else {}
    tree[last] = value


def _in_full(tree: dict[str, Any]) -> dict[str, Any]:
    tree = _without_nulls(tree)
    return tree | {"model": {"name": tree["model"]}} if isinstance(tree.get("model"), str) else tree


def _without_nulls(tree: Any) -> Any:
    """A null means the default."""
    if not isinstance(tree, dict):
        return tree
    return {key: _without_nulls(value) for key, value in tree.items() if value is not None}


def _refusal(errors: Sequence[Any], tree: dict[str, Any]) -> UserError:
    first = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    path = [str(part) for part in first["loc"]]
    if first["type"] == "extra_forbidden":
        return UserError(_unknown_key(path, model_name(tree) or DEFAULT_MODEL))
    return UserError(f"{'.'.join(path) or 'config'}: {first['msg'].removeprefix('Value error, ')}.")


def _unknown_key(path: list[str], name: str) -> str:
    keys = list(_keys(catalog.find(name).options, "model.", path))
    keys += [key for key in _keys(Config, "", path) if not key.startswith("model.")]
    misplaced = [key for key in keys if key.rpartition(".")[2] == path[-1]]
    siblings = [key for key in keys if key.split(".")[:-1] == path[:-1]]
    whose = f" for the model {name}" if path[0] == "model" else ""
    return f'unknown key "{".".join(path)}"{whose}.{nearest(".".join(path), misplaced or siblings)}'


def _keys(section: type[BaseModel], prefix: str, path: list[str]) -> Iterable[str]:
    """Every dotted key below `section`. Where keys are the user's own names, the one in `path` stands for them."""
    for name, field in section.model_fields.items():
        yield prefix + name
        inner = f"{prefix}{name}."
        if typing.get_origin(field.annotation) is dict:
            inner += "".join(path[inner.count(".") :][:1] or ["NAME"]) + "."
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and not typing.get_origin(kind) and issubclass(kind, BaseModel):
                yield from _keys(kind, inner, path)
