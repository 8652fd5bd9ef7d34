"""The layers that have a form of their own on a GPU, against the CPU's in double precision."""

import copy
import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from shardrec.models.layers.mlp import Linear
from shardrec.models.layers.pairs import InnerProducts
from shardrec.models.ops import gru
from shardrec.models.sequence.recurrence import GRU
from tests.gpu.machine import DEVICE, GPUS, needs_a_gpu
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu


def errors(module, inputs, bf16, run=None):
    """The relative error of the output and of each gradient."""
    found = []
    for device, dtype in (("cpu", torch.float64), (DEVICE, torch.float32)):
        layer, reference = copy.deepcopy(module).to(device, dtype), dtype == torch.float64
        given = [x.to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device) for x in inputs]
        with torch.autocast(device, torch.bfloat16, enabled=bf16 and not reference):
            output = run(layer, *given) if run and not reference else layer(*given)
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)
        leaves = [x for x in (*given, *layer.parameters()) if x.requires_grad]
        found.append([x.cpu().double() for x in (output, *torch.autograd.grad((output * weights).sum(), leaves))])
    return [float((ours - exact).norm() / exact.norm()) for exact, ours in zip(*found)]


def fused(layer, x, lengths, attention=None):
    return gru._fused(x, lengths, attention, (*layer.input.parameters(), *layer.state.parameters()), layer.last)


def fused_gru_errors(size, bf16):
    torch.manual_seed(0)
    lengths = torch.cat([torch.tensor([0, 1, 150 if GPUS else 9, 0]), torch.randint(6, (300 if GPUS else 15,))])
    found = {}
    for gate, last in (("gru", False), ("augru", True), ("agru", False)):
        module = GRU(size, gate, last)
        for bias in (module.input.bias, module.state.bias):
            torch.nn.init.normal_(bias, std=0.3)
        inputs = [torch.randn(int(lengths.sum()), size), lengths] + [torch.rand(int(lengths.sum()))] * (gate != "gru")
        found[gate] = errors(module, inputs, bf16, fused)
    return found


@pytest.mark.parametrize(("size", "bf16"), [(10, False), (64, False), (64, True), (128, False), (100, True)])
def test_the_fused_gru(size, bf16, monkeypatch):
    """Without a GPU, Triton's interpreter runs the kernels."""
    if not importlib.util.find_spec("triton") or (size > 16 and not GPUS):
        pytest.skip("needs Triton, and at this size a GPU")
    monkeypatch.setenv("TRITON_INTERPRET", "0" if GPUS else "1")  # Triton reads it when it is imported.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        by_gate = process.submit(fused_gru_errors, size, bf16).result()
    for gate, found in by_gate.items():
        assert all(error < (2e-2 if bf16 else 2e-5) for error in found), (gate, found)


def padded_errors():
    shapes = [(13, 512, True), (479, 30, False), (16, 5, True)]
    found = [errors(Linear(inputs, units, bias), [torch.randn(50, inputs)], True) for inputs, units, bias in shapes]
    return found + [errors(InnerProducts(fields), [torch.randn(50, fields, 16)], True) for fields in (3, 8, 27)]


@needs_a_gpu
def test_products_whose_sizes_are_padded():
    assert all(error < 1e-2 for found in run_ranks(1, padded_errors)[0] for error in found)
