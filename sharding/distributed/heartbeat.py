"""What a rank tells the watchdog about itself once a second."""

import os
import sys
import threading
import time
from typing import Any, NamedTuple

import psutil


class Collective(NamedTuple):
    number: int
    name: str
    started: bool
    """False if the GPU is known not to have reached it."""

    def __str__(self) -> str:
        return f"{self.name} (collective {self.number:,})"


class Heartbeat(NamedTuple):
    exchanges: int = 0
    """Collectives that the host has issued on the tables' group."""
    unfinished: Collective | None = None
    """The oldest of them that has not finished. It is looked for only once their count has long stood still."""
    gpu_seconds: int = 0
    """How long the GPU has been behind with the same work."""
    waiting: bool = False
    """Whether any thread waits for a message from another rank."""
    message: int = 0
    """The number of the message for which the main thread waits, or zero."""
    working: bool = True
    place: str = ""

    @classmethod
    def from_json(cls, values: list[Any]) -> "Heartbeat":
        exchanges, unfinished, *rest = values
        return cls(exchanges, unfinished and Collective(*unfinished), *rest)


class Effort:
    """Whether the process has computed anything. Daemon threads, like a library's pollers, tick over regardless."""

    def __init__(self) -> None:
        self.own = self.total = 0.0

    def made(self) -> bool:
        ours = {thread.native_id for thread in threading.enumerate() if not thread.daemon}
        own = sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ours)
        total = time.process_time()
        made = own != self.own or total - self.total > 0.2
        self.own, self.total = own, total
        return made


def main_thread_place() -> str:
    """Its innermost call outside the standard library."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return (
        f"{frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})" if frame else "exit"
    )
