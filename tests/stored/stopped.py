"""Stores a tiny run of each family, stopped in mid-epoch, with what it scored and how it went on.

`python -m tests.stored.stopped 0.1.0` makes the folder `stopped-0.1.0`, and must be run with that release's code.
"""

import contextlib
import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardrec.launch import api
from shardrec.models.inputs import WEIGHT
from shardrec.trainer.config.loading import load_config
from shardrec.trainer.jobs.retrieve import retrieve
from shardrec.trainer.loop import Hooks
from shardrec.trainer.run.preemption import Preempted
from shardrec.trainer.train import train
from tests.stored.make import HERE
from tests.support.resuming import after_step
from tests.support.runs import make_config

ITEMS = 12
LINES = 520
"""A row's number is in two features, `page` and `line`, so a batch says which rows it holds."""


def examples(count, seed, period=None):
    """Users take items of their own parity, and click on them. Rows that repeat with a `period` make a small file."""
    random, size = np.random.default_rng(seed), period or count
    user, item = random.integers(10, size=size), random.integers(ITEMS, size=size)
    price = random.integers(1, 40, size=size).astype(np.float32)
    columns = {
        "label": (random.random(size) < 0.1 + 0.6 * (user % 2 == item % 2) + price / 200).astype(np.int8),
        "user": user,
        "item": item,
        "price": price,
        "weight": random.choice([0.5, 1, 4], size),
        "seen": [2 * random.integers(ITEMS // 2, size=random.integers(4)) + taste % 2 for taste in user],
    }
    numbers = np.arange(count)
    table = pa.table(columns).take(numbers % size)
    return table.append_column("page", [numbers // LINES]).append_column("line", [numbers % LINES])


def with_long_histories(table, length):
    seen = [np.concatenate([np.zeros(length, np.int8), last]).astype(np.int8) for last in table["seen"].to_pylist()]
    return table.drop_columns("seen").append_column("seen", pa.array(seen))


def families():
    """Each one's rows, their number in a row group, the step to stop at, its features and its other settings.

    The first two fill more than one shuffle window: one with many rows, and one with long rows.
    """
    history = {"item": "id", "seen": {"type": "history", "table": "item", "max_length": 3}}
    yield (
        "deepfm",
        examples(LINES * LINES, 0, period=LINES).drop_columns("seen"),
        50_000,
        9,
        {"user": "id", "item": "id", "price": {"type": "number", "buckets": 4}},
        {
            "model__name": "deepfm",
            "train__batch_size": 8192,
            "train__lr": 0.01,
            "tables__lr": 0.02,
            "data__weight": "weight",
            "negatives__keep": 0.5,
        },
    )
    yield (
        "din",
        with_long_histories(examples(400, 1), 43_000),
        70,
        4,
        history | {"user": "id"},
        {"model__name": "din"},
    )
    yield (
        "youtube_dnn",
        examples(800, 2),
        150,
        4,
        history | {"user": "id"},
        {"model__name": "youtube_dnn", "model__negatives": 6},
    )
    yield (
        "zero_collision",
        examples(400, 3),
        70,
        4,
        {"user": {"type": "id", "encoding": "zero_collision", "rows": 8}, "item": "id"},
        {"model__name": "deepfm"},
    )


def recorded(*config):
    """Trains, and gives the metrics, the steps and their losses."""
    steps, losses = [], []

    def record(_, step, result):
        steps.append(step)
        losses.append(float(result.losses["loss"].total) / float(result.losses["loss"].weight))

    return train(load_config(*config), hooks=Hooks(after_step=record)), steps, losses


def row_numbers(steps):
    """Of the rows that each step trains on. One of zero weight only fills its step up."""
    counted = [step.rows.take(np.flatnonzero(step.rows.columns.get(WEIGHT, np.ones(len(step.rows))))) for step in steps]
    return [rows["page"].astype(np.int64) * LINES + rows["line"] for rows in counted]


def digest(rows):
    """Of which rows there are, and how often, in any order."""
    return hashlib.sha256(np.sort(np.concatenate(rows)).astype("<i8").tobytes()).hexdigest()


def scores(family):
    """Of the run in the current folder. A retrieval model gives each query's score for each item."""
    if family != "youtube_dnn":
        return api.predict("run", "queries.parquet")["score"].to_pylist()
    with tempfile.TemporaryDirectory() as scratch:
        retrieve("run", "queries.parquet", f"{scratch}/found.parquet", ITEMS, with_history=True)
        found = pq.read_table(f"{scratch}/found.parquet").to_pylist()
    return [score for row in found for _, score in sorted(zip(row["items"], row["scores"]))]


def store(family, table, group, stop, features, settings):
    options = {"compression": "zstd", "compression_level": 19, "write_statistics": False, "store_schema": False}
    pq.write_table(table, "train.parquet", row_group_size=group, **options)
    pq.write_table(examples(8, 9), "queries.parquet", **options)
    numbers = {"page": -(-len(table) // LINES), "line": min(len(table), LINES)}
    features |= {name: {"type": "id", "encoding": "direct", "rows": rows} for name, rows in numbers.items()}
    usual = {"model__width": 3, "model__hidden": [4], "train__batch_size": 32, "train__lr": 0.05, "tables__lr": 0.1}
    config = make_config(
        f"{HERE}/train.parquet", f"{HERE}/run", features=features, checkpoint__every_steps=stop, **usual | settings
    )
    with pytest.raises(Preempted):
        train(config, hooks=after_step(stop, lambda loop: setattr(loop.preemption, "requested", True)))
    shutil.rmtree("run/tensorboard")  # These two describe the machine.
    Path("run/plan.txt").unlink()
    expected = {"scores": scores(family)}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(shutil.copytree(".", f"{scratch}/copy")):
        _, after, losses = recorded("run/config.yaml")
        shutil.rmtree("run")
        unbroken = row_numbers(recorded(config)[1])
    assert digest(row_numbers(after)) == digest(unbroken[stop:])
    expected |= {"rows": digest(row_numbers(after)), "losses": losses}
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for family, *rest in families():
        folder = Path(__file__).parent / f"stopped-{sys.argv[1]}" / family
        folder.mkdir(parents=True)
        with contextlib.chdir(folder):
            store(family, *rest)
