"""Reading from an object store: the same rows as from a disk, with many requests under way, in bounded memory."""

import numpy as np
import pytest

from shardrec.models.errors import UserError
from shardrec.trainer.data import fetching, reader
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.shuffle import Shuffle
from tests.support.runs import write
from tests.support.stores import serving

COLUMNS = ["n", "words", "word"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for part in range(3):
        n = np.arange(1000) + 1000 * part
        columns = {"n": n, "unread": n * 7, "words": [["a"] * (i % 3) for i in n], "word": [f"w{i % 5}" for i in n]}
        write(folder / f"{part}.parquet", columns, row_group_size=100)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving() as store:
        for file in folder.iterdir():
            store.upload(f"data/{file.name}", file.read_bytes())
        yield store


@pytest.fixture
def store(server):
    yield server
    server.slow_down(0)
    server.fail(None)


def source_of(address, threads=1):
    def encode(batch):
        return Rows({"row": np.array([str(row) for row in batch.to_pylist()])}, len(batch))

    source = ParquetSource(Dataset([str(address)]), COLUMNS, encode, threads)
    source.shuffle = Shuffle(lanes=4, window_rows=500, window_values=10**6)
    return source


def read(source, spans, seed=None):
    return [row for rows in source.read(spans, seed) for row in rows["row"].tolist()]


@pytest.mark.parametrize(
    ("kind", "threads", "large"), [("s3", 1, False), ("s3", 8, False), ("s3", 8, True), ("gs", 1, False)]
)
def test_a_store_gives_the_rows_that_a_disk_gives(folder, store, monkeypatch, kind, threads, large):
    monkeypatch.setattr(fetching, "_REQUEST_BYTES", 700)
    monkeypatch.setattr(fetching, "_GAP_BYTES", 0)
    if large:
        for name in ("_WHOLE_GROUP_BYTES", "_DECODED_BYTES"):
            monkeypatch.setattr(reader, name, 10)
    spans, source = [(150, 1720), (2000, 2001), (2850, 3000)], source_of(getattr(store, kind)("data"), threads)
    for seed in (None, (1, 2)):
        assert read(source, spans, seed) == read(source_of(folder), spans, seed)


def test_one_thread_keeps_many_requests_under_way_and_makes_each_once(store):
    source = source_of(store.s3("data"))
    store.requests()
    store.slow_down(0.3)
    assert len(read(source, [(0, 3000)], (0,))) == 3000
    assert store.most_at_once() >= 10 and len(store.requests()) == 30 + 3 * 2


def test_no_more_is_fetched_than_fits_or_than_will_be_read(store, monkeypatch):
    source = source_of(store.s3("data"))
    store.requests()
    read(source, [(0, 250)])
    assert len(store.requests()) == 3 + 2
    monkeypatch.setattr(reader, "_FETCHED_BYTES", 1)
    store.slow_down(0.02)
    read(source, [(0, 1000)])
    assert store.most_at_once() <= 2


def test_a_failed_fetch_names_its_file_and_row_group(store):
    source = source_of(store.s3("data"))
    store.fail(403)
    with pytest.raises(UserError, match=r"s3://bucket/data/1\.parquet: row group 2 cannot be read"):
        read(source, [(1200, 3000)])
