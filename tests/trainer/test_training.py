import json
import logging
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shardrec.models.errors import UserError
from shardrec.models.inputs import UNSEEN_ROW
from shardrec.sharding.distributed.ranks import join
from shardrec.sharding.plain.engine import PlainEngine
from shardrec.sharding.shards import WEIGHTS
from shardrec.trainer.config.schema import TrainConfig
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.jobs import debug
from shardrec.trainer.jobs.scoring import evaluate, predict
from shardrec.trainer.run.schedule import rate_factor
from shardrec.trainer.train import train
from tests.support.ranks import run_ranks
from tests.support.runs import begun, make_config, write


@pytest.fixture
def messages():
    lines, handler, logger = [], logging.Handler(), logging.getLogger("shardrec")
    handler.emit = lambda record: lines.append(record.getMessage())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)
    logger.setLevel(level)


def with_splits(clicks, out, **changes):
    return make_config(clicks / "train", out, data__valid=clicks / "valid", data__test=clicks / "test", **changes)


def test_a_run_learns_and_fills_its_folder(clicks, tmp_path):
    metrics = train(with_splits(clicks, tmp_path, train__epochs=3, train__validate_every=10, data__group="C3"))
    assert json.loads((tmp_path / "metrics.json").read_text()) == metrics
    assert metrics["train"]["examples"] == 12_000 and metrics["test"]["auc"] > 0.62 and metrics["test"]["gauc"] > 0.55
    assert evaluate(tmp_path, clicks / "valid") == pytest.approx(metrics["valid"], abs=1e-5)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("valid/auc")] == [10, 16, 20, 30, 32, 40, 48]
    assert {"train/loss", "train/examples_per_second", "train/data_wait"} <= set(events.Tags()["scalars"])


@pytest.mark.parametrize(
    ("ranks", "sizes"), [(1, [90, 100, 110, 1200]), (3, [90, 100, 110, 1200]), (4, [130]), (4, [2])]
)
def test_every_row_is_trained_once_an_epoch(tmp_path, ranks, sizes):
    # With SGD at a tiny constant rate, a row's own weight moves by one step's worth each time the row is trained.
    total = sum(sizes)
    for number, ids in enumerate(np.split(np.arange(total), np.cumsum(sizes)[:-1])):
        write(tmp_path / "data" / f"{number}.parquet", {"row": ids, "label": ids % 2}, row_group_size=256)
    batch = 10 if total > 2 else 4
    config = make_config(
        tmp_path / "data",
        tmp_path / "run",
        features={"row": {"type": "id", "encoding": "direct", "rows": total}},
        model__name="lr",
        tables={"optimizer": "sgd", "lr": 0.01, "regularisation": 0},
        train={"batch_size": batch * 5 if total > 1000 else batch, "epochs": 2, "lr": 1e-12, "warmup": 0, "decay": 0},
    )
    assert run_ranks(ranks, train, config)[0]["train"]["examples"] == 2 * total
    predict(tmp_path / "run", tmp_path / "data", tmp_path / "scores")
    scores = pq.read_table(tmp_path / "scores")["score"].to_numpy().astype(float)
    moves = np.abs(np.log(scores / (1 - scores))) / (0.01 * 0.5 / min(total, config.train.batch_size))
    assert moves == pytest.approx(np.full(total, 2), abs=0.02)


@pytest.mark.parametrize(("ranks", "rows"), [(1, 1), (1, 9), (3, 10)])
def test_batch_norm_takes_any_row_count(tmp_path, ranks, rows):
    data = write(tmp_path / "a.parquet", {"id": np.arange(rows) % 2, "label": np.arange(rows) % 2})
    valid = write(tmp_path / "b.parquet", {"id": np.arange(rows) % 2, "label": 1 - np.arange(rows) % 2})
    config = make_config(data, tmp_path / "run", data__valid=valid, train__batch_size=8)
    metrics = run_ranks(ranks, train, config)[0]
    assert metrics["valid"]["rows"] == rows and np.isfinite(metrics["valid"]["logloss"])


def test_the_seed_decides_the_result(clicks, tmp_path):
    first, again, other = (
        train(with_splits(clicks, tmp_path / name, model__dropout=0.2, train__seed=seed))["test"]
        for name, seed in {"a": 1, "b": 1, "c": 2}.items()
    )
    assert first == again != other


def test_evaluation_changes_nothing_even_when_cut_short(tmp_path):
    seen = write(tmp_path / "train.parquet", {"id": np.arange(100) % 5, "label": np.arange(100) % 2})
    new = write(tmp_path / "valid.parquet", {"id": np.arange(9000) % 9, "label": np.arange(9000) % 2})
    run = begun(make_config(seen, features={"id": {"type": "id", "encoding": "direct", "rows": 9}}), join())
    engine = run.engine
    engine.set_table_rate(1.0)

    def state():
        return [tensor.clone() for tensor in (*(s.tensor for s in engine.shards()), *engine.dense_state().values())]

    before = state()
    cut_short = run.task.evaluator(run.fitted).evaluate(replace(run.inference(), most_steps=2), Dataset([new]))
    assert cut_short["rows"] < run.evaluate([new])["rows"] == 9000
    assert all(map(torch.equal, before, state()))
    assert not next(shard for shard in engine.shards() if shard.part == WEIGHTS).tensor[UNSEEN_ROW].any()


