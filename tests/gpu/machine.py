"""What this machine offers the tests of `make test-gpu`. Without a GPU they run on the CPU, and compile fewer models.

Each test does its work in ranks of its own, since one CUDA error spoils all later work in a process.
"""

import importlib.util
import os

import pytest
import torch

GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "cpu"
RANK_COUNTS = (1, max(2, min(GPUS, 4)))
"""Two ranks share a single GPU."""

on_each_rank_count = pytest.mark.parametrize("ranks", RANK_COUNTS)
needs_a_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")
takes_managed_memory = pytest.mark.skipif(
    not (GPUS and os.environ.get("HOST_MEMORY")), reason="takes managed memory: ask with make test-gpu HOST_MEMORY=1"
)


def require_extra(extra, module):
    if not importlib.util.find_spec(module):
        pytest.skip(f'needs the extra "{extra}" ({module})')
