import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from benchmarks import sequence_tasks
from shardrec.trainer.config.loading import load_config
from shardrec.trainer.train import train
from tests.models.sequence.test_layers import assert_equal_with_gradients
from tests.models.sequence.test_models import build, inputs_of, random_rows
from tests.support.ranks import run_ranks
from tests.support.runs import write

pytestmark = pytest.mark.system

EXAMPLES = Path(__file__).parents[2] / "examples" / "beauty"
PEAK_OF_A_RUN = """
import re, sys
from shardrec.trainer.sequences.build import sequences
rows = sequences(sys.argv[1], sys.argv[2], side="cate", max_length=10, memory=256)
print(sum(rows.values()), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.parametrize(("task", "better", "worse"), [("related", "din", "dnn"), ("recent", "dien", "din")])
def test_each_model_wins_where_it_should(tmp_path, task, better, worse):
    high, low = (run_ranks(1, sequence_tasks.auc, task, model, tmp_path)[0] for model in (better, worse))
    assert high > max(0.9, low + 0.1)


@pytest.mark.parametrize("name", ["din", "dien"])
def test_the_beauty_examples_reach_their_target(public_data, tmp_path, name):
    splits = [f"data.{split}={public_data}/beauty/{split}" for split in ("train", "valid", "test")]
    config = load_config(EXAMPLES / f"{name}.yaml", *splits, f"out={tmp_path}/run")
    assert run_ranks(1, train, config)[0]["test"]["auc"] >= 0.78


def test_beauty_is_prepared_as_published(public_data, tmp_path):
    runpy.run_path(str(EXAMPLES / "prepare.py"))["prepare"](public_data / "beauty/raw", tmp_path / "out")
    for split in ("valid", "test"):
        tables = (
            pq.read_table(f / split, filters=[("label", "=", 1)]) for f in (tmp_path / "out", public_data / "beauty")
        )
        ours, theirs = (table.sort_by("user").to_pylist() for table in tables)
        assert ours == theirs


def test_a_long_log_takes_little_more_memory_than_a_short_one(tmp_path):
    def peak_megabytes(events):
        random = np.random.default_rng(0)
        item = random.integers(0, 100_000, events)
        # A tenth of the events are one user's.
        user = random.integers(0, events // 20, events) * (random.random(events) > 0.1)
        log = write(
            tmp_path / f"{events}.parquet",
            {"user": user, "item": item, "cate": item % 99, "time": random.permutation(events)},
        )
        command = [sys.executable, "-c", PEAK_OF_A_RUN, log, tmp_path / str(events)]
        rows, peak = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
        assert rows == 2 * (events - len(np.unique(user)))
        return peak / 1024

    assert peak_megabytes(4_000_000) < peak_megabytes(1_000_000) + 130


@pytest.mark.parametrize("name", ["din", "dien"])
def test_tracing_for_a_compiler_changes_nothing_and_comes_to_an_end(name):
    torch.compiler.reset()
    graphs, counts = [], []
    model = build(name=name)[0]
    compiled = torch.compile(model.run, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for longest in (5, 9, 14, 20):
        rows = random_rows({"clicks": [longest, 0, 2, 1, 3, 0], "buys": [1, 2 * longest, 0, 4, 1, 1]})
        fast, slow = (run(inputs_of(model, rows)).value for run in (compiled, model.run))
        assert_equal_with_gradients(fast, slow, [*model.parameters(), *rows["hist_item"]])
        counts.append(len(graphs))
    assert 0 < counts[-2] == counts[-1]
