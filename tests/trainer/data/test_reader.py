import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardrec.models.errors import UserError
from shardrec.trainer.data import reader, shuffle
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.partition import EpochPartition
from shardrec.trainer.data.prefetch import prefetch
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.data.rows import Ragged, Rows, cut
from tests.support.runs import write


def numbered(folder, sizes, group=64):
    start = 0
    for number, size in enumerate(sizes):
        write(folder / f"part-{number}.parquet", {"n": np.arange(start, start + size)}, row_group_size=group)
        start += size
    return source_of(folder, "n")


def source_of(address, *names):
    def encode(batch):
        return Rows({name: np.array(batch[name].to_pylist()) for name in names}, batch.num_rows)

    return ParquetSource(Dataset([str(address)]), names, encode)


def read(source, spans=None, seed=None, name="n"):
    spans = [(0, source.rows)] if spans is None else spans
    return [value for rows in source.read(spans, seed) for value in rows[name].tolist()]


@given(st.integers(1, 300), st.integers(1, 40), st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6)), max_size=4))
def test_every_row_is_dealt_once_across_changes_of_rank_count(rows, batch, stints):
    spans, seen, steps = [(0, rows)], [], 0
    for ranks, taken in [*stints, (3, rows)]:
        if not spans:
            break
        partition = EpochPartition(spans, batch, ranks)
        taken = min(taken, partition.steps)
        for rank in range(ranks):
            mine = [row for span in partition.share(rank) for row in range(*span)]
            sizes = list(partition.sizes(rank))
            assert len(sizes) == partition.steps and sum(sizes) == len(mine)
            seen += mine[: sum(sizes[:taken])]
        spans, steps = partition.unread(taken), steps + taken
    assert sorted(seen) == list(range(rows))
    assert steps == -(-rows // batch)


@pytest.mark.parametrize("group", [7, 64, 10_000])
def test_a_shuffled_epoch_is_one_order_from_wherever_it_is_read(tmp_path, monkeypatch, group):
    monkeypatch.setattr(shuffle, "WINDOW_ROWS", 200)
    source = numbered(tmp_path, [90, 100, 0, 110, 1200], group)
    whole = read(source, seed=(1, 0))
    assert sorted(whole) == read(source) == list(range(1500))
    assert read(source, [(700, 1333), (5, 31)], (1, 0)) == whole[700:1333] + whole[5:31]
    assert whole == read(source, seed=(1, 0)) != read(source, seed=(1, 1))


@pytest.mark.parametrize("threads", [2, 16])
def test_threads_change_neither_the_order_nor_which_error_comes_first(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(shuffle, "WINDOW_ROWS", 100)
    source, spans = numbered(tmp_path, [700, 800], 30), [(333, 1500), (5, 31)]
    alone = [read(source, spans, seed) for seed in (None, (1, 0))]
    source.threads = threads
    assert [read(source, spans, seed) for seed in (None, (1, 0))] == alone

    def encode(batch):
        if late := [row for row, n in enumerate(batch["n"].to_pylist()) if n >= 710]:
            raise reader.BadValue("n", "is too large", "it must be small", late[0])
        return Rows({"n": batch["n"].to_numpy()}, len(batch))

    source.encode = encode
    with pytest.raises(UserError, match=r'part-1\.parquet: column "n" is too large \(row 11\)'):
        read(source)


def test_one_huge_sorted_row_group_is_still_mixed(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "WINDOW_ROWS", 400)
    source = numbered(tmp_path, [20_000], group=20_000)
    chunks = list(source.read([(0, 20_000)], (0, 0)))
    assert max(map(len, chunks)) <= 404
    assert set(chunks[0]["n"][:64] // 5000) == {0, 1, 2, 3}


def test_a_folder_as_spark_writes_it(tmp_path):
    write(tmp_path / "day=3" / "city=S%C3%A3o Paulo" / "part-0.snappy.parquet", {"a": [1], "b": ["x"]})
    write(tmp_path / "day=10" / "city=__HIVE_DEFAULT_PARTITION__" / "000000_0", {"b": ["y"], "a": [2]})
    write(tmp_path / "_temporary" / "part-1.parquet", {"a": [9], "b": ["z"]})
    for marker in ("_SUCCESS", "day=3/.part-0.crc", "day=3_$folder$", "README.md"):
        (tmp_path / marker).write_text("")
    source = source_of(tmp_path, "a", "b", "day", "city")
    found = {name: read(source, name=name) for name in source.columns}
    assert found == {"a": [1, 2], "b": ["x", "y"], "day": [3, 10], "city": ["São Paulo", None]}


def test_globs_match_files_and_folders(tmp_path):
    for day in (1, 2, 3):
        write(tmp_path / f"day={day}" / "x" / "part.parquet", {"n": [day]})
    write(tmp_path / "odd [1]" / "part.parquet", {"n": [7]})
    assert read(source_of(tmp_path / "day=[12]", "n")) == [1, 2]
    assert read(source_of(tmp_path / "day=*" / "**" / "*.parquet", "n")) == [1, 2, 3]
    assert read(source_of(tmp_path / "odd [1]", "n")) == [7]


def test_bad_data_sets_are_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="no files here"):
        Dataset([str(tmp_path / "nothing")])
    (tmp_path / "log.csv").write_text("a,b\n1,2\n")
    with pytest.raises(UserError, match=r"shardrec convert .*log\.csv"):
        Dataset([str(tmp_path / "log.csv")])
    with pytest.raises(UserError, match="no rows"):
        Dataset([write(tmp_path / "empty.parquet", {"n": pa.array([], pa.int64())})])
    good = write(tmp_path / "set" / "a.parquet", {"user": [1]})
    with pytest.raises(UserError, match="listed twice"):
        Dataset([good, str(tmp_path / "set")])
    write(tmp_path / "set" / "b.parquet", {"users": [1]})
    with pytest.raises(UserError, match=r'b\.parquet: there is no column "user". Did you mean "users"'):
        source_of(tmp_path / "set", "user")
    (tmp_path / "set" / "b.parquet").write_bytes((tmp_path / "set" / "a.parquet").read_bytes()[:-20])
    with pytest.raises(UserError, match=r"b\.parquet: cannot be read as Parquet"):
        Dataset([str(tmp_path / "set")])


@given(
    st.lists(st.lists(st.integers(0, 99), max_size=4), min_size=1, max_size=30), st.integers(1, 9), st.integers(1, 9)
)
def test_lists_survive_any_batch_boundaries(lists, chunk, batch):
    values = np.array([value for items in lists for value in items], int)
    rows = Rows({"ids": Ragged.of(values, np.array([len(items) for items in lists]))}, len(lists))
    rows = rows.take(np.arange(len(lists))[::-1])
    chunks = (rows.slice(start, min(start + chunk, len(rows))) for start in range(0, len(rows), chunk))
    sizes = [min(batch, len(rows) - start) for start in range(0, len(rows), batch)]
    parts = [part["ids"] for part in cut(chunks, sizes)]
    assert [items.tolist() for part in parts for items in np.split(part.values, part.offsets[1:-1])] == lists[::-1]


def test_prefetch_raises_an_error_in_its_turn():
    def items():
        yield from range(5)
        raise UserError("late")

    coming = prefetch(items(), 3)
    assert [next(coming) for _ in range(5)] == list(range(5))
    with pytest.raises(UserError, match="late"):
        next(coming)
