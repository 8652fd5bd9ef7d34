"""Turns SIGTERM into a request to save and stop."""

import signal
import threading

from shardrec.models.errors import UserError


class Preempted(UserError):
    """The run was told to stop, and has saved."""

    status = 128 + signal.SIGTERM


class Preemption:
    def __init__(self) -> None:
        self.requested = False

    def __enter__(self) -> None:
        self._main = threading.current_thread() is threading.main_thread()
        if self._main:
            self._previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "requested", True))

    def __exit__(self, *_: object) -> None:
        if self._main:
            signal.signal(signal.SIGTERM, self._previous)
