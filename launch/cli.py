"""The `shardrec` command."""

import gc
import os
import sys

import typer

from shardrec.launch import failure, terminal
from shardrec.launch.commands import benchmark, data, planning, retrieval, scoring, study, training

app = typer.Typer(
    help="Train click-through-rate, ranking and retrieval models on sharded embedding tables.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (training, scoring, data, retrieval, study, planning, benchmark):
    app.add_typer(commands.app)


def main(mistake: int = 1) -> None:
    gc.set_threshold(700, 10, 500)  # Full collections find nothing while torch is imported, and take half a second.
    terminal.set_up()
    sys.path.append(os.getcwd())  # For a model named as `package.module:Class`.
    with failure.reported(mistake):
        app(prog_name="shardrec")


if __name__ == "__main__":
    main()
