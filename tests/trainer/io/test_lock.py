"""One job at a time in a run folder."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardrec.models.errors import UserError
from shardrec.trainer.io import lock as locks
from shardrec.trainer.io.lock import Lease, lock
from shardrec.trainer.io.storage import Location
from shardrec.trainer.train import train
from tests.support.runs import make_config


def test_a_local_folder_takes_one_job_at_a_time(clicks, tmp_path):
    with lock(Location.of(tmp_path)), pytest.raises(UserError, match="another job is writing this run"):
        train(make_config(clicks / "train", tmp_path))
    assert [path.name for path in tmp_path.iterdir() if path.name != ".lock"] == []
    with lock(Location.of(tmp_path)):
        pass


@pytest.fixture
def store(tmp_path):
    """A local folder that is given no lock, as on an object store."""
    (tmp_path / ".lease").mkdir()
    return Location(tmp_path.as_uri(), str(tmp_path))


def test_a_lease_that_is_being_renewed_refuses_a_second_job(store):
    with lock(store) as renew, ThreadPoolExecutor(1) as pool:
        second = pool.submit(Lease(store).__enter__)
        while not second.done():
            renew()
            time.sleep(0.05)
        with pytest.raises(UserError, match="another job is writing this run"):
            second.result()
        renew()
    assert (store / ".lease").children() == []


def test_a_lapsed_lease_is_taken_over_and_its_holder_told(store):
    with Lease(store) as frozen:
        os.utime(frozen.file.path, (0, time.time() - locks.LEASE_SECONDS - 1))
        with Lease(store) as heir:
            with pytest.raises(UserError, match="another job took the run over"):
                frozen.renew()
            heir.renew()


def test_of_jobs_that_start_together_one_holds_the_lease_at_a_time(store, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 10)
    holders, counts = [], []

    def job(number):
        with Lease(store):
            holders.append(number)
            time.sleep(0.05)
            counts.append(len(holders))
            holders.remove(number)

    with ThreadPoolExecutor(5) as pool:
        errors = [future.exception() for future in [pool.submit(job, number) for number in range(5)]]
    assert set(counts) == {1}
    assert all(error is None or "another job is writing" in str(error) for error in errors)
