"""train, init, models and doctor."""

from typing import Annotated

import typer

from shardrec.launch import api
from shardrec.launch.commands.arguments import ConfigWords, Data, RankCount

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
    api.train(*words or (), ranks=ranks, debug=debug)


@app.command()
def init(
    data: Data,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE ...]", show_default=False)] = None,
    out: Annotated[str, typer.Option(help="The file to write, or - to print.")] = "config.yaml",
) -> None:
    """Infer features from DATA, and write them as a config to edit."""
    typer.echo(api.init(data, *overrides or (), out=None if out == "-" else out), nl=False)


@app.command()
def models() -> None:
    """List the models, with their papers and their options' defaults."""
    from shardrec.trainer.config.reference import default_of, meaning_of

    for name, entry in api.models().items():
        typer.echo(f"{name:<14} {entry.paper}")
        for key, field in entry.options.model_fields.items():
            if key != "name":
                typer.echo(f"    model.{f'{key}={default_of(field)}':<28} {meaning_of(field)}")


@app.command()
def doctor() -> None:
    """Check the installation with a real sharded lookup and update."""
    api.doctor(typer.echo)
