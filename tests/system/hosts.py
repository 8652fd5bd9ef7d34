"""Hosts for system tests: network namespaces that reach nothing but each other, and the servers that run on them."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.resuming import wait_for

TORCHX = str(Path(sys.executable).with_name("torchx"))

_CLEAN_UP = """
read -r _
while pids=$(ip netns pids "$1") && [ -n "$pids" ]; do kill -KILL $pids 2>/dev/null; sleep 0.05; done
ip netns delete "$1"
"""
"""Waits for its input to close, so it cleans up even after a test run that was killed."""


class Host:
    def __init__(self, folder, *programs):
        if os.geteuid():
            pytest.skip("network namespaces need root")
        missing = [program for program in ("ip", *programs) if not shutil.which(program)]
        assert not missing, f"run .ci/install for {missing}"
        self.name, self.folder, self.environment = f"shardrec-{uuid.uuid4().hex[:8]}", folder, {}
        self.processes = []

    def __enter__(self):
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        script = ["sh", "-c", _CLEAN_UP, "clean-up", self.name]
        self.cleaner = subprocess.Popen(script, stdin=subprocess.PIPE, start_new_session=True)
        self.ip("link set lo up")
        self.ip("address add 127.0.0.2/8 dev lo")  # With 127.0.0.1 alone, getaddrinfo believes there is no IPv4.
        return self

    def __exit__(self, *_):
        self.cleaner.stdin.close()
        for process in (self.cleaner, *self.processes):
            process.wait(60)
        for log in (path for path in self.folder.iterdir() if path.suffix in (".log", ".out", ".err")):
            print(f"== {log.name}\n{log.read_text(errors='replace')[-3000:]}")  # pytest shows it if the test failed.
        assert self.cleaner.returncode == 0

    def ip(self, words):
        subprocess.run(["ip", "-n", self.name, *words.split()], check=True)

    def start(self, log, *command):
        with (self.folder / log).open("ab") as file:
            self.processes.append(subprocess.Popen(**self._here(command), stdout=file, stderr=file))
        return self.processes[-1]

    def run(self, *command):
        return subprocess.run(**self._here(command), capture_output=True, text=True, timeout=400)

    def log(self, name):
        return (self.folder / name).read_text()

    def kill(self):
        """Ends all that was started here, with its descendants."""

        def none_left():
            pids = subprocess.check_output(["ip", "netns", "pids", self.name]).split()
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            return not pids

        wait_for(none_left)
        for process in self.processes:
            process.wait()

    def _here(self, command):
        words = ["ip", "netns", "exec", self.name, *map(str, command)]
        return {"args": words, "cwd": self.folder, "env": os.environ | self.environment, "stdin": subprocess.DEVNULL}


def on_host(name, environment, function, *arguments):
    """For `run_ranks`: moves the rank to a host before it opens a socket."""
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.update(environment)
    return function(*arguments)


S3_KEY, S3_SECRET = "test-access-key", "test-secret-key"


@contextmanager
def s3_host(folder):
    """SeaweedFS, on port 8333."""
    with Host(folder, "weed") as host:
        keys = [{"accessKey": S3_KEY, "secretKey": S3_SECRET}]
        user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        (folder / "weed").mkdir()
        options = "-dir=weed -ip=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64 -volume.max=50"
        options += (
            " -volume.minFreeSpace=0 -filer.localSocket=filer.sock -s3 -s3.config=s3.json -s3.localSocket=s3.sock"
        )
        host.start("weed.log", "weed", "server", *options.split())
        wait_for(lambda: host.run("ss", "-Htln", "sport = 8333").stdout)
        host.environment = {
            "AWS_ACCESS_KEY_ID": S3_KEY,
            "AWS_SECRET_ACCESS_KEY": S3_SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
        }
        yield host


_SLURM = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={folder}/munge.sock
AccountingStorageTRES=gres/gpu
GresTypes=gpu
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName=127.0.0.1 NodeHostname=first NodeAddr=127.0.0.1 Port=7001 CPUs=8 RealMemory=131072 Gres=gpu:1
NodeName=127.0.0.2 NodeHostname=second NodeAddr=127.0.0.2 Port=7002 CPUs=8 RealMemory=131072 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""

_ACCOUNTING = """
AuthInfo=socket={folder}/munge.sock
DbdHost=localhost
DbdAddr=127.0.0.1
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
"""


@contextmanager
def slurm_host(folder):
    """Two nodes, and the accounting database from which TorchX reads a job's state. Each declares a GPU it lacks."""
    with Host(folder, "munged", "slurmctld", "slurmd", "slurmdbd", "mariadbd") as host:
        files = {"slurm.conf": _SLURM, "slurmdbd.conf": _ACCOUNTING, "munge.key": uuid.uuid4().hex}
        files["cgroup.conf"] = "CgroupPlugin=cgroup/v1\n"  # Unused, but version 2 would want systemd.
        files["gres.conf"] = "Name=gpu File=/dev/null Flags=no_gpu_env\n"
        for name, text in files.items():
            (folder / name).write_text(text.format(folder=folder))
            (folder / name).chmod(0o600)
        host.environment = {"SLURM_CONF": str(folder / "slurm.conf")}

        def serve(port, *command):
            server = host.start(f"{command[0]}.log", *command)
            wait_for(lambda: server.poll() is not None or host.run("ss", "-Htln", f"sport = {port}").stdout)
            assert server.poll() is None, host.log(f"{command[0]}.log")

        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        host.start("munged.log", "munged", "-F", "--force", *(f"--{k}={folder}/munge.{v}" for k, v in files.items()))
        database = ["--no-defaults", "--user=root", f"--datadir={folder}/database", "--innodb-log-file-size=8M"]
        done = host.run("mariadb-install-db", *database, "--skip-test-db", "--force")
        assert done.returncode == 0, done.stdout + done.stderr
        serve(
            3306, "mariadbd", *database, f"--socket={folder}/db.sock", "--skip-grant-tables", "--bind-address=127.0.0.1"
        )
        serve(6819, "slurmdbd", "-D")
        serve(6817, "slurmctld", "-D")
        for number in (1, 2):
            (folder / f"spool-127.0.0.{number}").mkdir()
            serve(7000 + number, "slurmd", "-D", "-N", f"127.0.0.{number}")
        wait_for(lambda: host.run("sinfo", "-h", "-o", "%D %t").stdout == "2 idle\n")
        yield host
