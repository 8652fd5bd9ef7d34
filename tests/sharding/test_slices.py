"""Tables in slices: few files, bounded reads, and any layout back again."""

import pytest
import safetensors.torch
import torch

from shardrec.models.errors import UserError
from shardrec.sharding import slices
from shardrec.sharding.shards import Shard
from shardrec.trainer.io.storage import Location

WHOLE = {
    ("half", "weight"): torch.randn(101, 3).half(),
    ("large", "weight"): torch.randn(1000, 8),
    ("large", "keys"): torch.arange(1000)[:, None],
    **{(f"small{number}", "weight"): torch.randn(3, 4) for number in range(10)},
}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 1000)


def saved(folder, threads):
    """The large table is saved in two halves by column, which are not contiguous."""
    shards = [Shard(*key, 0, 0, tensor) for key, tensor in WHOLE.items() if key != ("large", "weight")]
    shards += [Shard("large", "weight", 0, left, WHOLE["large", "weight"][:, left : left + 4]) for left in (0, 4)]
    shards = slices.snapshot(shards, threads) if threads > 1 else shards
    return slices.save(shards, "t", lambda file, pieces: Location.of(folder / file).write_pieces(pieces), threads)


def reader(folder, spans):
    return lambda file, span: spans.append(span) or Location.of(folder / file).read_span(*span)


@pytest.mark.parametrize(("threads", "file_bytes", "files"), [(1, 1 << 30, 1), (4, 1 << 30, 4), (4, 6000, 8)])
def test_few_files_hold_many_slices_that_any_layout_can_load(tmp_path, monkeypatch, threads, file_bytes, files):
    monkeypatch.setattr(slices, "FILE_BYTES", file_bytes)
    index, spans = saved(tmp_path, threads), []
    assert len(list(tmp_path.iterdir())) == files and len(index) > 50
    for entry in index:
        stored = safetensors.torch.load_file(tmp_path / entry.file)[entry.key]
        rows = WHOLE[entry.table, entry.part][entry.row : entry.row + entry.rows]
        assert torch.equal(stored, rows[:, entry.column : entry.column + entry.columns])
    loaded = {key: torch.zeros_like(tensor) for key, tensor in WHOLE.items()}
    shards = [
        Shard(*key, top, 0, tensor[top:stop]) for key, tensor in loaded.items() for top, stop in ((0, 2), (2, None))
    ]
    slices.load(shards, index, reader(tmp_path, spans), threads)
    assert all(torch.equal(loaded[key], WHOLE[key]) for key in WHOLE)
    assert max(stop - start for start, stop in spans) <= 1000 and len(spans) < len(index) - 5


def test_a_few_rows_cost_only_their_slices(tmp_path):
    shard, spans = Shard("large", "weight", 500, 0, torch.zeros(5, 8)), []
    slices.load([shard], saved(tmp_path, 1), reader(tmp_path, spans))
    assert torch.equal(shard.tensor, WHOLE["large", "weight"][500:505]) and len(spans) == 2


def test_rows_that_no_slice_holds_are_refused(tmp_path):
    for table in ("large", "absent"):
        with pytest.raises(UserError, match=f'does not hold all of "weight" for table "{table}"'):
            slices.load([Shard(table, "weight", 999, 0, torch.zeros(2, 8))], saved(tmp_path, 1), reader(tmp_path, []))
