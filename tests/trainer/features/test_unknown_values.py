"""Values that training never saw: they do no harm, and scoring says when there are many."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shardrec.launch import api
from shardrec.models.inputs import NUMBERS
from tests.support.logs import click_log, encoded, fitted
from tests.support.runs import write
from tests.support.weights import open_run, trained

ROWS = 2000
FLOATS, TEXTS = pa.list_(pa.float64()), pa.list_(pa.string())
CONSTANTS = {
    # The feature, its value in training, and its values later.
    "null_number": ("number", pa.scalar(None, pa.float64()), [5.0, 50.5, None]),
    "same_number": ("number", 1.5, [5.0, -50.0, None]),
    "null_id": ("id", pa.scalar(None, pa.string()), ["a", "b", None]),
    "same_id": ("id", "a", ["a", "b", None]),
    "same_hashed": ({"type": "id", "encoding": "hash", "rows": 99}, "a", ["a", "b", None]),
    "empty_list": ("ids", pa.scalar([], TEXTS), [["a"], [None], []]),
    "empty_history": ({"type": "history", "table": "item"}, pa.scalar([], TEXTS), [["1"], ["2", "3"], []]),
    "null_vector": ({"type": "vector", "size": 2}, pa.scalar(None, FLOATS), [[5.0, 9.0], [-1.0, 0.0], None]),
    "same_vector": ("vector", pa.scalar([1.0, 0.5], FLOATS), [[5.0, 9.0], [-1.0, 0.0], None]),
}


def test_a_feature_that_training_never_saw_vary_has_no_effect(tmp_path):
    train = click_log(ROWS, **{name: pa.repeat(value, ROWS) for name, (_, value, _) in CONSTANTS.items()})
    features = {"user": "id", "item": "id"} | {name: spec for name, (spec, _, _) in CONSTANTS.items()}
    trained(write(tmp_path / "train.parquet", train), tmp_path / "run", features=features)
    api.export(tmp_path / "run", tmp_path / "export")
    scorer = api.load(tmp_path / "export")
    wanted = scorer.score(train[:3])
    for name, (_, _, later) in CONSTANTS.items():
        changed = train[:3].set_column(train.schema.get_field_index(name), name, [later])
        np.testing.assert_array_equal(scorer.score(changed), wanted, name)


def test_a_column_that_fills_later_is_learned_on_the_next_day(tmp_path):
    values = np.random.default_rng(1).normal(size=ROWS)
    first = click_log(ROWS, x=pa.nulls(ROWS, pa.float64()), kind=pa.nulls(ROWS, pa.string()))
    second = write(tmp_path / "2.parquet", click_log(ROWS, effect=4 * values, x=values, kind=["a", "b"] * (ROWS // 2)))
    trained(write(tmp_path / "1.parquet", first), tmp_path / "first")
    settings = {"start_from": tmp_path / "first", "data__test": second, "train__epochs": 3}
    assert trained(second, tmp_path / "second", **settings)["test"]["auc"] > 0.85
    assert not open_run(tmp_path / "second").fitted.features.is_constant("kind")


def test_a_number_is_never_extrapolated(tmp_path):
    rows = 20_000
    columns = {"time": 1.7e9 + np.arange(rows), "rare": (np.arange(rows) < 3) * 9.0}
    features = fitted(tmp_path, click_log(rows, **columns), features=dict.fromkeys(columns, "number"))
    found = encoded(features, pa.table({"time": [1.7e9 + rows, 1.8e9, 0], "rare": [0, 9.0, 50]}))[NUMBERS]
    np.testing.assert_allclose(found, [[3**0.5, 0], [3**0.5, 0], [-(3**0.5), 0]], atol=0.01)


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """A run, its export, and rows like those that it was trained on."""
    folder = tmp_path_factory.mktemp("scored")
    rows = click_log(ROWS, price=np.linspace(1, 9, ROWS), shop=np.arange(ROWS) % 30, once=np.arange(ROWS) // 1.01)
    hashed = {"type": "id", "encoding": "hash", "rows": 1000}
    features = {"user": "id", "item": "id", "price": "number", "shop": hashed, "once": "id"}
    trained(write(folder / "train.parquet", rows), folder / "run", features=features)
    api.export(folder / "run", folder / "export")
    return folder, rows


CALLS = {
    "evaluate": lambda folder, rows: api.evaluate(folder / "run", rows),
    "predict": lambda folder, rows: api.predict(folder / "run", rows),
    "predict with an export": lambda folder, rows: api.predict(folder / "export", rows),
    "score": lambda folder, rows: api.load(folder / "export").score(rows),
}


@pytest.mark.parametrize("call", CALLS)
def test_scoring_names_the_columns_that_are_mostly_unknown(scored, call, caplog):
    folder, rows = scored
    CALLS[call](folder, rows)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    renamed = {name: np.char.add("sku_", rows[name].to_numpy().astype(str)) for name in ("item", "shop")}
    changed = {"user": pa.nulls(ROWS), "price": pc.multiply(rows["price"], 100)} | renamed
    CALLS[call](folder, pa.table({name: changed.get(name, rows[name]) for name in rows.column_names}))
    assert 'column "item" is unseen in 100% of its ids, such as "sku_' in caplog.text
    assert 'column "shop" is unseen in' in caplog.text
    assert 'column "user" is missing in every row' in caplog.text
    assert 'column "price" is outside the training range' in caplog.text
