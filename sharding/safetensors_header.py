"""The start of a safetensors file that is too large to build in memory, as the library would."""

import json
import math
from collections.abc import Mapping, Sequence

import torch

TYPES = {
    "F64": torch.float64,
    "I64": torch.int64,
    "F32": torch.float32,
    "I32": torch.int32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I8": torch.int8,
}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


def header(tensors: Mapping[str, tuple[str, Sequence[int]]]) -> bytes:
    """For tensors of the given types and shapes, whose bytes will follow in this order."""
    entries, start = {}, 0
    for key, (kind, shape) in tensors.items():
        stop = start + math.prod(shape) * TYPES[kind].itemsize
        entries[key], start = {"dtype": kind, "shape": list(shape), "data_offsets": [start, stop]}, stop
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text)) % 64)  # Rows start on a cache line.
    return len(text).to_bytes(8, "little") + text
