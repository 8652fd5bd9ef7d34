"""One node of a TorchX job: it prepares the ranks' environment, runs them, and tells the scheduler how they ended."""

import argparse
import os
import resource
import signal
import sys
import time
from pathlib import Path
from urllib.parse import unquote_to_bytes

from shardrec.launch import terminal
from shardrec.launch.local import LOOPBACK
from shardrec.launch.statuses import MISTAKE, MISTAKE_FILE, STOPPED
from shardrec.launch.torchrun import Torchrun
from shardrec.sharding.cluster import DEVICE

_GKE_DRIVER = "/usr/local/nvidia/lib64"
_LINGER_SECONDS = 5


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: terminal.exit_now(STOPPED))  # A container's first process has no default.
    node = _parse(sys.argv[1:])
    local = os.environ.get("TORCHX_JOB_ID", "").startswith("local_cwd:")
    _prepare_environment(node, local)
    if node.gpus:
        _prepare_gpus()
    # The ranks inherit this pipe and end when it closes, so none outlives this process, however that ends.
    os.dup2(os.pipe()[0], 0)
    retries = node.retries if local else 0  # The other schedulers restart a job themselves.
    for attempt in range(1 + retries):
        if attempt and node.node == 0:
            print(f"Starting again: retry {attempt} of {retries}.", file=sys.stderr, flush=True)
        if (status := Torchrun(node, attempt).run()) in (0, STOPPED, MISTAKE):
            break
    if status == MISTAKE and not local:
        _report_mistake(node)
    return status


def _parse(words: list[str]) -> argparse.Namespace:
    def unescape(word: str) -> str:
        return os.fsdecode(unquote_to_bytes(word))

    parser = argparse.ArgumentParser(description=__doc__)
    for number in ("nodes", "ranks", "cpus", "gpus", "port", "grace", "retries", "node"):
        parser.add_argument(f"--{number}", type=int, required=True)
    parser.add_argument("--host-variable", required=True)
    parser.add_argument("--env", type=unescape, action="append", default=[])
    parser.add_argument("command", type=unescape, nargs="+")
    return parser.parse_args(words)


def _prepare_environment(node: argparse.Namespace, local: bool) -> None:
    os.environ.update(setting.split("=", 1) for setting in node.env)
    if not local and "OMP_NUM_THREADS" not in os.environ:  # A pod sees all of its host's cores, whatever its limit.
        os.environ["SHARDREC_THREADS"] = str(max(1, node.cpus // node.ranks))
    os.environ["PYTHONSAFEPATH"] = "1"
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if local or node.nodes == 1:
        os.environ.update(LOOPBACK | dict(os.environ))


def _prepare_gpus() -> None:
    os.environ[DEVICE] = "cuda"
    folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    if os.path.isdir(_GKE_DRIVER) and _GKE_DRIVER not in folders:  # GKE mounts the driver, and tells no loader.
        os.environ["LD_LIBRARY_PATH"] = ":".join([*folders, _GKE_DRIVER])
    # RDMA pins memory, and Slurm hands a job the soft limit of the shell that submitted it.
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))


def _report_mistake(node: argparse.Namespace) -> None:
    if file := os.environ.get(MISTAKE_FILE):
        Path(file).touch()
    elif node.node:  # Volcano deletes the pods that still run when one fails, and node 0's log holds the message.
        time.sleep(_LINGER_SECONDS)


if __name__ == "__main__":
    terminal.exit_now(main())
