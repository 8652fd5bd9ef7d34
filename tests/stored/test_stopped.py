"""A run that a release stopped in mid-epoch scores the same in every later one, and carries on as it would have."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from shardrec.trainer.data import shuffle
from tests.stored.stopped import digest, recorded, row_numbers, scores
from tests.support.resuming import latest

RUNS = sorted(file.parent for file in Path(__file__).parent.glob("stopped-*/*/expected.json"))


@pytest.fixture(params=RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text()) | {"family": request.param.name}


def test_it_gives_the_stored_scores(stored):
    np.testing.assert_allclose(scores(stored["family"]), stored["scores"], rtol=0, atol=1e-5)


def test_it_finishes_its_epoch_with_each_row_once_and_the_stored_losses(stored):
    _, steps, losses = recorded("run/config.yaml")
    assert digest(row_numbers(steps)) == stored["rows"]
    np.testing.assert_allclose(losses, stored["losses"], rtol=0.02)


@pytest.mark.parametrize("stored", [run for run in RUNS if run.name in ("deepfm", "din")], indirect=True)
def test_other_shuffle_parameters_wait_for_the_next_epoch(stored, monkeypatch):
    changed = {"lanes": 3, "window_rows": 100_000, "window_values": 1 << 23}
    for name, value in changed.items():
        monkeypatch.setattr(shuffle, name.upper(), value)
    begun = latest("run").progress["stream"]
    _, steps, _ = recorded("run/config.yaml", f"train.max_steps={begun['step'] + 2}")
    assert latest("run").progress["stream"]["shuffle"] == begun["shuffle"] | {"strata": []}
    steps += recorded("run/config.yaml", "train.epochs=2", "train.max_steps=")[1]
    assert digest(row_numbers(steps[: len(stored["losses"])])) == stored["rows"]
    assert latest("run").progress["stream"]["shuffle"].items() > changed.items()
