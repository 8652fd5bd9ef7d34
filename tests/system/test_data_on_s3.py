"""From text to scores, with every file on a real S3 server."""

from unittest import mock

import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from shardrec.trainer.config.loading import load_config
from shardrec.trainer.convert.convert import convert
from shardrec.trainer.io import storage
from shardrec.trainer.io.storage import Location
from shardrec.trainer.jobs.scoring import predict
from shardrec.trainer.sequences.build import sequences
from shardrec.trainer.train import train
from tests.support.ranks import run_ranks
from tests.system.hosts import on_host, s3_host

pytestmark = pytest.mark.system

BUCKET = "s3://bucket/{}?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:8333"


def make_examples():
    store = fs.S3FileSystem(allow_bucket_creation=True, region="us-east-1", endpoint_override="http://127.0.0.1:8333")
    store.create_dir("bucket")
    text = "user,item,time\n" + "".join(f"{time % 30},{time * time % 97},{time}\n" for time in range(600))
    Location.of(BUCKET.format("text/a log.csv")).write(text.encode())
    with mock.patch.object(storage, "_MOST_COPIED_BYTES", 10):
        convert(BUCKET.format("text/*.csv"), BUCKET.format("log"), shard_rows=400)
    names = [file.name for file in Location.of(BUCKET.format("log")).children()]
    return names, sequences(BUCKET.format("log"), BUCKET.format("examples"))


def train_and_score():
    train(load_config(BUCKET.format("examples/din.yaml"), f"out={BUCKET.format('run')}", "train.epochs=1"))
    predict(BUCKET.format("run"), BUCKET.format("examples/test"), BUCKET.format("scores.parquet"))
    scores = Location.of(BUCKET.format("scores.parquet"))
    return pq.read_metadata(scores.path, filesystem=scores.filesystem).num_rows


def test_from_text_to_scores(tmp_path):
    with s3_host(tmp_path) as host:
        ((names, rows),) = run_ranks(1, on_host, host.name, host.environment, make_examples)
        assert names == ["part-00000.parquet", "part-00001.parquet"]
        assert rows == {"train": 2 * 510, "valid": 60, "test": 60}
        assert run_ranks(2, on_host, host.name, host.environment, train_and_score) == [60, 60]
