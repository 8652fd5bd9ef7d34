"""Seeded random schemas, values, file splits and rank counts, from training to scores."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardrec.trainer.jobs.scoring import predict
from shardrec.trainer.train import train
from tests.support.ranks import run_ranks
from tests.support.runs import make_config, write

VALUES = [
    (pa.int8(), [-128, 0, 1, 127]),
    (pa.int64(), [-(2**63), -1, 0, 2**63 - 1]),
    (pa.uint64(), [0, 2**63, 2**64 - 1]),
    (pa.bool_(), [True, False]),
    (pa.float32(), [0.5, -3e38, float("nan"), float("inf"), 1e-40]),
    (pa.float64(), [1.0, 1e300, -1e300, 0.0]),
    (pa.string(), ["", "0", "00", "é", "a b", "x" * 500]),
    (pa.large_binary(), [b"\xff\xfe", b"", b"\x00"]),
    (pa.dictionary(pa.int8(), pa.string()), ["a", "b"]),
    (pa.list_(pa.int32()), [[], [1, None], [7] * 40]),
    (pa.large_list(pa.string()), [[], [""], ["a", "b"]]),
    (pa.list_(pa.float32()), [[0.5, float("nan")], [1e20, -1.5]]),
]
NAMES = ["a.b", "items", "type", "training", "x y", "名前", "weight", "0", "a/b", 'q"', "$x", "no"]


@pytest.mark.parametrize("seed", range(10))
def test_any_table_trains_and_scores_alike_on_any_ranks(tmp_path, seed):
    random = np.random.default_rng(seed)
    rows, ranks = int(random.choice([2, 7, 50, 400])), int(random.integers(1, 4))
    columns = {"key": np.arange(rows), "label": random.random(rows) < 0.4}
    for name, kind in zip(random.permutation(NAMES), random.permutation(len(VALUES))[: random.integers(1, 9)]):
        arrow, values = VALUES[kind]
        missing = random.random(rows) < random.choice([0, 0.3, 1])
        drawn = [None if gone else values[random.integers(len(values))] for gone in missing]
        columns[str(name)] = pa.array(drawn, arrow)
    table, data = pa.table(columns), tmp_path / "data"
    for number, part in enumerate(np.split(np.arange(rows), np.sort(random.integers(0, rows, 3)))):
        shuffled = table.take(part).select(random.permutation(table.num_columns).tolist())
        write(data / f"{number}.parquet", shuffled, row_group_size=int(random.integers(1, 100)))

    model = str(random.choice(["lr", "fm", "deepfm"]))
    config = make_config(data, tmp_path / "run", data__test=data, model__name=model, train__batch_size=32)
    assert run_ranks(ranks, train, config)[0]["train"]["examples"] == rows
    predict(tmp_path / "run", data, tmp_path / "alone", ["key"])
    run_ranks(2, predict, tmp_path / "run", data, tmp_path / "shared", ["key"])
    alone, shared = (pq.read_table(tmp_path / name).to_pydict() for name in ("alone", "shared"))
    assert alone["key"] == shared["key"] == list(range(rows))
    assert np.isfinite(alone["score"]).all() and shared["score"] == pytest.approx(alone["score"], abs=1e-5)
