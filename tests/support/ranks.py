"""Real ranks for tests. They are forked from a server that has done the slow imports, so they start at once."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from functools import cache
from pathlib import Path

import torch

from shardrec.models.errors import UserError

# Importing FBGEMM asks whether CUDA is there. Asked in the usual way, that starts CUDA, which no fork could then use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["shardrec.sharding.sharded.engine", "shardrec.trainer.train", "shardrec.trainer.jobs.scoring"]
)


def start_ranks(folder, size, function, *arguments):
    """Starts `function(*arguments)` on each rank, and returns the processes. `folder` must be new."""
    processes = [
        _context().Process(target=_rank, args=(Path(folder), rank, size, dict(os.environ), function, arguments))
        for rank in range(size)
    ]
    for process in processes:
        process.start()
    return processes


def run_ranks(size, function, *arguments, timeout=240):
    """Every rank's result of a module-level function, or the first rank's failure."""
    with tempfile.TemporaryDirectory() as folder:
        processes = start_ranks(folder, size, function, *arguments)
        deadline = time.monotonic() + timeout
        try:
            while None in (codes := [p.exitcode for p in processes]) and not any(codes):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.01)
        finally:
            for process in processes:
                process.kill()
                process.join()
        if failures := [pickle.loads(path.read_bytes()) for path in Path(folder).glob("failure-*")]:
            raise min(failures, key=lambda failure: failure[0])[1]
        assert not any(codes), f"the ranks exited with {codes}"
        return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(size)]


def exit_codes(processes, timeout=120):
    """Waits for all to end by themselves. The code of one that does not is None."""
    deadline = time.monotonic() + timeout
    try:
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def place(rank, size, gpus):
    """A rank's variables. NCCL refuses a GPU that appears twice on a host, so ranks that share one pose as nodes."""
    if not 0 < gpus < size:
        return {"LOCAL_RANK": str(rank)}
    node = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    return node | {"NCCL_HOSTID": f"node-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@cache
def _context():
    """If the server's imports have started CUDA all the same, each rank is a new interpreter."""
    if not torch.cuda.device_count():
        return CONTEXT
    trial = CONTEXT.Process(target=_start_cuda)
    trial.start()
    trial.join()
    return multiprocessing.get_context("spawn") if trial.exitcode else CONTEXT


def _start_cuda():
    torch.ones(1, device="cuda")


def _rank(folder, rank, size, environment, function, arguments):
    from shardrec.sharding.distributed.ranks import RENDEZVOUS, join

    os.environ.update(environment, RANK=str(rank), WORLD_SIZE=str(size))
    os.environ[RENDEZVOUS] = f"file://{folder}/rendezvous"
    os.environ.update(place(rank, size, torch.cuda.device_count()))  # Only here, after the fork, may CUDA start.
    try:
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function(*arguments)))
        join().barrier()
    except BaseException as error:
        failure = UserError(str(error)) if isinstance(error, UserError) else RuntimeError(traceback.format_exc())
        (folder / f"draft-{rank}").write_bytes(pickle.dumps((time.monotonic(), failure)))
        (folder / f"draft-{rank}").rename(folder / f"failure-{rank}")
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)
