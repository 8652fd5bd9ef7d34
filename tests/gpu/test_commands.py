"""The commands, as a user with one GPU runs them."""

import json
import os
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.gpu.machine import GPUS
from tests.support.runs import program, shardrec

pytestmark = pytest.mark.gpu

ON_THE_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def succeeds(done):
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_doctor():
    said = succeeds(shardrec("doctor"))
    assert "sharded tables: ok" in said and ("device: CPU" in said) != bool(GPUS)


@pytest.mark.parametrize("model", ["deepfm", "lr"])
def test_debug(model, clicks, tmp_path):
    words = [f"data.train={clicks}/train", f"data.valid={clicks}/valid", f"model.name={model}", "--debug"]
    said = succeeds(shardrec("train", *words, env=os.environ | {"TMPDIR": str(tmp_path)}))
    assert f"on {'cuda:0' if GPUS else 'cpu'} (plain back end)" in said and "valid: auc" in said


def test_a_torchx_job_whose_run_and_export_score_as_on_the_cpu(clicks, tmp_path):
    job = ["shardrec.train", *["--gpu", "1"] * bool(GPUS), "--", f"data.train={clicks}/train", "out=run"]
    command = [program("torchx"), "run", "-s", "local_cwd", *job]
    said = succeeds(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300))
    assert ("1 rank on CPU" in said) != bool(GPUS) and "fused" in said
    succeeds(shardrec("export", "run", "export", cwd=tmp_path))
    scores = []
    for source, environment in (("run", ON_THE_CPU), ("run", None), ("export", None)):
        out = tmp_path / f"{len(scores)}.parquet"
        succeeds(shardrec("predict", source, clicks / "test", out, cwd=tmp_path, env=environment))
        scores.append(pq.read_table(out)["score"].to_numpy())
    assert scores[0].std() > 0.01
    np.testing.assert_allclose(scores[1:], scores[:1] * 2, atol=1e-5)


def test_bench(tmp_path):
    report = json.loads(shardrec("bench", "--tables", 4, "--table-rows", 999, "--steps", 8, "--json").stdout)
    assert report["ratio_to_stock"] > 0 and ("peak_gpu_memory_bytes" in report) == bool(GPUS)
    assert all(report["split"][phase] > 0 for phase in ("lookup", "dense", "table_update", "optimizer"))


def test_deepfm_reaches_the_cpus_auc_on_criteo(public_data, tmp_path):
    words = [f"data.{split}={public_data}/criteo/{split}" for split in ("train", "valid", "test")]
    aucs = []
    for out, environment in ((tmp_path / "here", None), (tmp_path / "cpu", ON_THE_CPU)):
        assert "fused" in succeeds(shardrec("train", *words, f"out={out}", env=environment))
        aucs.append(json.loads((out / "metrics.json").read_text())["test"]["auc"])
        print((out / "plan.txt").read_text().splitlines()[-1], f"test AUC {aucs[-1]:.4f}")
    assert aucs[0] > 0.755 and aucs[0] == pytest.approx(aucs[1], abs=0.002)
