"""A run's checkpoint is read while its job saves another and prunes."""

import gc

import pytest

from shardrec.launch import api
from shardrec.models.errors import CheckpointGone
from shardrec.trainer.run import checkpoints
from shardrec.trainer.run.folder import RunFolder
from tests.support.runs import make_config

USES = {
    "evaluate": lambda run, data: api.evaluate(run, data),
    "export": lambda run, data: api.export(run, run.parent / "export"),
    "start_from": lambda run, data: api.train(
        make_config(data, run.parent / "next", start_from=run, model="fm", tables__backend="plain")
    ),
}


@pytest.fixture
def carry_on(clicks, tmp_path):
    """Trains one more step, and returns the steps that are then stored."""
    steps = iter(range(1, 100))

    def one_step():
        config = make_config(clicks / "train", tmp_path / "run", model="fm", tables__backend="plain")
        api.train(config, {"train.max_steps": next(steps)})
        return [int(folder.name[5:]) for folder in sorted((tmp_path / "run/checkpoints").iterdir())]

    one_step()
    return one_step


def after_each_opening(monkeypatch, action):
    """Calls `action` between a reader's choice of a checkpoint and its reading of the weights."""
    fitted, busy = RunFolder.fitted, []

    def interrupted(*arguments):
        if not busy:
            busy.append(True)
            action()
            busy.clear()
        return fitted(*arguments)

    monkeypatch.setattr(RunFolder, "fitted", interrupted)


@pytest.mark.parametrize("use", USES)
def test_on_a_disk_it_stays_until_the_reader_is_done(use, carry_on, clicks, tmp_path, monkeypatch):
    stored = []
    with monkeypatch.context() as patch:
        after_each_opening(patch, lambda: stored.append(carry_on()))
        assert USES[use](tmp_path / "run", clicks / "valid")
    gc.collect()
    assert stored[0] == [1, 2] and len(carry_on()) == 1


@pytest.mark.parametrize("use", ["evaluate", "export"])
def test_without_locks_the_reader_starts_again(use, carry_on, clicks, tmp_path, monkeypatch):
    stored = []
    monkeypatch.setattr(checkpoints, "hold", lambda *_: None)
    after_each_opening(monkeypatch, lambda: len(stored) < 2 and stored.append(carry_on()))
    assert USES[use](tmp_path / "run", clicks / "valid") and stored == [[2], [3]]


def test_a_reader_that_is_always_too_slow_says_why(carry_on, clicks, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "hold", lambda *_: None)
    after_each_opening(monkeypatch, carry_on)
    with pytest.raises(CheckpointGone, match="still training"):
        api.evaluate(tmp_path / "run", clicks / "valid")
