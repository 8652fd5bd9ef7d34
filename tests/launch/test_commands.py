import json
import os

import pyarrow.parquet as pq
import pytest

from shardrec.launch.api import bench
from shardrec.trainer.bench.measure import Bench
from shardrec.trainer.jobs.doctor import check_installation
from tests.support.runs import make_config, shardrec


def test_from_init_to_predictions(clicks, tmp_path):
    assert shardrec("init", clicks / "train", cwd=tmp_path).returncode == 0
    assert "already exists" in shardrec("init", clicks / "train", cwd=tmp_path).stderr
    trained = shardrec(
        "train", "config.yaml", f"data.valid={clicks}/valid", "train.epochs=1", "out=run", "--ranks", 2, cwd=tmp_path
    )
    assert trained.returncode == 0, trained.stderr
    assert trained.stderr.count("Features: 6") == 1 and "fused" in trained.stderr and "arning" not in trained.stderr
    stored = json.loads((tmp_path / "run" / "metrics.json").read_text())["valid"]
    assert json.loads(shardrec("evaluate", "run", clicks / "valid", "--json", cwd=tmp_path).stdout) == pytest.approx(
        stored, abs=1e-5
    )

    pq.write_table(pq.read_table(clicks / "test").drop_columns("label"), tmp_path / "new.parquet")
    assert shardrec("predict", "run", "new.parquet", "scores", "--keep", "C1", cwd=tmp_path).returncode == 0
    scores = pq.read_table(tmp_path / "scores")
    assert scores.column_names == ["C1", "score"] and scores["C1"].equals(pq.read_table(clicks / "test")["C1"])


@pytest.mark.parametrize(
    "words",
    [
        ["--help"],
        ["models"],
        ["train", "train.epoch=1"],
        ["train", "data.train=x"],
        ["plan", "a=1"],
        ["init", "x", "a=1"],
        ["bench", "a=1"],
    ],
)
def test_help_and_config_errors_import_nothing_slow(words):
    done = shardrec(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "pyarrow", "numpy", "duckdb", "torchx"}
    assert done.returncode == (len(words) > 1) == ("error: " in done.stderr) and "Traceback" not in done.stderr


def test_doctor_compares_the_two_back_ends():
    assert list(check_installation())[-1].startswith("sharded tables: ok")


def test_without_fbgemm_one_rank_trains_and_two_are_refused(clicks, tmp_path):
    (tmp_path / "fbgemm_gpu.py").write_text("raise OSError('libnvidia-ml.so.1: cannot open shared object file')")
    words = ["train", f"data.train={clicks}/train", "model.name=fm"]
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "cwd": tmp_path}
    one, two = shardrec(*words, "out=one", **options), shardrec(*words, "out=two", "--ranks", 2, **options)
    assert (one.returncode, two.returncode) == (0, 1)
    assert one.stderr.count("--no-deps 'fbgemm-gpu-cpu==") == two.stderr.count("--no-deps 'fbgemm-gpu-cpu==") == 1


def test_breakpoint_works_under_debug(clicks, tmp_path):
    (tmp_path / "models.py").write_text(
        "from shardrec.models.ranking.fm import FM\n"
        "class Mine(FM):\n"
        "    def forward(self, x):\n"
        "        if self.training: breakpoint()\n"
        "        return super().forward(x)\n"
    )
    words = ["train", f"data.train={clicks}/train", "model.name=models:Mine", "train.max_steps=1", "--debug"]
    done = shardrec(*words, cwd=tmp_path, input="p x.vectors.shape\nc\n", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == 0 and "torch.Size([256, 6, 16])" in done.stdout, done.stderr


def test_bench_sweeps_and_accounts_for_the_whole_step(clicks, tmp_path):
    small = {"tables": 3, "table_rows": 500, "hidden": (8,)}
    reports = list(bench(models=["lr", "deepfm"], batch_sizes=[32, 64], steps=4, **small))
    assert [(r["model"], r["batch_size"]) for r in reports] == [("lr", 32), ("lr", 64), ("deepfm", 32), ("deepfm", 64)]
    for report in reports:
        assert sum(report["split"].values()) == pytest.approx(1) and report["ratio_to_stock"] > 0
        assert all(report["split"][phase] > 0 for phase in ("lookup", "dense", "table_update", "optimizer"))
        assert report["split"]["id_exchange"] == 0
    (report,) = bench(ranks=[2], batch_sizes=[32], steps=2, **small)
    assert all(share > 0 for share in report["split"].values()) and report["all_to_all_bytes_per_second"] > 0

    own = make_config(clicks / "train", tmp_path / "untouched")
    assert [next(bench(own, only=part, steps=3))["part"] for part in ("reader", "dense")] == ["reader", "dense"]
    assert "ratio_to_stock" not in next(bench(own, steps=20, trace=str(tmp_path / "trace.json")))
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"] and not (tmp_path / "untouched").exists()


def test_bench_scans_the_labels_before_it_times_the_reader(clicks, monkeypatch):
    timing = Bench(make_config(clicks / "train"))
    monkeypatch.setattr("shardrec.trainer.tasks.ranking.labels.scan_labels", None)
    assert timing.read(2)[0] == 2 * timing.batch_size
