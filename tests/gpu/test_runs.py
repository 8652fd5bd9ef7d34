"""Whole runs of the sequence, retrieval and graph models on every GPU of this machine. `make test-gpu` runs them.

`make test-system` runs the same tests on two CPU ranks, which keeps them working where there is no GPU.
"""

import os
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from shardrec.launch.local import on_ranks
from shardrec.trainer.preemption import Preempted
from shardrec.trainer.retrieval.retrieve import retrieve
from shardrec.trainer.retrieval.vectors import vectors
from shardrec.trainer.scoring import evaluate
from shardrec.trainer.train import train
from tests.support.ranks import run_ranks
from tests.support.resuming import after_step, latest, tables
from tests.support.runs import make_config, write
from tests.support.tastes import ITEM_MODELS, config_of, read_vectors, write_all

GPUS = torch.cuda.device_count()
ON_GPUS = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
pytestmark = pytest.mark.parametrize(
    "ranks", [pytest.param(min(GPUS, 4), id="gpu", marks=ON_GPUS), pytest.param(2, id="cpu", marks=pytest.mark.system)]
)

SEQUENCE_MODELS = ("din", "dien")
MODELS = (*SEQUENCE_MODELS, "youtube_dnn", *ITEM_MODELS)
NO_DRAWS = {"dien": {"model__auxiliary": 0}, "youtube_dnn": {"model__dropout": 0}}
"""A GPU's random numbers are not the CPU's."""
SHORT = {"train__max_steps": 11, "checkpoint__every_steps": 4}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("tastes"))


def configured(name, data, out, **changes):
    changes["tables__backend"] = "sharded"
    if name not in SEQUENCE_MODELS:
        return config_of(name, data, out / name, **changes)
    usual = {"data__valid": data / "later.parquet", "data__ignore": "user", "train__batch_size": 101}
    return make_config(data / "watches.parquet", out / name, model__name=name, train__epochs=3, **usual | changes)


def train_each(configs):
    return [train(config) for config in configs]


def stop_and_resume_each(configs):
    for config in configs:
        with after_step(6, lambda _: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(Preempted):
            train(config)
        train(config)


def assert_close_tables(run, reference):
    """A GPU adds in no fixed order, and Adam magnifies that wherever a gradient is near zero."""
    found, expected = (tables(latest(folder)) for folder in (run, reference))
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert (found[key] - values).norm() <= 0.02 * values.norm(), key


def test_training_changes_the_tables_as_on_the_cpu(ranks, data, tmp_path, monkeypatch, subtests):
    def configs(out):
        return [configured(name, data, out, **SHORT | NO_DRAWS.get(name, {})) for name in MODELS]

    found = on_ranks(ranks, train_each, configs(tmp_path / "found"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    expected = run_ranks(ranks, train_each, configs(tmp_path / "cpu"))[0]
    for name, ours, theirs in zip(MODELS, found, expected):
        with subtests.test(name):
            assert ours["train"]["loss"] == pytest.approx(theirs["train"]["loss"], rel=2e-3)
            assert_close_tables(tmp_path / "found" / name, tmp_path / "cpu" / name)


def test_a_stopped_run_goes_on_as_an_unbroken_one(ranks, data, tmp_path, subtests):
    for job in (train_each, stop_and_resume_each):
        on_ranks(ranks, job, [configured(name, data, tmp_path / job.__name__, **SHORT) for name in MODELS])
    for name in MODELS:
        with subtests.test(name):
            assert_close_tables(tmp_path / "stop_and_resume_each" / name, tmp_path / "train_each" / name)


def search_each(runs, queries):
    for run in runs:
        vectors(run, run / "items.parquet")
        for search in ("exact", "faiss"):
            retrieve(run, queries[run.name], run / f"{search}.parquet", 5, "seed", "seed", search=search)


def test_every_model_learns_in_the_default_precision_and_finds_the_nearest_items(ranks, data, tmp_path, subtests):
    trained = on_ranks(
        ranks, train_each, [configured(name, data, tmp_path, train__precision="auto") for name in MODELS]
    )
    numbers, texts = [0, 31, 62, 93, 124], ["i0", "i7", "i41", "i82"]
    queries = dict.fromkeys(ITEM_MODELS, write(tmp_path / "numbers.parquet", {"seed": numbers}))
    queries["youtube_dnn"] = write(tmp_path / "texts.parquet", {"seed": texts})
    on_ranks(ranks, search_each, [tmp_path / name for name in queries], queries)

    for name, metrics in zip(MODELS, trained):
        with subtests.test(name):
            metric, least = ("hr@20", 0.5) if name == "youtube_dnn" else ("auc", 0.85)
            assert metrics["valid"][metric] > least
            alone = evaluate(tmp_path / name, data / ("hidden.parquet" if name in ITEM_MODELS else "later.parquet"))
            assert alone[metric] == pytest.approx(metrics["valid"][metric], abs=5e-3)
            if name in queries:
                assert_nearest(tmp_path / name)


def assert_nearest(run):
    items = read_vectors(run / "items.parquet")
    for exact, indexed in zip(*(pq.read_table(run / f"{way}.parquet").to_pylist() for way in ("exact", "faiss"))):
        scores = {item: vector @ items[exact["seed"]] for item, vector in items.items() if item != exact["seed"]}
        np.testing.assert_allclose(exact["scores"], sorted(scores.values())[:-6:-1], atol=1e-5)
        for row in (exact, indexed):
            assert row["items"] and row["scores"] == pytest.approx([scores[item] for item in row["items"]], abs=1e-5)
