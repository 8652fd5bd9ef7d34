import pytest

from shardrec.models.errors import UserError
from shardrec.trainer.config.files import dump_yaml
from shardrec.trainer.config.loading import load_config
from shardrec.trainer.config.trees import as_tree


@pytest.fixture
def loaded(tmp_path):
    def load(text, *overrides):
        (tmp_path / "config.yaml").write_bytes(text)
        return load_config(tmp_path / "config.yaml", *overrides)

    return load


def test_overrides_win_over_the_file_and_keep_their_text(tmp_path):
    path = tmp_path / "lr=1.yaml"
    path.write_text("data: {train: a, label: no}\nfeatures: {007: id}\ntrain: {lr: 1e-3, epochs: 3}\n")
    config = load_config(path, "train.epochs=", "out=a b: #$c", "model.hidden=[8, 4]", "features.007.min_count=3")
    assert (config.data.train, config.data.label, config.out) == (["a"], "no", "a b: #$c")
    assert (config.train.lr, config.train.epochs, config.model.hidden) == (0.001, None, [8, 4])
    assert config.features["007"].min_count == 3


def test_a_dumped_config_reads_back_the_same(loaded):
    config = load_config("data.ignore=['null', 'a: b', '~', é, '1.0']", "features={'x.y': {type: number}}", "out=~")
    assert loaded(dump_yaml(as_tree(config)).encode()) == config


def test_an_override_does_not_reach_through_an_anchor(loaded):
    config = loaded(b"features: {a: &same {type: id}, b: *same}", "features.a.min_count=9")
    assert (config.features["a"].min_count, config.features["b"].min_count) == (9, None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.epoch=2"], 'unknown key "train.epoch". Did you mean "train.epochs"'),
        (["batch_size=2"], 'Did you mean "train.batch_size"'),
        (["model.hiden=[2]"], 'for the model deepfm. Did you mean "model.hidden"'),
        (["model.name=lr", "model.hidden=[2]"], 'unknown key "model.hidden" for the model lr'),
        (["model.name=deep_fm"], 'Did you mean "deepfm"'),
        (["features.a={type: id, min_cuont: 2}"], 'Did you mean "features.a.min_count"'),
        (["features.a={type: number, pooling: sum}"], '"pooling" has no effect'),
        (["train.batch_size=0"], "train.batch_size: Input should be greater than 0"),
        (["train.lr=nan"], "train.lr"),
        (["out=a", "stray"], '"stray" is not KEY=VALUE'),
        (["missing.yaml"], "missing.yaml: No such file"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(UserError, match=message):
        load_config(*words)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"train: {}\ntrain: {}", 'line 2: the key "train" is given twice'),
        (b"train:\n\tlr: 1", "Line 2 holds a tab"),
        (b"- a", "a YAML mapping"),
        (b"a: &a [*a, *a]", "at most 500,000 values"),
        (b"#" * (5 << 20), "at most 4 MiB"),
    ],
    ids=["twice", "tab", "list", "endless", "huge"],
)
def test_bad_files_are_refused(text, message, loaded):
    with pytest.raises(UserError, match=message):
        loaded(text)
