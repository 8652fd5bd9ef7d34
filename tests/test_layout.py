import ast
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["models", "sharding", "trainer", "launch"]
LIBRARIES = {
    "models": {"torchrec", "fbgemm_gpu", "pyarrow", "torchx"},
    "sharding": {"pyarrow", "torchx"},
    "trainer": {"torchx"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    above = [f"shardrec.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    banned = tuple(f"{name}." for name in (*above, *LIBRARIES[layer]))
    files = list((ROOT / layer).rglob("*.py"))
    assert files and not [
        (str(path), name) for path in files for name in imports(path) if f"{name}.".startswith(banned)
    ]


def test_only_ops_tests_the_device_or_chooses_a_kernel():
    tests = re.compile(r"is_(cuda|cpu|compiling|autocast)|\.device(\.| [!=]=)|torch\.(cuda|cpu|backends)|triton")
    found = {path.parent for path in (ROOT / "models").rglob("*.py") if tests.search(path.read_text())}
    assert found == {ROOT / "models" / "ops"}


def test_every_folder_of_code_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    assert sorted(listed) == sorted(".".join(("shardrec", *folder.parts)) for folder in folders)


def test_the_config_reference_is_current():
    from shardrec.trainer.config.reference import reference

    assert (ROOT / "docs" / "config.md").read_text() == reference(), (
        "python -m shardrec.trainer.config.reference > docs/config.md"
    )