def test_a_row_of_weight_two_counts_as_two_rows(tmp_path):
    ids, labels = np.arange(40) % 7, np.arange(40) % 3 == 0
    copies = np.arange(40) % 3
    weighted = write(tmp_path / "w.parquet", {"id": ids, "label": labels, "w": copies})
    repeated = write(tmp_path / "r.parquet", {"id": ids.repeat(copies), "label": labels.repeat(copies)})
    same = {"model__name": "lr", "train__epochs": 4, "tables__regularisation": 0}
    ours = run_ranks(2, train, make_config(weighted, tmp_path / "a", data__weight="w", data__test=weighted, **same))[0]
    theirs = train(make_config(repeated, tmp_path / "b", data__test=repeated, **same))
    assert ours["test"]["logloss"] == pytest.approx(theirs["test"]["logloss"], abs=1e-4)


@pytest.mark.parametrize("patience", [None, 2])
def test_overfitting_stops_the_run_and_the_best_checkpoint_is_kept(tmp_path, messages, patience):
    random = np.random.default_rng(0)
    for split in ("train", "valid"):
        kind = np.arange(2000) % 2
        columns = {
            "kind": kind,
            "noise": np.arange(2000) // 2 + kind * 1000,
            "label": random.random(2000) < 0.3 + 0.4 * kind,
        }
        write(tmp_path / f"{split}.parquet", columns)
    config = make_config(
        tmp_path / "train.parquet",
        tmp_path / "run",
        data__valid=tmp_path / "valid.parquet",
        features={"kind": "id", "noise": {"type": "id", "min_count": 1}},
        model__name="lr",
        tables={"lr": 0.3, "regularisation": 0},
        train={"epochs": 30, "patience": patience, "monitor": "logloss"},
    )
    metrics = train(config)
    assert metrics["train"]["best_step"] < metrics["train"]["steps"] < 10 * 8
    assert evaluate(tmp_path / "run", tmp_path / "valid.parquet") == pytest.approx(metrics["valid"], abs=1e-5)
    assert any("stopping early" in line for line in messages)


def test_a_loss_that_is_not_finite_leaves_no_bad_checkpoint(clicks, tmp_path):
    tables = {"optimizer": "sgd", "lr": 1e12}
    with pytest.raises(UserError, match="no longer finite"):
        train(make_config(clicks / "train", tmp_path, model__name="fm", tables=tables, checkpoint__every_steps=1))
    (kept,) = tmp_path.glob("checkpoints/*/COMPLETE")
    from safetensors.torch import load_file

    assert all(t.isfinite().all() for path in kept.parent.glob("*.safetensors") for t in load_file(path).values())


def test_a_run_that_learns_nothing_says_so(clicks, tmp_path, messages):
    train(with_splits(clicks, tmp_path / "good", model__name="lr", train__epochs=2))
    assert not any("no better than a constant" in line for line in messages)
    random = np.random.default_rng(0)
    noise = [
        write(tmp_path / f"{n}.parquet", {"id": random.integers(0, 50, 900), "label": random.random(900) < 0.3})
        for n in "ab"
    ]
    train(make_config(noise[0], tmp_path / "bad", data__valid=noise[1], model__name="lr"))
    assert any("no better than a constant" in line for line in messages)


def test_rates_rise_hold_and_fall():
    factors = [rate_factor(step, 100, TrainConfig(warmup=0.1, decay=0.3)) for step in range(100)]
    assert (np.diff(factors[:11]) > 0).all() and set(factors[10:70]) == {1} and (np.diff(factors[69:]) < 0).all()
    assert 0 < factors[0] < 0.1 and 0 < factors[-1] < 0.05


def test_debug_clips_and_accumulates_as_the_real_run_does(clicks, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    settings = {"train__max_steps": 4, "train__micro_batches": 2, "train__clip_norm": 1e-12, "tables__backend": "plain"}
    config = make_config(clicks / "train", tmp_path / "real", **settings)
    assert debug.debug(config)["train"]["loss"] == pytest.approx(train(config)["train"]["loss"], rel=1e-5)


def test_debug_folds_huge_tables_and_leaves_out_alone(clicks, tmp_path, messages, monkeypatch):
    monkeypatch.setattr(debug, "_MOST_TABLE_BYTES", 1 << 20)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    seen, update = [], PlainEngine._update

    def spy(engine, *arguments):
        update(engine, *arguments)
        seen.append((torch.is_anomaly_enabled(), engine.network.bf16, bool(engine.weights["C2"].grad.to_dense().any())))

    monkeypatch.setattr(PlainEngine, "_update", spy)
    features = {"C1": {"type": "id", "encoding": "hash", "rows": 10**11}, "C2": "id"}
    config = with_splits(clicks, tmp_path / "real", features=features, train__epochs=9, train__precision="auto")
    assert debug.debug(config)["train"]["steps"] == debug.STEPS
    assert set(seen) == {(True, False, True)} and not (tmp_path / "real").exists()
    assert any('"C1" is folded' in line for line in messages) and any(
        "First batch: 256 rows" in line for line in messages
    )
