"""Names the parts of a step for the profiler."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.profiler import record_function


def labelled(name: str) -> AbstractContextManager:
    """`record_function` takes 10 microseconds even while nothing is profiled."""
    return record_function(name) if torch.autograd._profiler_enabled() else nullcontext()
