"""benchmarks/gpu.py at its small size, so that a run on a GPU finds faults in the product and not in the script."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.system

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def run(folder, *words):
    command = [sys.executable, SCRIPT, "--json", folder / "reports.json", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    return done, json.loads((folder / "reports.json").read_text())


def test_every_workload_runs_beside_the_stock_loop(tmp_path):
    done, reports = run(tmp_path)
    assert done.returncode == 0, done.stderr
    assert {"nvidia_dlrm", "mlperf", "deepfm", "din", "dien", "billion"} <= reports.keys()
    for name, report in reports.items():
        assert f"| {name} | {report['step_ms']['stock']:.2f} |" in done.stdout
        assert sum(report["split"].values()) == pytest.approx(1)


def test_one_workloads_failure_leaves_the_others_results(tmp_path):
    done, reports = run(tmp_path, "--only", "deepfm,dlrm,din", "model.bottom=4", "train.compile=false")
    assert done.returncode == 1 and "Failed: deepfm, din" in done.stderr
    assert "model.bottom" in reports["din"]["failure"] and "| dlrm |" in done.stdout
