"""What a killed job leaves of its output, and what its retry does with that."""

import os
import signal
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardrec.models.errors import UserError
from shardrec.sharding.distributed.ranks import join
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.writer import JOB_ID, write_parts
from shardrec.trainer.io.storage import Location
from tests.support.ranks import run_ranks
from tests.support.resuming import wait_for


def write_ranks(out):
    batch = pa.record_batch({"rank": [join().rank]})
    write_parts([batch], batch.schema, out, join())


def die_before_the_last_move(out):
    move = Location.move

    def dying(draft, target):
        if target.name == "part-00000.parquet":
            return move(draft, target)
        wait_for(lambda: out.suffix or (out / "part-00000.parquet").exists())
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(Location, "move", dying):
        write_ranks(out)


def kill_a_job(out):
    with pytest.raises((AssertionError, RuntimeError), match=f"{-signal.SIGKILL}|onnection"):
        run_ranks(2, die_before_the_last_move, out)


@pytest.mark.parametrize("name", ["scores", "scores.parquet"])
def test_a_retry_replaces_what_its_last_attempt_left(tmp_path, monkeypatch, name):
    monkeypatch.setenv(JOB_ID, "slurm://torchx/1")
    kill_a_job(tmp_path / name)
    assert list(tmp_path.rglob("*.draft"))
    run_ranks(2, write_ranks, tmp_path / name)
    assert pq.read_table(tmp_path / name)["rank"].to_pylist() == [0, 1]
    assert all(path.suffix == ".parquet" for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(UserError, match="already exists"):
        write_ranks(tmp_path / name)


def test_half_a_folder_is_neither_read_nor_removed_by_another_job(tmp_path, monkeypatch):
    out = tmp_path / "scores"
    monkeypatch.setenv(JOB_ID, "slurm://torchx/1")
    kill_a_job(out)
    left = sorted(out.iterdir())
    with pytest.raises(UserError, match="has not finished"):
        Dataset([str(out)])
    monkeypatch.setenv(JOB_ID, "slurm://torchx/2")
    with pytest.raises(UserError, match="already exists"):
        write_ranks(out)
    assert sorted(out.iterdir()) == left
