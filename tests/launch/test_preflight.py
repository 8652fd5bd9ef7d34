"""What is refused before a job is submitted, and what is left for the job."""

import json
import sys
from pathlib import Path

import pytest
from torchx.runner import get_runner

from shardrec.launch.jobs.options import JobOptions
from shardrec.launch.jobs.preflight import check_command
from shardrec.trainer.config.loading import load_config, load_tree
from shardrec.trainer.config.trees import flatten
from tests.support.stores import serving

EXAMPLES = Path(__file__).parents[2] / "examples"
SCHEDULERS = ["local_cwd", "slurm", "kubernetes"]
WHOLE = ["data.train=clicks", "out=run"]


def dry_run(scheduler, *words, command="train", options=()):
    cfg, image = ({"queue": "training"}, ["--image=example"]) if scheduler == "kubernetes" else ({}, [])
    with get_runner() as runner:
        runner.dryrun_component(f"shardrec.{command}", [*image, *options, "--", *words], scheduler, cfg, workspace="")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store():
    with serving() as store:
        yield store
        assert store.requests() == []


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(
    ("command", "words", "message"),
    [
        ("train", [*WHOLE, "train.epoch=2"], 'Did you mean "train.epochs"'),
        ("train", [*WHOLE, "--debugg"], "No such option.*--debugg"),
        ("train", [*WHOLE, "--ranks", "1"], "--ranks cannot be used"),
        ("train", ["data.train=clicks"], "out is not set"),
        ("train", [], "data.train is not set"),
        ("train", ["config.yaml", *WHOLE], "train.lr: Input should be greater than 0"),
        ("bench", ["model.name=deepmf"], 'Did you mean "deepfm"'),
        ("bench", ["--ranks=1,2"], "--ranks cannot be used"),
        ("predict", ["run", "data"], "(?i)Missing argument.*out"),
        ("retrieve", ["run", "queries", "out", "--search", "quick"], "--search"),
    ],
)
def test_a_mistake_is_refused(scheduler, command, words, message):
    Path("config.yaml").write_text("train: {lr: -1}")
    with pytest.raises(SystemExit, match=message):
        dry_run(scheduler, *words, command=command)


def test_a_debug_run_needs_one_rank_and_no_folder():
    dry_run("local_cwd", "data.train=clicks", "--debug")
    with pytest.raises(SystemExit, match="one process"):
        dry_run("local_cwd", "data.train=clicks", "--debug", options=["-j", "2x1"])


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_no_uri_is_opened(scheduler, store):
    for address in (store.s3, store.gs):
        Path("config.yaml").write_text(json.dumps({"data": {"train": address("clicks")}, "out": address("run")}))
        dry_run(scheduler, "config.yaml", f"start_from={address('earlier')}")
        dry_run(scheduler, address("config.yaml"), "train.lr=0.1")
        dry_run(scheduler, address("run"), address("clicks"), address("scores"), command="predict")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.epoch=2", "unknown key"),
        ("train.lr=fast", "train.lr"),
        ("epochs", "not KEY=VALUE"),
        ("features.item.widht=8", 'Did you mean "features.item.width"'),
        ("model=dnc", "there is no model"),
        ("model.name=fm model.hidden=[8]", "for the model fm"),
    ],
)
def test_overrides_are_checked_without_their_config(store, words, message):
    with pytest.raises(SystemExit, match=message):
        dry_run("slurm", store.s3("config.yaml"), *words.split())


def test_an_override_that_suits_some_config_is_not_refused(store):
    overrides = {"negatives.user=user", "tables.cache_share=0.1", "features.item.rows=10", "model.own_option=1"}
    for example in EXAMPLES.rglob("*.yaml"):
        load_config(example)
        settings = flatten(load_tree(str(example)))
        name = f"model.name={settings.get('model.name', '')}"
        for key, value in settings.items():
            word = f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            overrides.add(word)
            if key.startswith("model."):
                check_command("train", [store.s3("config.yaml"), name, word], "slurm", JobOptions())
    assert len(overrides) > 100
    for word in overrides:
        check_command("train", [store.s3("config.yaml"), word], "slurm", JobOptions())


@pytest.mark.parametrize(
    ("scheduler", "file", "elsewhere"),
    [
        ("local_cwd", "{here}/absent/config.yaml", False),
        ("slurm", "absent/config.yaml", False),
        ("slurm", "{here}/config.yaml", False),
        ("slurm", "{here}/absent/config.yaml", True),
        ("kubernetes", "config.yaml", True),
    ],
)
def test_a_missing_config_is_refused_unless_the_nodes_may_have_it(tmp_path, scheduler, file, elsewhere):
    file = file.format(here=tmp_path)
    with pytest.raises(SystemExit, match="unknown key" if elsewhere else "No such file"):
        dry_run(scheduler, file, "train.epoch=2")
    if elsewhere:
        dry_run(scheduler, file, "train.epochs=2")


def test_a_users_model_is_checked_where_it_can_be_imported(monkeypatch):
    model = [*WHOLE, "model.name=submitted_model:FM"]
    with pytest.raises(SystemExit, match="cannot import"):
        dry_run("local_cwd", *model)
    dry_run("local_cwd", *model, options=["--env", "PYTHONPATH=elsewhere"])
    dry_run("kubernetes", *model, "model.own_option=1")
    with pytest.raises(SystemExit, match="unknown key"):
        dry_run("kubernetes", *model, "train.epoch=2")

    monkeypatch.setattr(sys, "path_importer_cache", {})
    Path("submitted_model.py").write_text("from shardrec.models.ranking.fm import FM")
    dry_run("slurm", *model, "model.width=8")
    with pytest.raises(SystemExit, match="own_option"):
        dry_run("slurm", *model, "model.own_option=1")
