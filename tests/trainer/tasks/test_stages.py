"""fnn and neumf train the models that they start from."""

import gc

import numpy as np
import pytest

from shardrec.models.errors import UserError
from shardrec.trainer.config.loading import override
from shardrec.trainer.train import train
from tests.support.ranks import run_ranks
from tests.support.resuming import after_step
from tests.support.runs import make_config
from tests.support.weights import STILL, open_run, stored_table, trained

NEUMF = {"name": "neumf", "user": "C1", "item": "C2", "width": 3, "mlp_width": 6}


def test_fnn_starts_from_its_fm(tmp_path, clicks):
    trained(clicks / "train", tmp_path, model={"name": "fnn", "hidden": [8]}, **STILL)
    fm, fnn = open_run(tmp_path / "stages/fm"), open_run(tmp_path)
    assert fm.fitted.config.tables.lr > 1e-3
    for table in fnn.tables:
        np.testing.assert_allclose(
            stored_table(tmp_path, table), stored_table(tmp_path / "stages/fm", table), atol=1e-20
        )
    assert fnn.checkpoint.dense()["model.bias"] == fm.checkpoint.dense()["model.bias"] != 0


def test_neumf_starts_from_both_halves_on_two_ranks(tmp_path, clicks):
    trained(clicks / "train", tmp_path, 2, model=NEUMF, tables__placement={"*": "row_wise"}, **STILL)
    for table in ("C1", "C2"):
        gmf, mlp = (stored_table(tmp_path / "stages" / stage, table) for stage in ("gmf", "ncf_mlp"))
        wanted = np.hstack([gmf[:, :3], mlp[:, :6]])
        np.testing.assert_allclose(stored_table(tmp_path, table)[:, :9], wanted, atol=1e-20)
    h = [open_run(run).checkpoint.dense()["model.h"] for run in (tmp_path, tmp_path / "stages/gmf")]
    np.testing.assert_allclose(h[0], h[1] / 2)


def kernels_after_the_stages(config):
    counts = []

    def count(_):
        counts.append(sum(type(one).__name__.startswith("SplitTableBatched") for one in gc.get_objects()))

    gc.disable()
    train(config, hooks=after_step(1, count))
    return counts


def test_the_stages_give_their_memory_back(tmp_path, clicks):
    config = make_config(clicks / "train", tmp_path, model=NEUMF, tables__backend="sharded", train__max_steps=1)
    assert run_ranks(1, kernels_after_the_stages, config) == [[1]]  # The final model's own.


def test_a_job_that_stops_within_a_stage_resumes_there(tmp_path, clicks):
    settings = {"model": NEUMF, "tables__backend": "plain", "train__decay": 0, "train__warmup": 0}
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train(make_config(clicks / "train", whole, **settings))
    resumed.mkdir()
    (resumed / ".shardrec").touch()
    for stage, steps in (("gmf", None), ("ncf_mlp", 5)):
        changes = {"out": str(resumed / "stages" / stage), "train.max_steps": steps}
        changes |= dict.fromkeys(["train.lr", "tables.lr", "tables.regularisation"])
        train(override(open_run(whole / "stages" / stage).fitted.config.given, changes))
    finished = {path: path.stat().st_mtime_ns for path in (resumed / "stages/gmf/checkpoints").rglob("*")}
    train(make_config(clicks / "train", resumed, **settings))
    assert finished == {path: path.stat().st_mtime_ns for path in (resumed / "stages/gmf/checkpoints").rglob("*")}
    np.testing.assert_array_equal(stored_table(resumed, "C1"), stored_table(whole, "C1"))


def test_pretraining_can_be_switched_off(tmp_path, clicks):
    trained(clicks / "train", tmp_path, model=NEUMF | {"pretrain": False}, train__max_steps=1)
    assert not (tmp_path / "stages").exists()
    assert list(open_run(tmp_path).fitted.features.specs) == ["C1", "C2"]
    with pytest.raises(UserError, match="has no effect"):
        make_config(clicks, model=NEUMF | {"pretrain": False, "pretraining": {"epochs": 2}})
