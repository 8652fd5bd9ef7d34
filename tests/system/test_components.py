"""The components that use a trained run, on two nodes, and a pod's command as its container would run it."""

import json
import os
import re
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
from torchx.runner import get_runner

from shardrec.trainer.jobs.retrieve import retrieve
from shardrec.trainer.jobs.scoring import evaluate, predict
from shardrec.trainer.jobs.vectors import vectors
from shardrec.trainer.train import train
from tests.support.runs import make_config
from tests.support.tastes import config_of, write_all
from tests.system.hosts import TORCHX

pytestmark = pytest.mark.system


def on_two_nodes(command, *words):
    job = [TORCHX, "run", "-s", "local_cwd", f"shardrec.{command}", "-j", "2x1", "--", *map(str, words)]
    done = subprocess.run(job, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    assert done.returncode == 0, done.stdout
    return done.stdout


def assert_same_rows(two, one, numbers):
    assert sorted(os.listdir(two)) == ["part-00000.parquet", "part-00001.parquet"]
    ours, theirs = pq.read_table(two), pq.read_table(one)
    assert len(ours) and ours.drop_columns(numbers).equals(theirs.drop_columns(numbers))
    np.testing.assert_allclose(ours[numbers].to_pylist(), theirs[numbers].to_pylist(), atol=1e-5)


@pytest.fixture(scope="module")
def ranking(clicks, tmp_path_factory):
    run = tmp_path_factory.mktemp("ranking") / "run"
    train(make_config(clicks / "train", run))
    return run


@pytest.fixture(scope="module")
def retrieval(tmp_path_factory):
    data = write_all(tmp_path_factory.mktemp("retrieval"))
    train(config_of("youtube_dnn", data, data / "run"))
    return data / "run"


def test_evaluate(ranking, clicks):
    (printed,) = re.findall(r"evaluate/\d\S* (\{.*\})", on_two_nodes("evaluate", ranking, clicks / "test", "--json"))
    assert json.loads(printed) == pytest.approx(evaluate(ranking, clicks / "test"), abs=1e-5)


def test_predict(ranking, clicks, tmp_path):
    on_two_nodes("predict", ranking, clicks / "test", tmp_path / "two", "--keep", "label")
    predict(ranking, clicks / "test", tmp_path / "one", ["label"])
    assert_same_rows(tmp_path / "two", tmp_path / "one", "score")


def test_vectors(retrieval, tmp_path):
    on_two_nodes("vectors", retrieval, tmp_path / "two")
    vectors(retrieval, tmp_path / "one")
    assert_same_rows(tmp_path / "two", tmp_path / "one", "vector")


def test_retrieve(retrieval, tmp_path):
    queries = retrieval.parent / "later.parquet"
    on_two_nodes("retrieve", retrieval, queries, tmp_path / "two", "--top", "5", "--keep", "user")
    retrieve(retrieval, queries, tmp_path / "one", 5, ["user"])
    assert_same_rows(tmp_path / "two", tmp_path / "one", "scores")


@pytest.mark.skipif(os.geteuid() != 0, reason="the container starts as root")
def test_a_pod_with_rdma_devices_may_pin_memory_without_being_root():
    options = ["--image=example", "--rdma=rdma/hca=1", "--user=1234:99"]
    with get_runner() as runner:
        job = runner.dryrun_component("shardrec.bench", options, "kubernetes", {"queue": "training"}, workspace="")
    (container,) = job.request.resource["spec"]["tasks"][0]["template"].spec.containers
    become_the_user = container.command[: container.command.index("bash", 1)]
    probe = ["bash", "-c", "echo $HOME; cat /proc/self/status; true"]  # A child of the command, as a rank is.
    shown = subprocess.run([*become_the_user, *probe], capture_output=True, text=True, check=True).stdout
    status = dict(re.findall(r"^(\w+):\s+(\S+)", shown, re.MULTILINE))
    ipc_lock = 1 << 14
    assert (status["Uid"], status["Gid"], int(status["CapEff"], 16)) == ("1234", "99", ipc_lock)
    assert shown.startswith("/\n")
