"""Tells whether a user's class still computes what it did: its weights are stored, but its code is not."""

import zlib

import numpy as np
import torch
from torch import Tensor

from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.models.inputs import NUMBERS, Inputs, Schema, weights_key
from shardrec.models.model import Model
from shardrec.models.options import Options

Probe = list[list[float]]
"""Outputs for made-up weights and inputs: a row for each scale of the inputs."""

_SCALES = (0.05, 0.5, 3.0)
_EXAMPLES = 16
_TOLERANCE = 1e-4


def probe(schema: Schema, options: Options) -> Probe | None:
    """None for a built-in model, and for one that cannot take made-up inputs on the CPU."""
    if options.name in catalog.MODELS:
        return None
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        model = catalog.build(schema, options).eval()
        for name, tensor in model.state_dict().items():
            values = _noise(name, *tensor.shape)
            # Products keep their scale, and variances stay positive.
            tensor.copy_(values / tensor.shape[-1] ** 0.5 if tensor.dim() > 1 else values.sigmoid())
        try:
            return [model.run(_inputs(model, schema, s)).value.nan_to_num().flatten().tolist() for s in _SCALES]
        except Exception:
            return None


def require_same_code(stored: Probe | None, schema: Schema, options: Options, folder: object) -> None:
    if stored and not _agree(stored, probe(schema, options)):
        raise UserError(
            f"{folder}: the model's code has changed since it was trained: {options.name} now gives other outputs "
            "for the same weights. Put the earlier code back, or train again."
        )


def _agree(stored: Probe, found: Probe | None) -> bool:
    if found is None or np.shape(found) != np.shape(stored):
        return False
    return bool((np.abs(np.subtract(found, stored)).max(axis=1) <= _TOLERANCE * np.abs(stored).max(axis=1)).all())


def _inputs(model: Model, schema: Schema, scale: float) -> Inputs:
    lists = {feature.name for feature in schema.ids if feature.pooling}
    lengths = torch.ones(len(model.lookups), _EXAMPLES, dtype=torch.int32)
    pooled, rows, dense = [torch.zeros(_EXAMPLES, 0)], {}, {}
    for lookup, counts in zip(model.lookups, lengths):
        if lookup.feature in lists:
            counts.copy_(torch.arange(_EXAMPLES) % 4)
        if lookup.pooled:
            pooled.append(scale * _noise(lookup.feature, _EXAMPLES, lookup.table.stored_width))
        else:
            rows[lookup.feature] = scale * _noise(lookup.feature, int(counts.sum()), lookup.table.stored_width)
            dense[weights_key(lookup.feature)] = _noise("weights", int(counts.sum())).abs()
    dense[NUMBERS] = scale * _noise(NUMBERS, _EXAMPLES, sum(feature.size for feature in schema.dense))
    return Inputs(torch.cat(pooled, dim=1), rows, lengths, dense)


def _noise(name: str, *shape: int) -> Tensor:
    """NumPy promises never to change this generator's numbers."""
    return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape), dtype=torch.float32)
