"""Every file of a run and of an export, damaged in turn. A command either refuses, or gives what it gave before."""

import shutil

import pyarrow.parquet as pq
import pytest

from shardrec.models.errors import UserError
from shardrec.trainer.config.loading import override
from shardrec.trainer.export.scorer import Scorer
from shardrec.trainer.jobs.export import export
from shardrec.trainer.jobs.scoring import evaluate, predict
from shardrec.trainer.train import train
from tests.support.exports import FEATURES, events, events_config
from tests.support.runs import write

DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "of a later format": lambda path: path.write_bytes(path.read_bytes().replace(b'"format": ', b'"format": 9')),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(events_config(folder, "fm", FEATURES))
    export(folder / "run", folder / "export")
    write(folder / "new.parquet", events(20, seed=1))
    return folder


def predicted(whole, copy):
    predict(copy, whole / "new.parquet", copy.parent / "scores.parquet")
    return pq.read_table(copy.parent / "scores.parquet").to_pylist()


def evaluated(whole, copy):
    return evaluate(copy, whole / "new.parquet")


def exported(whole, copy):
    export(copy, copy.parent / "out")
    return Scorer(copy.parent / "out").score(events(20, seed=1)).tolist()


def resumed(whole, copy):
    longer = events_config(whole, "fm", FEATURES, train__max_steps=9, train__epochs=2)
    return train(override(longer, {"out": str(copy)}))["train"]["loss"]


@pytest.mark.parametrize(
    ("source", "command"),
    [("run", evaluated), ("run", predicted), ("run", exported), ("run", resumed), ("export", predicted)],
)
def test_a_damaged_file_is_named_or_makes_no_difference(source, command, whole, tmp_path):
    def fresh():
        shutil.rmtree(tmp_path)
        return shutil.copytree(whole / source, tmp_path / source)

    expected = command(whole, fresh())
    files = sorted(path.relative_to(whole / source) for path in (whole / source).rglob("*") if path.is_file())
    needed = set()
    for file in files:
        for damage, do in DAMAGE.items():
            copy = fresh()
            do(copy / file)
            if (copy / file).exists() and (copy / file).read_bytes() == (whole / source / file).read_bytes():
                continue
            try:
                assert command(whole, copy) == expected, f"{file} {damage}"
            except UserError as refusal:
                named = "checkpoint" if file.name == "COMPLETE" else file.name
                assert named in str(refusal) or "fitted features are damaged" in str(refusal), f"{file} {damage}"
                needed.add(file.name)
    assert needed >= {f"{source}.json", "features.json", "tables.arrow", "dense.safetensors"}
