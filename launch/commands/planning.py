"""plan."""

import json
from typing import Annotated

import typer

from shardrec.launch import api
from shardrec.launch.commands.arguments import AsJson, ConfigWords

app = typer.Typer()


@app.command()
def plan(
    words: ConfigWords = None,
    cluster: Annotated[str, typer.Option(metavar="HOSTSxRANKS", help="Hosts, and GPUs or ranks on each.")] = "1x1",
    gpu: Annotated[
        str | None,
        typer.Option(help="A GPU's name, such as h100, or its memory in GiB. Without it, ranks use the CPU."),
    ] = None,
    host_memory: Annotated[
        float | None, typer.Option(help="GiB on each host. By default 128 for each GPU, or else this machine's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where tables would live on a cluster, each rank's memory and traffic, and a step's time. Needs no GPU."""
    found = api.plan(*words or (), cluster=cluster, gpu=gpu, host_memory=host_memory)
    typer.echo(json.dumps(found.as_json()) if as_json else found.describe(every_table=True))
