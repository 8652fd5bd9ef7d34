"""Training files on GCS are recognised without being read."""

import zlib
from pathlib import Path

import numpy as np
import pytest

from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.fingerprint import changes, fingerprints
from tests.support.runs import write
from tests.support.stores import serving

NAME, ROWS = "clicks/part.parquet", 4_000_000
CHANGED = [f"gs://bucket/{NAME} has changed"]


@pytest.fixture
def store():
    with serving() as store:
        yield store


@pytest.fixture
def versions(tmp_path):
    """Two files of as many rows and bytes, which are more than a socket's buffers hold."""
    ids, plain = np.arange(ROWS), {"compression": "none", "use_dictionary": False}
    first, second = (Path(write(tmp_path / "file", {"item": v}, **plain)).read_bytes() for v in (ids, ids + 1))
    assert len(first) == len(second)
    return first, second


def take(store, known):
    """The fingerprints, and whether they cost a download."""
    files = Dataset([store.gs("clicks")]).files
    return fingerprints(files, Ranks(), known), bool(store.downloads())


@pytest.mark.parametrize("checksum", [True, False], ids=["crc32c", "etag"])
def test_a_change_is_seen_without_a_download(store, versions, checksum):
    store.upload(NAME, versions[0], checksum)
    first, downloaded = take(store, {})
    assert not downloaded and take(store, first) == (first, False)
    store.upload(NAME, versions[1], checksum)
    now, downloaded = take(store, first)
    assert not downloaded and changes(first, now) == CHANGED


def test_the_same_bytes_may_be_uploaded_again(store, versions):
    store.upload(NAME, versions[0])
    first, _ = take(store, {})
    store.upload(NAME, versions[0])
    assert take(store, first) == (first, False)


def test_a_run_that_stored_a_crc_resumes(store, versions):
    """As version 0.1.0 did on GCS."""
    store.upload(NAME, versions[0])
    stamp = str(1_704_067_201 * 10**9)
    stored = {"rows": ROWS, "bytes": len(versions[0]), "content": f"{zlib.crc32(versions[0]):08x}", "stamp": stamp}
    known = {f"gs://bucket/{NAME}": stored}
    assert take(store, known) == (known, False)
    store.upload(NAME, versions[0])
    now, downloaded = take(store, known)
    assert downloaded and changes(known, now) == []
    store.upload(NAME, versions[1])
    assert changes(known, take(store, known)[0]) == CHANGED
