"""Chooses a rank's device, and says why a GPU cannot be used. A job that asked for GPUs never gets the CPU."""

import ctypes
import os
import socket
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from shardrec.models.errors import HostError, UserError
from shardrec.sharding.cluster import DEVICE
from shardrec.sharding.releases import install_cuda_builds

CPU = torch.device("cpu")

_DEVICE_FILES = Path("/dev")
_OLDEST_DRIVERS = {12: 525, 13: 580}
"""For each major version of CUDA."""
_USE_THE_CPU = "set CUDA_VISIBLE_DEVICES= to run on the CPU"


def choose_device(local_rank: int, local_size: int) -> torch.device:
    """This rank's GPU, made current and proved with a kernel, or else the CPU."""
    insisted = os.environ.get(DEVICE)
    if insisted not in (None, "", "cpu", "cuda"):
        raise UserError(f'{DEVICE} is "{insisted}", and must be cuda or cpu.')
    if insisted == "cpu" or (not insisted and _gpus_are_hidden()):
        return CPU
    with warnings.catch_warnings(action="ignore"):  # Of an old driver, which is named below.
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        _refuse_a_fall_back(bool(insisted))
        return CPU
    if local_size > gpus:
        shortage = f"{local_size} ranks on this host need as many GPUs, and it has {gpus}."
        raise HostError(shortage) if insisted else UserError(f"{shortage} Use fewer ranks, or {_USE_THE_CPU}.")
    device = torch.device("cuda", local_rank)
    if fault := launch_fault(device, lambda ones: ones.cumsum(0)):
        advice = f" For the builds that serve older GPUs, run: {install_cuda_builds(cuda_12=True)}"
        raise HostError(f"torch cannot run on {name_gpu(device)}: {fault}." + (advice if lacks_kernel(fault) else ""))
    return device


def launch_fault(device: torch.device, running_sum: Callable[[Tensor], Tensor]) -> str | None:
    """Why a library's kernel does not run on a GPU, if it does not. Lists of architectures cannot be trusted to say."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_device(device)
            total = running_sum(torch.ones(4, dtype=torch.int64).to(device))[-1].item()
    except RuntimeError as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None if total == 4 else "a kernel gave a wrong result"


def lacks_kernel(fault: str) -> bool:
    return "no kernel image" in fault or "invalid device function" in fault


def name_gpu(device: torch.device) -> str:
    place = f"GPU {device.index} of {socket.gethostname()}"
    try:
        gpu = torch.cuda.get_device_properties(device)
    except RuntimeError:
        return place
    return f"{place} ({gpu.name}, sm_{gpu.major}{gpu.minor})"


def wants_gpu() -> bool:
    """Whether the libraries should be those for CUDA, even if it does not work yet."""
    if insisted := os.environ.get(DEVICE):
        return insisted == "cuda"
    return not _gpus_are_hidden() and (_slurm_gave_gpus() or (bool(torch.version.cuda) and _has_gpu()))


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver serves, or None if its library cannot be loaded."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _refuse_a_fall_back(insisted: bool) -> None:
    """CUDA has no GPU to offer. That is a fault if the job asked for one, or if only the driver is in the way."""
    host = socket.gethostname()
    if insisted:
        raise HostError(f"this job asked for GPUs ({DEVICE}=cuda), and {host} has none that works: {_why_no_gpu()}")
    if _slurm_gave_gpus():
        raise HostError(
            f"Slurm gave this job GPUs, and {host} has none that works: {_why_no_gpu()}\nOr {_USE_THE_CPU}."
        )
    if torch.version.cuda and _has_gpu() and (fault := _driver_fault()):
        raise HostError(f"{host} has a GPU that cannot be used: {fault}\nOr {_USE_THE_CPU}.")


def _why_no_gpu() -> str:
    if _gpus_are_hidden():
        return "CUDA_VISIBLE_DEVICES hides them all. Unset it."
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA. To mend that, run: {install_cuda_builds()}"
    if fault := _driver_fault():
        return fault
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{str(error).splitlines()[0].rstrip('.')}. See what nvidia-smi says there."
    return "CUDA lists no device. See what nvidia-smi says there."


def _driver_fault() -> str | None:
    served, needed = driver_cuda(), int(str(torch.version.cuda).partition(".")[0])
    if not served:
        return (
            "the NVIDIA driver's libcuda.so.1 cannot be loaded. Start a container with its GPUs (docker run --gpus "
            "all), or name the library's folder, as on GKE: export LD_LIBRARY_PATH=/usr/local/nvidia/lib64"
        )
    if served[0] >= needed:
        return None
    driver = f"driver {_OLDEST_DRIVERS[needed]} or newer" if needed in _OLDEST_DRIVERS else "a newer driver"
    other_build = f", or run: {install_cuda_builds(cuda_12=True)}" if served[0] == 12 else "."
    return (
        f"the NVIDIA driver serves CUDA {served[0]}.{served[1]}, and torch {torch.__version__} is built for "
        f"CUDA {torch.version.cuda}. Install {driver}{other_build}"
    )


def _gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _slurm_gave_gpus() -> bool:
    listed = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    return os.environ.get("SLURM_GPUS_ON_NODE", "1" if listed else "0") != "0"


def _has_gpu() -> bool:
    """A scheduler denies a job the device files of the GPUs that it did not give."""
    return any(os.access(file, os.R_OK | os.W_OK) for file in _DEVICE_FILES.glob("nvidia[0-9]*"))
