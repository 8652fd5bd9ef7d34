"""A job that asked for GPUs never gets the CPU, and is told what is in the way."""

import ctypes
import subprocess
from types import SimpleNamespace

import pytest
import torch

from shardrec.models.errors import HostError, UserError
from shardrec.sharding.distributed import devices
from shardrec.sharding.distributed.ranks import join
from tests.support.ranks import run_ranks

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCompile with more."


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Describes a machine, by default one whose GPU and driver are sound, yet on which CUDA offers nothing."""

    def describe(cuda="13.0", driver=(13, 0), card=True, gpus=0, **variables):
        for name in ("CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", devices.DEVICE):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (tmp_path / ("nvidia0" if card else "nvidiactl")).touch()
        monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(devices, "driver_cuda", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "init", raises("No CUDA GPUs are available"))

    return describe


def raises(message):
    def fail(*_):
        raise RuntimeError(message)

    return fail


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"SHARDREC_DEVICE": "cuda", "card": False}, "asked for GPUs.*No CUDA GPUs are available"),
        ({"SHARDREC_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES hides them all"),
        ({"SHARDREC_DEVICE": "cuda", "cuda": None}, "built without CUDA.*pip install .*torch==2.*fbgemm-gpu==1"),
        ({"SLURM_GPUS_ON_NODE": "8", "card": False}, "Slurm gave this job GPUs"),
        ({"SLURM_JOB_GPUS": "0", "cuda": None}, "Slurm gave this job GPUs"),
        ({"driver": (12, 4)}, r"serves CUDA 12\.4.*for CUDA 13\.0. Install driver 580.*pip install .*whl/cu126"),
        ({"driver": (11, 8)}, r"Install driver 580 or newer\.\nOr set CUDA_VISIBLE_DEVICES="),
        ({"driver": None}, "libcuda.so.1 cannot be loaded.*LD_LIBRARY_PATH=/usr/local/nvidia/lib64"),
        ({"SHARDREC_DEVICE": "cuda", "gpus": 1}, "2 ranks on this host need as many GPUs, and it has 1"),
    ],
)
def test_a_fall_back_to_the_cpu_is_refused(host, machine, message):
    host(**machine)
    with pytest.raises(HostError, match=message):
        devices.choose_device(0, 2)


@pytest.mark.parametrize(
    "machine",
    [
        {"card": False, "driver": None},
        {"cuda": None, "driver": (11, 8)},
        {"cuda": "12.8", "driver": (12, 2)},
        {"driver": (12, 4), "CUDA_VISIBLE_DEVICES": ""},
        {"SLURM_GPUS_ON_NODE": "8", "CUDA_VISIBLE_DEVICES": ""},
        {"SLURM_GPUS_ON_NODE": "0", "SLURM_JOB_GPUS": "0,1"},
        {"SHARDREC_DEVICE": "cpu", "gpus": 8},
    ],
)
def test_a_job_that_wants_no_gpu_gets_the_cpu(host, machine):
    host(**machine)
    assert devices.choose_device(0, 2).type == "cpu"


def test_a_misspelt_device_is_refused(host):
    host(SHARDREC_DEVICE="gpu")
    with pytest.raises(UserError, match="must be cuda or cpu"):
        devices.choose_device(0, 1)


@pytest.mark.parametrize(("error", "advised"), [(NO_KERNEL, True), ("CUDA error: uncorrectable ECC error", False)])
def test_a_gpu_on_which_no_kernel_runs_is_named(host, monkeypatch, error, advised):
    host(gpus=2)
    monkeypatch.setattr(torch.cuda, "set_device", raises(error))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="V100", major=7, minor=0))
    with pytest.raises(HostError, match=r"torch cannot run on GPU 1 of .* \(V100, sm_70\): CUDA error") as refusal:
        devices.choose_device(1, 2)
    assert ("pip install" in str(refusal.value)) == advised


def driver_in(folder):
    ctypes.CDLL(str(folder / "libcuda.so.1"))  # A library that is loaded answers to its name.
    return devices.driver_cuda()


def test_the_driver_is_asked_for_its_version(tmp_path):
    source = "int cuDriverGetVersion(int *version) { *version = 12040; return 0; }"
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1", "-xc", "-"]
    subprocess.run(build, input=source, text=True, check=True)
    if devices.driver_cuda():
        pytest.skip("this machine has a real driver")
    assert run_ranks(1, driver_in, tmp_path) == [(12, 4)]


def test_ranks_that_asked_for_gpus_do_not_join_without(monkeypatch):
    monkeypatch.setenv("SHARDREC_DEVICE", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError, match="asked for GPUs"):
        run_ranks(2, joined)


def joined():
    return join().size
