"""Brings a checkpoint of format 1 up to date.

It held each of Adam's moments as one flat tensor, in the order of `parameters()`, and its file keeps no order of names.
That order is fixed here as 0.1.0's modules had it, so it does not depend on how they are arranged today.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from shardrec.models.model import is_built_in
from shardrec.trainer.data.listing import natural_key

_SHUFFLE = {"lanes": 4, "window_rows": 1 << 18, "window_values": 1 << 24}
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "mean", "var", "batches")
_FIELD_MODEL = ("number_rows", "number_weights", "bias", "projections")
_SIBLINGS = (
    ("weight", "bias"),
    (*_FIELD_MODEL, "h", "b", "t", "norm", "cin", "cross", "mlp", "cross_head", "pair_weights", "units", "evolutions"),
    (*_FIELD_MODEL, "bottom", "top"),
    (*_FIELD_MODEL, "field_wise", "gate", "number_wise", "linear", "dnn", "attention", "fusion", "heads"),
    (*_FIELD_MODEL, "layers", "units", "tower", "head", "mlp"),
    ("extractor", "attention", "evolver"),
    ("first", "later", "head", "activations"),
    ("h", "p", "hidden"),
    ("input", "state"),
    ("message", "update"),
    ("resizers", "projection"),
    ("sides", "convolutions", "head"),
    ("weights", "biases", "heads"),
)
"""The order of the parameters and children within each kind of built-in module. Numbered ones need no entry."""


def migrate_progress(progress: dict[str, Any]) -> dict[str, Any]:
    if "stream" in progress:  # A later release has added a validation to these weights.
        return progress
    stream = {"step": progress["step"], "unread": progress["unread"], "shuffle": _SHUFFLE}
    return {key: value for key, value in progress.items() if key not in ("epoch", "unread")} | {"stream": stream}


def migrate_dense(stored: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Adam's moments under the stored names of their parameters. If the sizes do not add up, they are left out."""
    weights = {key.removeprefix("model."): tensor for key, tensor in stored.items() if key.startswith("model.")}
    names = parameter_order(weights, model)
    sizes = [weights[name].numel() for name in names]
    migrated = dict(stored)
    for moment in ("optimizer.mean", "optimizer.square"):
        flat = migrated.pop(moment)
        if len(flat) == sum(sizes):
            migrated |= {
                f"{moment}.{name}": part.view_as(weights[name]) for name, part in zip(names, flat.split(sizes))
            }
    return migrated


def parameter_order(names: Collection[str], model: nn.Module) -> list[str]:
    """The trained parameters among a stored state dict's `names`. `model` is asked only about a user's own classes."""
    users = {} if is_built_in(model) else dict(model.named_modules(remove_duplicate=False))
    present = model.state_dict() if users else {}
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    paths = [
        name.split(".")
        for name in names
        if (name in trained if name in present else name.split(".")[-1] not in _BUFFERS)
    ]
    return list(_walk([], paths, users))


def _walk(place: list[str], paths: Sequence[list[str]], users: dict[str, nn.Module]) -> Iterator[str]:
    """As torch does: a module's own parameters, and then each child's."""
    below: dict[str, list[list[str]]] = {}
    for first, *rest in paths:
        below.setdefault(first, []).append(rest)
    ordered = _in_order(below, users.get(".".join(place)))
    yield from (".".join([*place, name]) for name in ordered if below[name] == [[]])
    for name in ordered:
        if below[name] != [[]]:
            yield from _walk([*place, name], below[name], users)


def _in_order(siblings: Collection[str], module: nn.Module | None) -> list[str]:
    """What a user's module no longer has, it inherited from a built-in one, so that came first."""
    own = []
    if module is not None and not is_built_in(module):
        registered = [*module.named_parameters(recurse=False), *module.named_children()]
        own = [name for name, _ in registered if name in siblings]
    rest = set(siblings) - set(own)
    known = next((order for order in _SIBLINGS if rest <= set(order)), None)
    return sorted(rest, key=known.index if known else natural_key) + own
