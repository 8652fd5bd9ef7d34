"""Finds a job's mistakes before it waits in a queue. It opens no URI, and refuses only what the job would refuse."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from shardrec.launch import cli
from shardrec.launch.jobs.options import JobOptions
from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.trainer.config import loading
from shardrec.trainer.config.schema import Config
from shardrec.trainer.config.trees import model_name

log = logging.getLogger(__name__)

_UsageError: Any = typer.BadParameter.__base__
"""Click's, which Typer does not export, and of which newer versions have their own copy."""


def check_command(command: str, arguments: Sequence[str], scheduler: str, options: JobOptions) -> None:
    parameters = _parse(command, arguments)
    config = _config(parameters["words"] or (), scheduler, options) if "words" in parameters else None
    if command == "train" and parameters["debug"] and options.shape() != (1, 1):
        raise UserError("--debug runs in one process; leave out TorchX's -j.")
    if command == "train" and config:
        config.require("data.train", *([] if parameters["debug"] else ["out"]))


def _parse(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    parser = typer.main.get_command(cli.app).commands[command]  # type: ignore[attr-defined]
    try:
        context = parser.make_context(f"shardrec {command}", list(arguments))
    except typer.Exit:  # It has printed the command's help.
        raise SystemExit(0) from None
    except _UsageError as error:
        raise UserError(f"shardrec {command}: {error.format_message()}") from None
    if context.get_parameter_source("ranks").name == "COMMANDLINE":
        raise UserError("--ranks cannot be used under TorchX, which starts the ranks itself. Give -j before the --.")
    return context.params


def _config(words: Sequence[str], scheduler: str, options: JobOptions) -> Config | None:
    """The job's config, or None if only a part of it can be checked here."""
    file, overrides = loading.split_words(words)
    readable = file is None or _is_here(file, scheduler)
    if not readable:
        log.warning("The config file is left for the job to read. Only the overrides are checked now.")
    tree = loading.load_tree(file if readable else None, overrides)
    name = model_name(tree)
    with _importing_from_the_current_folder():
        if name and ":" in name and not _can_import(name, scheduler, options):
            log.warning(f"The model {name} cannot be imported here, so its options are left for the job to check.")
            readable, name = False, None
        if readable:
            return loading.from_tree(tree, Config)
        loading.check_part(tree if name else tree | {"model": None})
    return None


def _is_here(file: str, scheduler: str) -> bool:
    """Whether to read the config, which is a mistake if it is missing."""
    if "://" in file:
        return False
    path = Path(file).expanduser()
    if scheduler == "slurm":  # The nodes share the current folder, and may have disks that this machine has not.
        return not path.is_absolute() or os.path.isdir(path.parent)
    return scheduler == "local" or os.path.isfile(path)


def _can_import(model: str, scheduler: str, options: JobOptions) -> bool:
    if scheduler == "local" and not options.env:  # The ranks have this environment, so a failure would be theirs too.
        return True
    try:
        catalog.find(model)
    except Exception:  # The user's module may want anything that only the nodes have, such as a GPU.
        return False
    return True


@contextmanager
def _importing_from_the_current_folder() -> Iterator[None]:
    """As the command does."""
    sys.path.append(os.getcwd())
    try:
        yield
    finally:
        sys.path.remove(os.getcwd())
