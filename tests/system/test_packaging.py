"""The built wheel, installed the plain way into a new environment outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
LAYERS = ("models", "sharding", "trainer", "launch")
OWN_MODEL = """
from shardrec.models.fields import FieldModel
from shardrec.models.options import FieldOptions

class Mine(FieldModel):
    def __init__(self, schema, options: FieldOptions):
        super().__init__(schema, options.width, linear=True)

    def forward(self, x):
        return x.linear + x.vectors.mean(dim=(1, 2))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in LAYERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", source], check=True, capture_output=True)
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_holds_the_tree(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [path for layer in LAYERS for path in (ROOT / layer).rglob("*") if path.is_file()]
    assert packed == {f"shardrec/{path.relative_to(ROOT)}" for path in files if "__pycache__" not in path.parts}


def test_a_plain_install_trains_and_then_shards(wheel, clicks, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    environment = os.environ | {"PATH": f"{tmp_path / 'env/bin'}{os.pathsep}{os.environ['PATH']}"}
    work = tmp_path / "work"
    work.mkdir()
    (work / "models.py").write_text(OWN_MODEL)

    def run(command, succeeds=True):
        done = subprocess.run(command, shell=True, cwd=work, env=environment, capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds, done.stderr[-3000:]
        return done.stderr

    try:
        # As on a cluster that has its torch: pip adds the newest TorchRec and FBGEMM, whether they match or not.
        run(f"pip install --quiet --no-compile torch=={torch.__version__.partition('+')[0]}")
        run(f"pip install --quiet --no-compile {shlex.quote(str(wheel))}")
        job = f"data.train={clicks}/train data.valid={clicks}/valid model.name=models:Mine train.epochs=2"
        log = run(f"shardrec train {job} out=one")
        assert re.search(
            r"needs \w+\. Install it with: .*pip install '\w+>=", run("shardrec report one", succeeds=False)
        )
        if suggested := re.search(r"run: (.*fbgemm-gpu.*)", log):
            run(suggested[1])
        run("shardrec doctor")
        run(f"torchx run -s local_cwd shardrec.train -j 1x2 -- {job} out=two")
        for name in ("one", "two"):
            assert json.loads((work / name / "metrics.json").read_text())["valid"]["auc"] > 0.6
    finally:
        shutil.rmtree(tmp_path / "env")
