"""Keeps two jobs from writing one run folder, and one from deleting what another reads."""

import fcntl
import logging
import random
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import filelock
from pyarrow import fs

from shardrec.models.errors import TransientError, UserError
from shardrec.trainer.io.storage import Location

LEASE_SECONDS: float = 60

log = logging.getLogger(__name__)


@contextmanager
def lock(folder: Location) -> Iterator[Callable[[], None]]:
    """Gives a function to call before each write that matters. It raises if the lock has been lost."""
    if not folder.local:
        with Lease(folder) as lease:
            yield lease.renew
        return
    folder.make_folder()
    held = filelock.FileLock((folder / ".lock").path)  # The operating system frees it when its holder dies.
    try:
        held.acquire(timeout=2)  # The ranks of a killed launcher take a moment to follow it.
    except filelock.Timeout:
        raise _taken(folder) from None
    try:
        yield lambda: None
    finally:
        held.release()


class Lease:
    """A lock for a store that has none: a file of the job's own, which lapses unless it is rewritten.

    A job writes its file and then lists the others', so of two that start together at least one sees the other. Ages
    are differences of the store's own timestamps, so the hosts' clocks need not agree.
    """

    def __init__(self, run: Location) -> None:
        self.run, self.folder = run, run / ".lease"
        self.renewed = 0.0
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def __enter__(self) -> "Lease":
        seen: dict[str, int] = {}
        while rivals := self._bid():
            self.file.delete()
            if any(seen.get(rival.path, rival.mtime_ns) != rival.mtime_ns for rival in rivals):
                raise _taken(self.run)
            if not seen:
                log.info(f"Another job has locked this run. If it is dead, its lease ends within {LEASE_SECONDS} s.")
            seen = {rival.path: rival.mtime_ns for rival in rivals}
            time.sleep(LEASE_SECONDS * random.SystemRandom().uniform(0.02, 0.06))
        self._keeper = threading.Thread(target=self._keep, name="lease", daemon=True)
        self._keeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._keeper.join()
        with suppress(OSError):  # Then it lapses.
            self.file.delete()

    def renew(self) -> None:
        with self._renewing:
            start = time.time()
            if self.file.exists():
                self.file.write(b"")
                # After a long pause, another job may be taking over at this very moment.
                if time.time() - self.renewed < LEASE_SECONDS * 0.8 or not self._rivals():
                    self.renewed = start
                    return
                self.file.delete()
            raise TransientError(f"{self.run}: this job's lease lapsed, and another job took the run over.")

    def _bid(self) -> list[Any]:
        """Each bid has a new name, so that a job that is waiting is not taken for a holder that is renewing."""
        self.file, self.renewed = self.folder / uuid.uuid4().hex, time.time()
        self.file.write(b"")
        return self._rivals()

    def _rivals(self) -> list[Any]:
        """The other leases that are still good. Lapsed ones are deleted, which tells their holders."""
        store = self.folder.filesystem
        leases = {info.path: info for info in store.get_file_info(fs.FileSelector(self.folder.path)) if info.is_file}
        if self.file.path not in leases:
            return list(leases.values())
        oldest = leases.pop(self.file.path).mtime_ns - LEASE_SECONDS * 1e9
        for info in leases.values():
            if info.mtime_ns < oldest:
                with suppress(FileNotFoundError):
                    store.delete_file(info.path)
        return [info for info in leases.values() if info.mtime_ns >= oldest]

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with suppress(OSError, UserError):  # The next checkpoint renews too, and reports what is wrong.
                self.renew()


def hold(marker: Location, owner: object) -> None:
    """Puts off the deletion of a local folder while `owner` and its process live. It writes nothing."""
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


def _taken(folder: Location) -> TransientError:
    """The other job may be this one's last attempt, which is still saving."""
    return TransientError(f"{folder}: another job is writing this run.")
