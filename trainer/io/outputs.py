"""An output takes a name that is not in use, and appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from shardrec.models.errors import UserError
from shardrec.trainer.io.storage import DRAFT, Location

UNFINISHED = "_UNFINISHED"
"""A folder that holds this file is not read as data."""
_MARKERS = {"train": ".shardrec", "compare": ".shardrec-compare", "tune": ".shardrec-tune"}


def require_unused(place: Location, file: bool = False, drafts: bool = True) -> None:
    """For a folder, or a `file`, as any Parquet name is. Its `drafts` are this job's own, or what a killed one left."""
    taken = place.exists() if file or place.name.endswith(".parquet") else place.is_file()
    if taken or any(not (drafts and child.name.endswith(DRAFT)) for child in place.children()):
        raise UserError(f"{place} already exists. Remove it, or give another name.")


def require_own(folder: Location, command: str | None = None) -> None:
    """For a folder in which `command`, or any, carries on. It holds that command's marker, or nothing visible."""
    names = [] if folder.is_file() else [child.name for child in folder.children()]
    marked = {*names} & ({_MARKERS[command]} if command else {*_MARKERS.values()})
    if folder.is_file() or (not marked and any(not name.startswith(".") for name in names)):
        owner = f"shardrec {command}" if command else "shardrec"
        raise UserError(f"{folder} is in use, and not by {owner}. Give a new folder as out.")


def mark_own(folder: Location, command: str) -> None:
    require_own(folder, command)
    (folder / _MARKERS[command]).write(b"")


@contextmanager
def unfinished(folders: Iterable[Location], job: str = "") -> Iterator[None]:
    """For files that get their names one at a time. If the job dies between two, the folders stay marked."""
    marks = [folder / UNFINISHED for folder in folders]
    for mark in marks:
        mark.write(job.encode())
    yield
    for mark in marks:
        mark.delete()


@contextmanager
def drafted_folder(place: Location, last: str) -> Iterator[Path]:
    """A local folder to fill, which becomes `place` if the block ends without an error.

    An object store cannot rename a folder, so there the file `last` is uploaded last, and says that all are there.
    """
    require_unused(place, drafts=False)
    # Beside its target, so that one rename publishes it. `mkdtemp` would make it private to this user.
    target = os.path.realpath(place.path)
    draft = Location.of(os.path.dirname(target) if place.local else tempfile.gettempdir()).draft()
    draft.make_folder()
    try:
        yield Path(draft.path)
        require_unused(place, drafts=False)
        names = [path.relative_to(draft.path).as_posix() for path in Path(draft.path).rglob("*") if path.is_file()]
        if place.local:
            for name in names:
                (draft / name).sync()
            os.rename(draft.path, target)
        else:
            _upload(draft, sorted(names, key=lambda name: name == last), place)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def _upload(draft: Location, names: list[str], place: Location) -> None:
    try:
        for name in names:
            (draft / name).copy(place / name)
    except BaseException:
        for name in names:
            (place / name).delete()
        raise
