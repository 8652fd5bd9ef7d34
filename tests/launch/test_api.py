"""The Python calls, with Arrow tables and pandas and Polars frames."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardrec.launch import api
from shardrec.trainer.run.folder import RunFolder

QUICK = {"model": {"name": "fm", "width": 4}, "tables.backend": "plain", "train.epochs": 1}


def as_pandas(table):
    return table.to_pandas().astype({"C3": "category"}).set_axis(np.arange(len(table))[::-1] ** 2)


def as_polars(table):
    return pl.from_arrow(table).with_columns(pl.col("C3").cast(pl.Categorical))


@pytest.fixture(scope="module")
def from_files(clicks, tmp_path_factory):
    out = tmp_path_factory.mktemp("api") / "run"
    return out, api.train(f"data.train={clicks / 'train'}", QUICK, valid=clicks / "valid", out=out)


@pytest.mark.parametrize("frame", [lambda table: table, pa.Table.to_reader, as_pandas, as_polars])
def test_a_frame_gives_what_its_file_gives(clicks, from_files, tmp_path, frame):
    run, expected = from_files
    train, valid = (pq.read_table(clicks / name) for name in ("train", "valid"))
    features = {"features": RunFolder(run).config().model_dump(exclude_none=True)["features"]}
    metrics = api.train(QUICK, features, train=frame(train), valid=frame(valid), out=tmp_path / "run")
    assert metrics["valid"] == expected["valid"]
    assert api.evaluate(run, frame(valid)) == pytest.approx(expected["valid"], abs=1e-6)
    scored = api.predict(run, [frame(valid[:400]), frame(valid[400:])], keep=["C1"])
    assert scored["C1"].to_pylist() == valid["C1"].to_pylist()
    assert scored["score"].to_numpy() == pytest.approx(api.predict(run, clicks / "valid")["score"].to_numpy(), abs=1e-6)


def test_the_same_frame_resumes_and_another_is_refused(clicks, tmp_path):
    rows = pq.read_table(clicks / "valid")
    first = api.train(QUICK, train=rows, out=tmp_path)
    assert (
        api.train(QUICK, {"train.epochs": 2}, train=rows, out=tmp_path)["train"]["steps"] == 2 * first["train"]["steps"]
    )
    with pytest.raises(api.UserError, match="another config"):
        api.train(QUICK, train=rows[1:], out=tmp_path)


def test_an_export_scores_a_frame(clicks, from_files, tmp_path):
    rows = pd.read_parquet(clicks / "test")
    assert api.export(from_files[0], tmp_path / "export") > 0
    expected = api.predict(from_files[0], rows)["score"].to_numpy()
    assert api.load(tmp_path / "export").score(rows) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": np.zeros((3, 2))}, "not a ndarray"),
        ({"train": pd.DataFrame({"mixed": [1, "a"], "label": [0, 1]})}, "mixed"),
        ({"train": "x", "epochs": 3}, '"epochs" is not train'),
        ({}, "data.train is not set"),
    ],
)
def test_mistakes(tmp_path, arguments, message):
    with pytest.raises(api.UserError, match=message):
        api.train(out=tmp_path / "run", **arguments)
    assert not list(tmp_path.iterdir())


def test_no_frame_is_stored_in_a_folder_of_other_things(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(api.UserError, match="is in use"):
        api.train(train=pa.table({"a": [1], "label": [1]}), out=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


def test_importing_it_loads_no_heavy_library():
    code = "import sys, shardrec.launch.api; print({'torch', 'pyarrow', 'optuna'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
