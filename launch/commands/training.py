"""train, init, models and doctor."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardrec.launch.commands.arguments import ConfigWords, Data, RankCount
from shardrec.launch.local import on_ranks
from shardrec.models.errors import UserError

if TYPE_CHECKING:
    from shardrec.trainer.config.schema import Config

app = typer.Typer()


@app.command()
def train(
    words: ConfigWords = None,
    ranks: RankCount = 1,
    debug: Annotated[
        bool, typer.Option("--debug", help="A short, checked run in one process, on plain tables.")
    ] = False,
) -> None:
    """Train a model. Running the same command again resumes."""
    from shardrec.trainer.config.loading import load_config

    config = load_config(*words or ())
    check_training(config, debug, ranks)
    on_ranks(ranks, "shardrec.trainer.jobs.debug:debug" if debug else "shardrec.trainer.train:train", config)


def check_training(config: "Config | None", debug: bool, ranks: int) -> None:
    """The machine that submits a job may have no config to read."""
    if debug and ranks > 1:
        raise UserError("--debug runs in one process; leave out --ranks, or TorchX's -j.")
    if config:
        config.require("data.train", *([] if debug else ["out"]))


@app.command()
def init(
    data: Data,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE ...]", show_default=False)] = None,
    out: Annotated[str, typer.Option(help="The file to write, or - to print.")] = "config.yaml",
) -> None:
    """Infer features from DATA, and write them as a config to edit."""
    from shardrec.trainer.config.loading import load_config

    config = load_config(*overrides or ())
    if out != "-" and Path(out).exists():
        raise UserError(f"{out} already exists. Give another name with --out.")
    from shardrec.trainer.jobs.init import starter_config

    text = starter_config([data], config)
    typer.echo(text, nl=False)
    if out != "-":
        Path(out).write_text(text, encoding="utf-8")
        typer.echo(f"Wrote {out}. Train with: shardrec train {out}{'' if config.out else ' out=runs/first'}", err=True)


@app.command()
def models() -> None:
    """List the models, with their papers and their options' defaults."""
    from shardrec.models.catalog import MODELS
    from shardrec.trainer.config.reference import default_of, meaning_of

    for name, entry in MODELS.items():
        typer.echo(f"{name:<14} {entry.paper}")
        for key, field in entry.options.model_fields.items():
            if key != "name":
                typer.echo(f"    model.{f'{key}={default_of(field)}':<28} {meaning_of(field)}")


@app.command()
def doctor() -> None:
    """Check the installation with a real sharded lookup and update."""
    from shardrec.trainer.jobs.doctor import check_installation

    for line in check_installation():
        typer.echo(line)
