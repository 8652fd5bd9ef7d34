"""Which failures a retry cannot mend. Each is provoked in the code that raises it."""

import errno
import os
from unittest import mock

import pytest

from shardrec.launch.statuses import is_mistake
from shardrec.models.errors import HostError, UserError
from shardrec.trainer.config.loading import load_config
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.io.lock import lock
from shardrec.trainer.io.storage import Location
from shardrec.trainer.run.preemption import Preempted
from shardrec.trainer.train import train
from tests.support.damage import damage_the_second_file
from tests.support.runs import make_config, write
from tests.support.stores import serving


def failure(function, *arguments):
    with pytest.raises((UserError, OSError)) as raised:
        function(*arguments)
    return raised.value


@pytest.fixture
def store():
    with serving() as store:
        yield store


def test_a_wrong_config_or_path_is_a_mistake(clicks, tmp_path):
    (tmp_path / "file").write_text("")
    assert is_mistake(failure(load_config, "train.epoch=2"))
    assert is_mistake(failure(load_config, tmp_path / "missing.yaml"))
    assert is_mistake(failure(Dataset, [str(tmp_path / "missing")]))
    assert is_mistake(failure(train, make_config(clicks / "train", tmp_path / "file" / "run")))


def test_wrong_or_damaged_data_is_a_mistake(tmp_path):
    labels = write(tmp_path / "labels.parquet", {"item": [1, 2, 3], "label": [0, 1, 2]})
    assert is_mistake(failure(train, make_config(labels, tmp_path / "first")))
    write(tmp_path / "pages.parquet", {"item": range(3000), "label": [0, 1] * 1500}, write_page_checksum=True)
    content = bytearray((tmp_path / "pages.parquet").read_bytes())
    content[2000] ^= 0xFF
    (tmp_path / "pages.parquet").write_bytes(content)
    damage_the_second_file(tmp_path / "cut")
    for name in ("pages.parquet", "cut"):
        error = failure(train, make_config(tmp_path / name, tmp_path / f"run-{name}", features__item="id"))
        assert isinstance(error.__cause__, OSError) and is_mistake(error)


@pytest.mark.parametrize(("scheme", "status"), [("s3", 403), ("s3", 501), ("gs", 403), ("gs", 503)])
def test_a_store_that_fails_may_recover(store, scheme, status):
    store.fail(status)
    address = getattr(store, scheme)
    assert not is_mistake(failure(Dataset, [address("clicks")]))
    assert not is_mistake(failure(load_config, address("config.yaml")))
    assert store.requests()


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_config_that_a_store_lacks_is_a_mistake(store, scheme):
    assert is_mistake(failure(load_config, getattr(store, scheme)("config.yaml")))


def test_a_damaged_file_on_a_store_is_a_mistake(store):
    store.upload("part.parquet", b"PAR1" + b"\xff" * 40 + (40).to_bytes(4, "little") + b"PAR1")
    error = failure(Dataset, [store.gs("part.parquet")])
    assert isinstance(error.__cause__, OSError) and is_mistake(error)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOSPC])
def test_a_disk_that_fails_may_recover(tmp_path, code):
    fault = OSError(code, os.strerror(code))
    with mock.patch("os.fsync", side_effect=fault):
        assert not is_mistake(failure(Location.of(tmp_path / "file").write, b""))
    assert not is_mistake(fault)


def test_a_failed_save_is_retried(clicks, tmp_path):
    with mock.patch("shardrec.sharding.slices.save", side_effect=OSError(errno.EIO, "Input/output error")):
        error = failure(train, make_config(clicks / "train", tmp_path, model__name="lr"))
    assert "a checkpoint was not saved" in str(error) and not is_mistake(error)


def test_a_folder_that_another_job_holds_may_come_free(clicks, tmp_path):
    with lock(Location.of(tmp_path)):
        assert not is_mistake(failure(train, make_config(clicks / "train", tmp_path)))


def test_neither_a_stop_nor_a_faulty_host_is_a_mistake():
    assert not is_mistake(Preempted("stopped")) and not is_mistake(HostError("no GPU"))
