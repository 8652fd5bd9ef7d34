"""`shardrec tune`."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shardrec.launch import api
from shardrec.launch.cli import app
from shardrec.models.errors import UserError
from shardrec.trainer.build import Run
from shardrec.trainer.config.loading import load_config
from shardrec.trainer.metrics.metric import find_metric
from shardrec.trainer.metrics.pointwise import BinaryMetrics
from shardrec.trainer.study.optuna_search import OptunaSearch
from shardrec.trainer.study.space import checked_space, default_space, parse_space
from shardrec.trainer.study.tune import tune
from tests.support.ranks import run_ranks
from tests.support.runs import counted_fits

BASE = ["data.train=t", "data.valid=v", "out=o"]
SPACE = {"tables.lr": (1e-5, 0.1)}


def words(clicks, out):
    data = [f"data.{name}={clicks / name}" for name in ("train", "valid", "test")]
    return [*data, f"out={out}", "model.name=lr", "train.epochs=1", "train.batch_size=500", "train.precision=fp32"]


def test_a_space_takes_the_types_of_its_keys():
    given = ["model.dropout=0.1..0.5", "model.width=4..64", "model.hidden=[[8],[8,4]]", "model.batch_norm=[yes,no]"]
    assert repr(checked_space(load_config(*BASE), parse_space(given))) == repr(
        {
            "model.dropout": {"low": 0.1, "high": 0.5},
            "model.width": {"low": 4, "high": 64},
            "model.hidden": {"choices": [[8], [8, 4]]},
            "model.batch_norm": {"choices": [True, False]},
        }
    )


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.lr=0.1", "neither"),
        ("train.lr=1..0.1", "to a larger one"),
        ("train.lr=0..1", "greater than 0"),
        ("train.rl=0.1..1", 'Did you mean "train.lr"'),
        ("model.width=[8]", "two or more"),
        ("data.valid=[a,b]", "cannot be searched"),
    ],
)
def test_a_bad_space_is_refused(word, message):
    with pytest.raises(UserError, match=message):
        checked_space(load_config(*BASE), parse_space([word]))


def test_non_tries_each_set_of_operations_once():
    space = default_space(load_config(*BASE, "model.name=non"))
    search, trials = OptunaSearch(space, find_metric("auc", BinaryMetrics.METRICS).cost, 0), []
    while settings := search.suggest(trials):
        trials.append({"settings": settings, "state": "complete", "value": len(str(settings)), "history": {}})
    assert list(space) == ["model.operations"]
    assert len(trials) == len({frozenset(trial["settings"]["model.operations"]) for trial in trials}) == 31
    sets = default_space(load_config(*BASE, "model.name=non", "model.hidden=[9]"))["model.operations"]["choices"]
    assert len(sets) == 16 and all("dnn" in chosen for chosen in sets)


@pytest.mark.parametrize(("metric", "pruned"), [("auc", [-1, 1]), ("logloss", [4]), ("calibration", [-1, 4])])
def test_pruning_follows_the_metrics_direction(metric, pruned):
    def trial(value, state="complete", validations=2):
        return {
            "settings": {"k": 1},
            "state": state,
            "value": value,
            "history": dict.fromkeys(range(validations), value),
        }

    search, done = (
        OptunaSearch({"k": {"low": 0, "high": 5}}, find_metric(metric, BinaryMetrics.METRICS).cost, 0),
        [trial(1), trial(2), trial(3)],
    )
    assert [v for v in (-1, 1, 4) if search.should_prune([*done, trial(v, "running")])] == pruned
    assert not any(search.should_prune([*done, trial(v, "running", 1)]) for v in (0, 4))


def test_a_search_prunes_resumes_and_writes_the_best_config(clicks, tmp_path, monkeypatch):
    def search(out, trials=8, space=SPACE):
        return api.tune(
            *words(clicks, tmp_path / out), "tables.backend=plain", "tables.lr=0.001", space=space, trials=trials
        )

    fits, judged, evaluate = counted_fits(monkeypatch), [], Run.evaluate

    def watched(run, data, *others):
        judged.append(Path(data[0]).name)
        if len(judged) == stop:
            raise KeyboardInterrupt
        return evaluate(run, data, *others)

    monkeypatch.setattr(Run, "evaluate", watched)
    stop = 0
    whole = search("whole")
    assert len(fits) == 1 and set(judged) == {"valid"}
    assert whole.trials[0]["settings"] == {"tables.lr": 0.001}
    assert any(trial["state"] == "pruned" and len(trial["history"]) < 4 for trial in whole.trials)
    best = whole.trials[whole.best]
    assert best["value"] == max(trial["value"] for trial in whole.trials) > whole.trials[0]["value"]
    assert [str(run) for run in (tmp_path / "whole").glob("trial-*")] == [whole.run]

    stop = len(judged) + 11
    with pytest.raises(KeyboardInterrupt):
        search("broken")
    assert search("broken", 5).trials == whole.trials[:5]
    assert search("broken").trials == whole.trials
    with pytest.raises(UserError, match="another search: the search space differs"):
        search("broken", space={"tables.lr": (0.1, 1)})

    metrics = api.train(whole.config, out=tmp_path / "again")
    assert metrics["valid"]["auc"] == best["value"] and "test" in metrics


def test_a_trial_that_diverges_fails_alone(clicks, tmp_path):
    given = [*words(clicks, tmp_path), "model.name=fm", "tables.backend=plain", "--search", "tables.lr=[0.05,1e30]"]
    result = CliRunner().invoke(app, ["tune", *given, "tables.lr=0.05", "--json"], catch_exceptions=False)
    assert [trial["state"] for trial in json.loads(result.stdout)["trials"]] == ["complete", "failed"]


def test_two_ranks_prune_together(clicks, tmp_path):
    config = load_config(*words(clicks, tmp_path), "tables.lr=0.1")
    space = checked_space(config, {"tables.lr": [0.1, 0.09, 1e-6, 2e-6, 3e-6]})
    first, second = run_ranks(2, tune, config, space, 5)
    assert first == second and {trial["state"] for trial in first.trials} == {"complete", "pruned"}
