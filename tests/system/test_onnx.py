"""ONNX Runtime against the trainer, from raw values. Tracing takes seconds for each model."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pytest
import torch

from shardrec.models.errors import UserError
from shardrec.models.fields import FieldModel
from shardrec.models.options import FieldOptions
from shardrec.trainer.export.onnx_inputs import onnx_feeds
from shardrec.trainer.export.scorer import Scorer
from shardrec.trainer.jobs.export import export
from tests.support.exports import FEATURES, RANKING_MODELS, events, requests, trained, trainers_scores

pytestmark = pytest.mark.system


def onnx_scores(folder, tables):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    features = Scorer(folder).features
    return [session.run(None, onnx_feeds(features, table))[0] for table in tables]


def assert_scores_as_the_trainer(run):
    export(run, run.parent / "export", onnx=True)
    for found, wanted in zip(onnx_scores(run.parent / "export", requests()), trainers_scores(run, requests())):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize("model", RANKING_MODELS)
def test_every_ranking_model_scores_alike_in_onnx_runtime(model, tmp_path):
    run = trained(tmp_path, model)
    assert_scores_as_the_trainer(run)


@pytest.mark.parametrize("evolution", ["agru", "aigru"])
def test_diens_other_gates(evolution, tmp_path):
    run = trained(tmp_path, "dien", FEATURES, model__evolution=evolution)
    assert_scores_as_the_trainer(run)


def test_int8_and_ratings_in_a_moved_folder(tmp_path):
    run = trained(tmp_path, "fm", FEATURES, train__objective="squared_error", tables__regularisation=0)
    export(run, tmp_path / "export", int8=True, onnx=True)
    moved = shutil.move(tmp_path / "export", tmp_path / "moved")
    onnx.checker.check_model(moved / "model.onnx", full_check=True)
    assert b".py" not in (moved / "model.onnx").read_bytes()
    for found, table in zip(onnx_scores(moved, requests()), requests()):
        np.testing.assert_allclose(found, Scorer(moved).score(table), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "features", [{"score": {"type": "number", "column": "age", "encoding": "scaled"}}, {"tags": "ids"}]
)
def test_a_model_of_one_feature(features, tmp_path):
    run = trained(tmp_path, "lr", features)
    assert_scores_as_the_trainer(run)


@pytest.mark.parametrize("hour", [-1, 24, 2**63 - 1])
def test_an_id_outside_a_direct_table_is_an_error(hour, direct):
    with pytest.raises(Exception, match="out of data bounds"):
        onnx_scores(direct, [pa.table({"hour": [hour]})])


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    folder = tmp_path_factory.mktemp("direct")
    run = trained(folder, "lr", {"hour": {"type": "id", "encoding": "direct", "rows": 24}})
    export(run, folder / "export", onnx=True)
    return folder / "export"


class Branching(FieldModel):
    def __init__(self, schema, options: FieldOptions):
        super().__init__(schema, options.width, linear=True)

    def forward(self, x):
        return x.linear + (1.0 if x.linear.shape[0] == 1 else 0.0)


class Opaque(Branching):
    def forward(self, x):
        return x.linear + torch.from_numpy(np.sort(x.vectors.detach().numpy()[:, 0])[:, 0])


@pytest.mark.parametrize("model", ["Branching", "Opaque"])
def test_a_model_that_does_not_trace_truly_is_refused(model, tmp_path):
    run = trained(tmp_path, f"{__name__}:{model}", FEATURES)
    with pytest.raises(UserError, match=f"{model} has no ONNX form"):
        export(run, tmp_path / "exports" / "first", onnx=True)
    assert not list((tmp_path / "exports").iterdir())
    export(run, tmp_path / "exports" / "first")
    assert len(Scorer(tmp_path / "exports" / "first").score(events(3))) == 3
