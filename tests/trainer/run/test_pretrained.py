"""Tables that start from a file of vectors or from another run."""

import numpy as np
import pyarrow as pa
import pytest

from shardrec.models.errors import UserError
from shardrec.trainer.jobs.scoring import evaluate
from tests.support.runs import make_config, write
from tests.support.weights import STILL, open_run, stored_table, trained

WIDTH = 5
VECTORS = np.random.default_rng(0).normal(size=(300, WIDTH)).astype(np.float32)


def log(path, items, seed=0):
    """The label follows from the item's first number."""
    shops = np.random.default_rng(seed).integers(5, size=len(items))
    return write(path, {"item": items, "shop": shops, "label": VECTORS[items % 300, 0] > 0})


@pytest.fixture
def data(tmp_path):
    return log(tmp_path / "train.parquet", np.random.default_rng(1).choice([*range(150), 1000, 1001], 3000))


@pytest.fixture
def vectors(tmp_path):
    """Shuffled, over two files, with the ids as text in one of them."""
    first, second = np.split(np.random.default_rng(2).permutation(300), [110])
    write(tmp_path / "vectors/a.parquet", {"id": first.astype(str), "vector": list(VECTORS[first])}, row_group_size=25)
    write(tmp_path / "vectors/b.parquet", {"id": second, "vector": VECTORS[second].tolist()})
    return str(tmp_path / "vectors")


def features(start, **settings):
    return {"item": {"type": "id", "start": str(start), **settings}, "shop": "id"}


def vectors_of(run, ids, table="item"):
    return stored_table(run, table)[open_run(run).fitted.features.spaces[table].rows_of(np.asarray(ids))]


@pytest.mark.parametrize(("ranks", "optimizer"), [(1, "adam"), (2, "rowwise_adagrad")])
def test_a_frozen_table_is_unchanged_bit_for_bit(tmp_path, data, vectors, ranks, optimizer):
    absent = log(tmp_path / "absent.parquet", np.arange(150, 300))
    run, placement = tmp_path / "run", {"tables__placement": {"*": "row_wise"}} if ranks > 1 else {}
    settings = {"features": features(vectors, frozen=True), "tables__optimizer": optimizer, "train__lr": 0.02}
    metrics = trained(data, run, ranks, data__test=absent, train__epochs=3, **settings, **placement)
    assert vectors_of(run, range(300))[:, :WIDTH].tobytes() == VECTORS.tobytes()
    assert not vectors_of(run, [1000]).any()
    assert metrics["test"]["auc"] > 0.95


def test_a_trainable_table_moves_the_ids_that_it_sees_and_adds_new_ones(tmp_path, data, vectors):
    trained(data, tmp_path / "run", features=features(vectors), tables__regularisation=10.0)
    found = vectors_of(tmp_path / "run", [*range(300), 1000, 1001])[:, :WIDTH]
    assert (found[:150] != VECTORS[:150]).any(axis=1).all()
    assert abs((found[:150] * VECTORS[:150]).sum() / np.square(VECTORS[:150]).sum() - 1) < 0.02  # No decay.
    np.testing.assert_array_equal(found[150:300], VECTORS[150:])
    assert open_run(tmp_path / "run").fitted.features.spaces["item"].size == 302


def test_a_run_needs_its_source_no_longer(tmp_path, data, vectors):
    settings = {"features": features(vectors, frozen=True), "data__test": data}
    trained(data, tmp_path / "run", **settings)
    (tmp_path / "vectors").rename(tmp_path / "gone")
    metrics = trained(data, tmp_path / "run", train__epochs=2, **settings)
    assert metrics["train"]["examples"] == 6000
    assert evaluate(tmp_path / "run", data)["logloss"] == pytest.approx(metrics["test"]["logloss"])


@pytest.mark.parametrize("table", [{}, {"encoding": "hash", "rows": 1000}])
def test_a_table_of_another_run_is_matched_by_id(tmp_path, data, table):
    source = {"product": {"type": "id", "column": "item", **table}, "shop": "id"}
    trained(data, tmp_path / "fm", model={"name": "fm", "width": 6}, features=source)
    other = log(tmp_path / "other.parquet", np.repeat(np.arange(200, 100, -1), 3))
    ours = features(tmp_path / "fm", start_table="product")
    trained(other, tmp_path / "run", 2, features=ours, tables__placement={"*": "row_wise"}, **STILL)
    found = vectors_of(tmp_path / "run", range(150))
    np.testing.assert_allclose(found[:, :6], vectors_of(tmp_path / "fm", range(150), "product")[:, :6], atol=1e-20)
    assert not found[:, 6:].any()


@pytest.mark.parametrize(
    ("ids", "values", "settings", "message"),
    [
        (["7", "x", "7"], [[1.0]] * 3, {}, 'the id "7" has more than one vector'),
        ([1, None], [[1.0]] * 2, {}, r'"id" holds null \(row 2\)'),
        ([1, 2], [[1.0], [1.0, 2.0]], {}, r"holds 2 numbers \(row 2\); its first vector has 1"),
        ([1, 2], [[1.0], [float("nan")]], {}, r"\(row 2\); a vector must be finite"),
        ([1], pa.array([[]], pa.list_(pa.float32())), {}, "the first vector holds 0 numbers"),
        ([1], [[1.0]], {"width": 4}, "has the width 4, and .* has 1"),
        ([1], [[1.0]], {"start_table": "item"}, "needs a run"),
    ],
)
def test_bad_vectors_are_refused(tmp_path, data, ids, values, settings, message):
    start = write(tmp_path / "bad.parquet", {"id": ids, "vector": values})
    with pytest.raises(UserError, match=message):
        trained(data, tmp_path / "run", features=features(start, **settings))


def test_settings_that_cannot_take_effect_are_refused(data):
    with pytest.raises(UserError, match='need "start"'):
        make_config(data, features={"item": {"type": "id", "frozen": True}})
    with pytest.raises(UserError, match="takes its ids from there"):
        make_config(data, features=features("vectors", encoding="hash", rows=10))
