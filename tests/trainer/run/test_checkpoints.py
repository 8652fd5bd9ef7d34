"""Saving in the background, failing to save, and refusing what is damaged."""

import resource
import shutil
import threading
from unittest import mock

import pytest

from shardrec.models.errors import UserError
from shardrec.sharding import slices
from shardrec.sharding.distributed.ranks import join
from shardrec.trainer.config.loading import override
from shardrec.trainer.io.storage import Location
from shardrec.trainer.run import checkpoints
from shardrec.trainer.train import train
from tests.support.ranks import run_ranks
from tests.support.resuming import after_step, assert_same_state, latest, state
from tests.support.runs import make_config


def small(clicks, out, **changes):
    settings = {"model__name": "fm", "train__batch_size": 400, "checkpoint__every_steps": 3, "tables__backend": "plain"}
    return make_config(clicks / "train", out, **settings | changes)


def folders(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def test_training_goes_on_while_a_copy_is_written(clicks, tmp_path, monkeypatch):
    def crash(_):
        trained_on.set()
        raise ZeroDivisionError

    def slow_save(*arguments):
        assert trained_on.wait(60)
        return save(*arguments)

    trained_on, save = threading.Event(), slices.save
    with mock.patch.object(slices, "save", slow_save), pytest.raises(ZeroDivisionError):
        train(small(clicks, tmp_path / "overlapped"), hooks=after_step(5, crash))

    def crash_once_saved(loop):
        assert not loop.checkpoints.busy() and latest(tmp_path / "blocking")
        raise ZeroDivisionError

    monkeypatch.setattr(checkpoints, "spare_bytes", lambda _: 1000)
    with pytest.raises(ZeroDivisionError):
        train(small(clicks, tmp_path / "blocking"), hooks=after_step(4, crash_once_saved))
    assert_same_state(state(tmp_path / "overlapped"), state(tmp_path / "blocking"))


def run_out_of_space(config):
    def fill(loop):
        loop.checkpoints.wait()
        if join().rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    train(override(config, {"out": f"{config.out}-unbroken"}))
    with pytest.raises(UserError, match=r"step-0*6/tables-.*cannot write"):
        train(config, hooks=after_step(4, fill))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    join().barrier()
    left = [child.name for child in latest(config.out).folder.parent.children()]
    train(config)
    return left


def test_a_failed_save_leaves_the_last_checkpoint_whole(clicks, tmp_path):
    config = small(clicks, tmp_path / "run", tables__backend="sharded", tables__placement={"*": "row_wise"})
    assert run_ranks(2, run_out_of_space, config)[0] == ["step-000000003"]
    assert_same_state(state(config.out), state(f"{config.out}-unbroken"))


def test_no_save_waits_for_the_deletion_of_the_last(clicks, tmp_path, monkeypatch):
    def slow_delete(location):
        if location.name == "step-000000003" and location.exists():
            assert trained_on.wait(60)
        delete(location)

    def look(_):
        seen.extend(folders(tmp_path / "run"))
        trained_on.set()

    trained_on, delete, seen = threading.Event(), Location.delete, []
    monkeypatch.setattr(Location, "delete", slow_delete)
    monkeypatch.setattr(checkpoints, "spare_bytes", lambda _: 1000)
    train(small(clicks, tmp_path / "run"), hooks=after_step(8, look))
    assert seen == ["step-000000003", "step-000000006"] and folders(tmp_path / "run") == ["step-000000010"]


@pytest.fixture(scope="module")
def finished(clicks, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "run"
    train(small(clicks, run))
    return run


def test_a_folder_without_complete_does_not_count(clicks, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    assert folders(run) == ["step-000000010"]
    for step in (12, 99):
        shutil.copytree(run / "checkpoints/step-000000010", run / f"checkpoints/step-0000000{step}")
        (run / f"checkpoints/step-0000000{step}/COMPLETE").unlink()
    assert train(small(clicks, run, train__epochs=2))["train"]["examples"] == 8000
    assert folders(run) == ["step-000000020"]


def flip_a_bit(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("tables-*", flip_a_bit, "is damaged"),
        ("tables-*", lambda data: data[:100], "is damaged"),
        ("tables-*", None, "no such file"),
        ("dense.*", flip_a_bit, "is damaged"),
        ("manifest.json", lambda data: data[:100], "is damaged"),
        ("manifest.json", lambda data: data.replace(b'"step": 10', b'"step": 11'), "is damaged"),
        ("manifest.json", lambda data: data.replace(b'"format": 2', b'"format": 7'), "its format is 7"),
        ("run.json", lambda data: data.replace(b'"asked"', b'"basked"'), "is damaged"),
        ("run.json", lambda data: b"[]", "its format is None"),
        ("features.json", lambda data: data.replace(b'"label_mean": 0.', b'"label_mean": 0.0'), "is damaged"),
        ("run.json", None, "no such file"),
    ],
)
def test_a_damaged_run_is_refused_by_name_and_left_alone(clicks, finished, tmp_path, pattern, damage, message):
    run = shutil.copytree(finished, tmp_path / "run")
    file = next(run.rglob(pattern))
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(UserError, match=f"{file.name}: .*{message}"):
        train(small(clicks, run, train__epochs=2))
    assert folders(run) == ["step-000000010"]
    assert (run / "metrics.json").exists()
