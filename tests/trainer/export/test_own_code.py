"""Runs and exports of a user's class store its weights, and not its code."""

import sys

import pytest

from shardrec.launch import api
from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.models.probe import probe
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.run.saved import SavedRun
from tests.support.exports import EVERY_KIND, OWN_MODEL, Doubled, Gated, events, trained

ROWS = events(20, history=[0, 3], seed=7)
FORWARD = Gated.forward
EDITS = {
    "a term": (Gated, lambda self, x: FORWARD(self, x) - x.linear),
    "a small factor": (Gated, lambda self, x: 1.001 * FORWARD(self, x)),
    "a limit": (Gated, lambda self, x: FORWARD(self, x).clamp(-4, 4)),
    "a layer of its own": (Doubled, lambda self, x: x),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    api.export(trained(folder, OWN_MODEL, EVERY_KIND), folder / "export")
    return folder


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_changes_the_outputs_is_refused(folder, edit, monkeypatch, tmp_path):
    monkeypatch.setattr(EDITS[edit][0], "forward", EDITS[edit][1])
    for use in (
        lambda: api.load(folder / "export"),
        lambda: api.predict(folder / "run", ROWS),
        lambda: api.export(folder / "run", tmp_path / "export"),
        lambda: api.train(folder / "run/config.yaml"),
    ):
        with pytest.raises(UserError, match="now gives other outputs"):
            use()


def test_an_edit_that_only_rounds_otherwise_is_not(folder, monkeypatch):
    before = api.load(folder / "export").score(ROWS)
    monkeypatch.setattr(Gated, "forward", lambda self, x: FORWARD(self, x) / 3 * 3)
    assert api.load(folder / "export").score(ROWS) == pytest.approx(before, abs=1e-6)
    assert api.predict(folder / "run", ROWS)["score"].to_numpy() == pytest.approx(before, abs=1e-5)


@pytest.mark.parametrize("name", ["wide_deep", "dlrm", "non", "din", "dien"])
def test_a_class_like_the_built_in_ones_takes_the_made_up_examples(folder, name):
    spec, schema = catalog.find(name), SavedRun.open(folder / "run", Ranks()).fitted.schema()
    outputs = probe(schema, spec.options(name=spec.path))
    assert outputs == probe(schema, spec.options(name=spec.path)) and len(set(outputs[1])) == 16


def test_a_class_of_the_script_itself_is_not_exported(tmp_path, monkeypatch):
    with monkeypatch.context() as script:
        script.setattr(sys.modules["__main__"], "Gated", Gated, raising=False)
        run = trained(tmp_path, "__main__:Gated", EVERY_KIND)
        assert len(api.predict(run, ROWS)) == 20
        with pytest.raises(UserError, match="no other process could import __main__:Gated"):
            api.export(run, tmp_path / "export")
    with pytest.raises(UserError, match="move the class to a module"):
        api.predict(run, ROWS)
