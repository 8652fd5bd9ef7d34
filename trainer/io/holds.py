"""Lets the readers of a local folder put off its deletion. They write nothing, and a hold ends with its process."""

import fcntl
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from shardrec.trainer.io.storage import Location


def hold(marker: Location, owner: object) -> None:
    """For as long as `owner` lives. It does nothing on a store without locks."""
    if marker.local:
        with suppress(OSError):
            file = open(marker.path, "rb")  # noqa: SIM115
            weakref.finalize(owner, file.close)
            fcntl.flock(file, fcntl.LOCK_SH)


@contextmanager
def unless_held(marker: Location) -> Iterator[bool]:
    """Whether the folder may be deleted. If so, no hold begins until the block ends."""
    with ExitStack() as stack:
        free = True
        try:
            if marker.local:
                fcntl.flock(stack.enter_context(open(marker.path, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            free = not isinstance(error, BlockingIOError)
        yield free
