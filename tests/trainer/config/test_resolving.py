"""What the user set stays apart from what was chosen for them."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from shardrec.models.catalog import MODELS
from shardrec.models.errors import UserError
from shardrec.models.options import Affects, DataSize
from shardrec.models.ranking.options import DCNv2Options
from shardrec.trainer.config.comparing import affects, differences, settings
from shardrec.trainer.config.features import Feature
from shardrec.trainer.config.files import dump_yaml, saved_text
from shardrec.trainer.config.loading import from_stored, load_config, override
from shardrec.trainer.config.resolving import resolve, with_absolute_paths
from shardrec.trainer.config.schema import Config, ResolvedConfig
from shardrec.trainer.config.trees import as_tree, flatten, given_tree

SMALL, LARGE = DataSize(examples=10_000, ids=100), DataSize(examples=10**8, ids=10**6)
FEATURES = {"item": Feature(type="id")}
OLD_RUN = Path(__file__).parents[2] / "stored/stopped-0.1.0/youtube_dnn/run"


def resolved(*words, size=SMALL, earlier=None):
    return resolve(load_config(*words), FEATURES, size, "auc", earlier)


def given(config):
    return flatten({name: section for name, section in given_tree(config).items() if section and name != "features"})


@pytest.fixture
def saved(tmp_path):
    def save(*words):
        (tmp_path / "config.yaml").write_text(saved_text(resolved(*words)))
        return tmp_path / "config.yaml"

    return save


@pytest.fixture
def rank_by_size(monkeypatch):
    usual = DCNv2Options.tuning
    monkeypatch.setattr(DCNv2Options, "tuning", lambda o, size: replace(usual(o, size), options={"rank": size.ids}))


def test_the_order_of_settings_does_not_matter():
    parts = [{"train.epochs": 2}, {"model": {"temperature": 0.2}}, {"model.name": "youtube_dnn"}, "model.top=5"]
    expected = as_tree(load_config("model.name=youtube_dnn", "model.temperature=0.2", "train.epochs=2", "model.top=5"))
    assert (expected["model"]["width"], expected["model"]["dropout"]) == (64, 0.3)
    for order in itertools.permutations(parts):
        assert as_tree(load_config(*order)) == expected


def test_a_change_sets_nothing_else():
    config = override(with_absolute_paths(load_config("data.train=/t", "model.width=16")), {"train.epochs": 2})
    other = override(config, {"model.name": "youtube_dnn"})
    assert given(other) == {"data.train": ["/t"], "model.name": "youtube_dnn", "model.width": 16, "train.epochs": 2}


def test_a_models_bare_name_goes_with_its_options(tmp_path):
    (tmp_path / "bare.yaml").write_text("model: fm")
    for words in (
        [tmp_path / "bare.yaml", "model.width=4"],
        ["model=fm", "model.width=4"],
        ["model.width=4", "model=fm"],
    ):
        assert given(load_config(*words)) == {"model.name": "fm", "model.width": 4}


@pytest.mark.parametrize("name", MODELS)
def test_every_model_resolves_and_reads_back_however_it_is_saved(name, saved, tmp_path):
    config = resolved(f"model.name={name}")
    assert None not in (config.train.lr, config.train.epochs, config.train.batch_size, config.tables.regularisation)
    assert given(config.given) == given(load_config(saved(f"model.name={name}"))) == {"model.name": name}
    assert from_stored(as_tree(config) | {"given": config.given}, ResolvedConfig) == config
    assert as_tree(load_config(saved(f"model.name={name}"), "model.name=lr").model) == {"name": "lr"}
    (tmp_path / "whole.yaml").write_text(dump_yaml(as_tree(config)))
    assert as_tree(load_config(tmp_path / "whole.yaml")) == as_tree(config)


def test_a_resolved_config_is_frozen_and_keeps_its_values():
    config = resolved()
    with pytest.raises(ValidationError, match="frozen"):
        config.train.lr = 1
    with pytest.raises(UserError, match=r"train\.lr"):
        override(config, {"train.lr": None})
    assert given(override(config, {"train.threads": 2}).given) == {"train.threads": 2}


def test_a_saved_config_shows_every_value_and_sets_only_the_users(saved):
    file = saved("data.valid=v", "train.lr=0.002", "model.width=16")
    tree, config = yaml.safe_load(file.read_text()), load_config(file)
    assert tree["train"]["epochs"] == tree["chosen"]["train"]["epochs"] > 1 and config.features == FEATURES
    assert given(config) == {"data.valid": ["v"], "model.name": "deepfm", "model.width": 16, "train.lr": 0.002}
    assert resolved(file, "data.valid=").train.epochs == 1
    assert resolved(file, size=LARGE).train.batch_size > tree["train"]["batch_size"]
    assert resolved(file, "model.name=youtube_dnn").model.dropout == 0.3


def test_a_value_that_is_edited_or_no_longer_listed_is_the_users(saved):
    file = saved()
    text, batch = file.read_text(), resolved().train.batch_size
    file.write_text(text.replace(f"  batch_size: {batch}\n", "  batch_size: 7\n"))
    assert given(load_config(file)) == {"model.name": "deepfm", "train.batch_size": 7}
    file.write_text(text.partition("chosen:")[0])
    assert resolved(file, size=LARGE).train.batch_size == batch


def test_a_config_of_the_first_release_is_told_apart_by_its_run(tmp_path):
    config = load_config(OLD_RUN / "config.yaml")
    assert (config.train.lr, config.train.monitor, config.tables.regularisation) == (0.05, None, None)
    assert config.model.width == 3 and "temperature" not in config.model.model_fields_set
    assert load_config(shutil.copy(OLD_RUN / "config.yaml", tmp_path)).train.monitor == "ndcg@10"


def test_tuning_chooses_the_options_that_are_left_open(rank_by_size, saved):
    first = resolved("model.name=dcn_v2")
    assert first.model.rank == SMALL.ids and resolved("model.name=dcn_v2", "model.rank=3").model.rank == 3
    assert resolved(saved("model.name=dcn_v2"), size=LARGE).model.rank == LARGE.ids
    assert not differences(load_config("model.name=dcn_v2"), first, Affects.WEIGHTS)
    for rank in (SMALL.ids, None):
        earlier = override(first, {"model.rank": rank})
        assert resolved("model.name=dcn_v2", size=LARGE, earlier=earlier).model.rank == rank


@pytest.mark.parametrize(
    "words",
    [
        "model.name=non model.heads=2",
        "model.name=autoint model.hidden=[] model.batch_norm=true",
        "model.name=dien model.difference=false",
        "model.name=item2vec model.gap_minutes=30",
    ],
)
def test_an_option_without_effect_is_refused_at_its_default_too(words):
    with pytest.raises(UserError, match="has no effect"):
        load_config(*words.split())


def test_a_config_may_repeat_a_runs_choices_but_not_drop_or_change_its_settings():
    run = resolved("train.lr=0.1", "train.seed=0")
    repeated = load_config("train.lr=0.1", {"train.batch_size": run.train.batch_size, "features": FEATURES})
    assert not differences(repeated, run, ~Affects(0))
    assert differences(
        load_config("train.seed=1", "train.threads=1", "features.item=number"), run, ~Affects.EXECUTION
    ) == {
        "features": "features.item.type was id and is now number",
        "train.lr": "train.lr was 0.1 and is now unset",
        "train.seed": "train.seed was 0 and is now 1",
    }


@pytest.mark.parametrize("name", MODELS)
def test_resolving_and_redeclaring_keep_a_keys_mark(name):
    config = resolved(f"model.name={name}")
    assert all(affects(config, key) == affects(config.given, key) for key in settings(config))
    assert not {"model.dropout", "model.pretrain"} & settings(config, Affects.WEIGHTS).keys()


def test_a_section_or_a_part_of_a_value_has_the_marks_of_its_keys():
    assert affects(Config(), "features.item.min_count") == Affects.DATA
    assert affects(Config(), "checkpoint") == Affects.EXECUTION and Affects.METRICS in affects(Config(), "train")
