"""The folder of a comparison or a search, which holds its runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shardrec.models.errors import UserError
from shardrec.models.options import Affects
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.io.lock import lock
from shardrec.trainer.io.storage import Location

FITTING = Affects.DATA | Affects.FEATURES
"""Runs that agree on these can share their fitted features."""


@contextmanager
def study_folder(out: str, command: str, ranks: Ranks) -> Iterator[Location]:
    """Takes a new folder or one that `command` made, for this job alone."""
    root = Location.of(out)

    def take(stack: ExitStack) -> None:
        marker = root / f".shardrec-{command}"
        if not marker.exists() and (root.is_file() or any(not c.name.startswith(".") for c in root.children())):
            raise UserError(f"{root} is in use, and not by shardrec {command}. Give a new folder as out.")
        stack.enter_context(lock(root))
        marker.write(b"")

    with ExitStack() as stack:
        ranks.from_leader(lambda: take(stack))
        yield root
