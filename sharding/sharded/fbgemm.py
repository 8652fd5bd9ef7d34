"""Loads FBGEMM and TorchRec, or says why they cannot serve a device and how to mend that."""

import importlib
import logging
import warnings
from functools import cache

import torch

from shardrec.models.errors import HostError, UserError
from shardrec.sharding import releases
from shardrec.sharding.distributed import devices


def fbgemm_fault(device: torch.device = devices.CPU) -> str | None:
    """The end of a sentence that begins "... need FBGEMM, and"."""
    return _installation_fault(device) or _kernel_fault(device)


def require_fbgemm(need: str, device: torch.device = devices.CPU) -> None:
    if fault := fbgemm_fault(device):
        # Another machine would have the same packages, but may have another GPU.
        error = UserError if _installation_fault(device) else HostError
        raise error(f"{need} FBGEMM, and {fault}")


@cache
def _installation_fault(device: torch.device) -> str | None:
    gpu = device.type == "cuda" or devices.wants_gpu()
    if mismatch := releases.mismatch(gpu):
        return mismatch
    for module, install in (("fbgemm_gpu", releases.install_fbgemm), ("torchrec", releases.install_libraries)):
        if reason := _import_fault(module):
            needs = "With NVIDIA's driver and a torch for CUDA" if gpu else "Without a GPU"
            return f"{releases.MODULES[module]} cannot load ({reason}). {needs}, run: {install(gpu)}"
    if device.type == "cuda" and (fbgemm := releases.installed("fbgemm_gpu")) and fbgemm.cpu_build:
        return f"its CPU build is installed. For the GPU, run: {releases.install_fbgemm(gpu=True)}"
    return None


@cache
def _import_fault(module: str) -> str | None:
    # They log and warn about their own internals, some of it on the root logger.
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module(module)
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        return str(error).partition("\n")[0] or type(error).__name__
    finally:
        logging.disable(previous)
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # It scolds the train pipeline's tracer.
    return None


@cache
def _kernel_fault(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    fault = devices.launch_fault(device, torch.ops.fbgemm.asynchronous_complete_cumsum)
    if fault and devices.lacks_kernel(fault):
        return (
            f"this build has no kernels for {devices.name_gpu(device)}. One GPU can do without, with "
            f"tables.backend=plain. For the builds that serve older GPUs, run: "
            f"{releases.install_cuda_builds(cuda_12=True)}"
        )
    return fault and f"it cannot run on {devices.name_gpu(device)}: {fault}."
