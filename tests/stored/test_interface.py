"""What the docs of 0.1.0 show is still there. `interface-0.1.0.json` lists that release's commands, calls and keys."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import typer

from shardrec.launch import api
from shardrec.launch.cli import app
from shardrec.models.catalog import MODELS
from shardrec.trainer.config.comparing import settings
from shardrec.trainer.config.features import Feature
from shardrec.trainer.config.schema import Config

RELEASED = json.loads((Path(__file__).parent / "interface-0.1.0.json").read_text())
IMPORTS = {
    "launch.api": "UserError",
    "launch.cli": "main",
    "launch.components": "train bench",
    "models.catalog": "build find",
    "models.fields": "FieldModel Fields Fields.flat",
    "models.inputs": "LABEL IdFeature Schema",
    "models.layers.factorization": "bi_interaction",
    "models.layers.mlp": "MLP",
    "models.model": "Output",
    "models.network": "Network",
    "models.objectives": "Binary",
    "models.options": "MLPOptions MLPOptions.tuning DataSize Tuning",
    "sharding.cluster": "Cluster.described",
    "sharding.collections": "KeyedBatch ShardableModel.shards ShardableModel.table_parameters",
    "sharding.sharders": "sharders",
    "sharding.shards": "initialise",
    "trainer.export.onnx_inputs": "onnx_feeds",
    "trainer.export.scorer": "Scorer.score",
    "trainer.planning": "plan",
    "trainer.sequences.build": "sequences",
}


@pytest.mark.parametrize("module", IMPORTS)
def test_the_names_can_be_imported(module):
    if module == "trainer.export.onnx_inputs":
        pytest.importorskip("onnx")
    for name in IMPORTS[module].split():
        assert pkgutil.resolve_name(f"shardrec.{module}:{name}")


def test_the_commands_take_the_options():
    commands = typer.main.get_command(app).commands
    for name, options in RELEASED["commands"].items():
        assert {*options.split()} <= {option for parameter in commands[name].params for option in parameter.opts}


def test_the_calls_take_the_arguments_in_the_same_order():
    for name, arguments in RELEASED["calls"].items():
        now = inspect.signature(getattr(api, name)).parameters
        assert {*arguments.split()} <= now.keys()
        placed = [key for key, parameter in now.items() if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
        released = [key for key in arguments.split() if key in placed]
        assert placed[: len(released)] == released


def test_configs_take_the_keys():
    keys = {*Config.model_fields, *settings(Config()), *(f"features.NAME.{key}" for key in Feature.model_fields)}
    assert {*RELEASED["keys"]} <= keys
    for name, options in RELEASED["models"].items():
        assert {*options.split()} <= MODELS[name].options.model_fields.keys()
