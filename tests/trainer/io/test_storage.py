"""Addresses, and files on a store."""

import pickle
import subprocess
import sys

import pytest
from pyarrow import fs

from shardrec.models.errors import UserError
from shardrec.trainer.io import storage
from shardrec.trainer.io.addresses import absolute, below
from shardrec.trainer.io.storage import Location
from shardrec.trainer.train import train
from tests.support.runs import make_config


@pytest.mark.parametrize(
    "address",
    [
        "s3://AKIA:hunter2@127.0.0.1/run",
        "s3://AKIA:ab/hunter2+c@127.0.0.1/run",
        "abfs://:hunter2@127.0.0.1/run",
        "abfs://127.0.0.1/run?sv=2024&sig=hunter2",
        "s3://bucket/run?region=eu-west-1&endpoint_override=127.0.0.1:9&X-Amz-Security-Token=hunter2",
        "s3://bucket/run?region=eu-west-1&endpoint_override=me%3Ahunter2%40127.0.0.1:9",
    ],
)
@pytest.mark.parametrize("key", ["out", "data__test", "features"])
def test_credentials_in_an_address_are_refused_unprinted(clicks, tmp_path, address, key):
    value = {"C1": {"type": "id", "start": address}} if key == "features" else address
    with pytest.raises(UserError, match="Put credentials in the environment") as refusal:
        train(make_config(clicks / "train", **{"out": tmp_path / "run", key: value}))
    assert "hunter2" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "address",
    [
        "s3://bucket/me@work/12:30/run?region=eu-west-1&scheme=http&endpoint_override=127.0.0.1:9000",
        "hdfs://namenode:8020/users/me@work",
        "abfs://container@account.example/run",
    ],
)
def test_other_addresses_are_kept_as_they_are(address):
    assert absolute(address) == address


def test_a_uri_may_hold_spaces_and_quotes(tmp_path):
    Location.of(f"file://{tmp_path}/it's a $run [1]/file").write(b"x")
    assert (tmp_path / "it's a $run [1]/file").read_bytes() == b"x"


def test_a_name_below_a_uri_keeps_its_query():
    assert below("s3://bucket/run/?region=x", "train") == "s3://bucket/run/train?region=x"
    assert below("runs/what?", "train") == "runs/what?/train"


def test_checking_an_address_imports_no_pyarrow():
    code = "import sys, shardrec.trainer.io.addresses; sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_other_ranks_get_every_setting_of_a_store(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    uri = "s3://bucket/run?region=us-east-1&endpoint_override=127.0.0.1:9&tls_ca_dir_path=/certificates"
    sent = pickle.loads(pickle.dumps(Location.of(uri) / "file"))
    assert str(sent) == "s3://bucket/run/file"
    assert sent.filesystem.equals(fs.FileSystem.from_uri(uri)[0])


class CopiesLittle(fs.LocalFileSystem):
    def move(self, source, target):
        raise OSError("The specified copy source is larger than the maximum allowable size")


def test_a_file_too_large_for_a_store_to_copy_is_still_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_open", lambda uri: (CopiesLittle(), ""))
    monkeypatch.setattr(storage, "_MOST_COPIED_BYTES", 3)
    folder = Location("store://", str(tmp_path))
    (folder / "draft").write(b"1234")
    (folder / "draft").move(folder / "scores.gz")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"scores.gz": b"1234"}
