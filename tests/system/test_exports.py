"""Exports of a real model, and on a real S3 server."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from shardrec.models.errors import UserError
from shardrec.trainer.export.scorer import Scorer
from shardrec.trainer.io.storage import Location
from shardrec.trainer.jobs.export import export
from shardrec.trainer.jobs.scoring import predict
from shardrec.trainer.train import train
from tests.support.exports import events, trained, trainers_scores
from tests.support.ranks import run_ranks
from tests.support.runs import make_config, write
from tests.system.hosts import on_host, s3_host

pytestmark = pytest.mark.system

BUCKET = "s3://bucket/{}?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:8333"


def auc(scores, labels):
    negatives = np.sort(scores[labels == 0])
    below = [np.searchsorted(negatives, scores[labels == 1], side).mean() for side in ("left", "right")]
    return np.mean(below) / len(negatives)


@pytest.mark.parametrize("model", ["deepfm", "fm"])
def test_int8_costs_under_a_thousandth_of_auc_on_frappe(model, public_data, tmp_path):
    frappe = public_data / "frappe"
    defaults = {"train__epochs": None, "train__precision": "auto"}
    train(make_config(frappe / "train", tmp_path / "run", data__valid=frappe / "valid", model__name=model, **defaults))
    test, found = pq.read_table(frappe / "test"), {}
    for name in ("fp32", "int8"):
        export(tmp_path / "run", tmp_path / name, int8=name == "int8")
        found[name] = auc(Scorer(tmp_path / name).score(test), test["label"].to_numpy())
        print(
            f"{model} {name}: AUC {found[name]:.6f}, {(tmp_path / name / 'tables.safetensors').stat().st_size:,} bytes"
        )
    assert found["fp32"] > 0.96
    assert found["fp32"] - found["int8"] < 0.001


def through_the_store(run, data):
    store = fs.S3FileSystem(allow_bucket_creation=True, region="us-east-1", endpoint_override="http://127.0.0.1:8333")
    store.create_dir("bucket")
    address = BUCKET.format("exports/first")
    export(run, address)
    with pytest.raises(UserError, match="already exists"):
        export(run, address)
    predict(address, data, BUCKET.format("scores.parquet"))
    predict(address, data, BUCKET.format("scores"))
    results = [
        pq.read_table(f"bucket/{out}", filesystem=store)["score"].to_numpy() for out in ("scores.parquet", "scores")
    ]
    results.append(Scorer(address).score(pq.read_table(data)))
    (Location.of(address) / "tables.safetensors").delete()
    with pytest.raises(
        UserError, match=r"s3://bucket/exports/first: the export is damaged: tables\.safetensors is missing"
    ):
        Scorer(address)
    return results


def test_an_export_and_its_scores_on_s3(tmp_path):
    run, table = trained(tmp_path / "work"), events(50, seed=1)
    data = write(tmp_path / "work" / "new.parquet", table)
    with s3_host(tmp_path) as host:
        (results,) = run_ranks(1, on_host, host.name, host.environment, through_the_store, run, data)
    for scores in results:
        np.testing.assert_allclose(scores, trainers_scores(run, [table])[0], rtol=0, atol=1e-5)
