"""Ends a job whose rank has died, frozen or got stuck, or whose GPU or network hangs, with one message that says so.

A collective cannot say whom it is waiting for. So each rank keeps a socket to rank 0, and a thread sends its heartbeat
there once a second. Rank 0 judges the others, and they judge rank 0.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn

from shardrec.sharding.distributed.heartbeat import Effort, Heartbeat, main_thread_place
from shardrec.sharding.distributed.stall import Stall, stuck_seconds

if TYPE_CHECKING:
    from shardrec.sharding.distributed.backlog import Backlog

_DEATH_BEATS = 5
"""A rank that ends without a farewell is given this long, in case the whole job is ending."""


class Watchdog:
    """Time is counted in this rank's own beats, so a job that is suspended as a whole wakes unharmed."""

    running: "Watchdog | None" = None
    """The watchdog of the job that this process has joined."""

    def __init__(self, rank: int, hosts: Sequence[str], peers: dict[int, socket.socket], backlog: "Backlog") -> None:
        self.rank, self.hosts, self.peers, self.backlog = rank, hosts, peers, backlog
        self.limit = stuck_seconds()
        self.report: Callable[[str], None] | None = None
        """Takes the job's last message on every rank. Without it, one rank prints the message."""
        self.heartbeats = dict.fromkeys([rank, *peers], Heartbeat())
        self.silence = dict.fromkeys(peers, 0)
        self.dead: list[int] = []
        self._waits: dict[int | None, int] = {}
        """The number of the message for which each thread waits."""
        self._messages = count(1)
        self._closed = threading.Event()
        self._sending, self._ending = threading.Lock(), threading.Lock()
        for peer in peers:
            threading.Thread(target=self._listen, args=(peer,), name="watch", daemon=True).start()
        self._beater = threading.Thread(target=self._beat, name="watch", daemon=True)
        self._beater.start()
        Watchdog.running = self

    @contextmanager
    def waiting(self) -> Iterator[None]:
        thread = threading.get_ident()
        self._waits[thread] = next(self._messages)
        try:
            yield
        finally:
            self._waits.pop(thread, None)

    def close(self) -> None:
        """Tells the others that this rank's end is no fault."""
        if not self._closed.is_set():
            self._closed.set()
            self._beater.join()
            self.backlog.close()
            self._send(left=True)
            Watchdog.running = None

    def fail(self, message: str, status: int, certain: bool) -> NoReturn:
        """Ends the job from the main thread. A failure that is not `certain` may stem from another rank's death."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun sends it as soon as one rank has gone.
        if self.rank or not certain:
            time.sleep(1)  # A failure that all ranks share is best told by rank 0, and a death takes a moment to hear.
        if self.dead and not certain:
            self._end(self._death())
        if self.rank and 0 in self.heartbeats and not self.dead:
            self._send(failed=message, status=status)
            time.sleep(10)  # Rank 0 now ends the job.
        self._end(message, status, speak=True)

    def _listen(self, peer: int) -> None:
        with suppress(OSError, ValueError), self.peers[peer].makefile() as lines:
            for note in map(json.loads, lines):
                if self._closed.is_set() or "left" in note:
                    del self.heartbeats[peer]
                    return
                self.silence[peer] = 0
                if "failed" in note:
                    self._end(f"rank {peer}: {note['failed']}", note["status"])
                if "ended" in note:
                    self._end(note["ended"], note["status"], speak=False)
                self.heartbeats[peer] = Heartbeat.from_json(note["heartbeat"])
        self.dead.append(peer)

    def _beat(self) -> None:
        stall, effort, mourning = Stall(self._name), Effort(), 0
        while not self._closed.wait(1):
            self.heartbeats[self.rank] = self._heartbeat(effort)
            self._send(heartbeat=self.heartbeats[self.rank])
            mourning += bool(self.dead)
            if mourning >= min(_DEATH_BEATS, self.limit):
                self._end(self._death())
            heartbeats = self.heartbeats.copy()
            silence = {peer: self.silence[peer] for peer in heartbeats if peer != self.rank}
            for peer, beats in silence.items():
                self.silence[peer] += 1
                if beats >= self.limit:
                    self._end(f"{self._name(peer)} has been silent for {self.limit} s: it is frozen or cut off.")
            verdict = None if self.rank else stall.verdict(heartbeats, self.limit)
            if verdict and 2 * max(silence.values(), default=0) <= self.limit:  # A silent rank's heartbeat is stale.
                self._end(verdict)

    def _heartbeat(self, effort: Effort) -> Heartbeat:
        message = self._waits.get(threading.main_thread().ident, 0)
        return Heartbeat(
            *self.backlog.check(self.limit), bool(self._waits), message, effort.made(), main_thread_place()
        )

    def _end(self, message: str, status: int = 1, speak: bool | None = None) -> NoReturn:
        """The main thread may be inside a collective that will never return, so this ends the process."""
        self._ending.acquire()
        if speak is None:  # Without rank 0, the first rank left on each host speaks.
            speak = self.rank <= 1 or self.hosts[self.rank] != self.hosts[self.rank - 1]
        try:
            if self.report:
                self.report(message)
            elif speak:
                print(f"error: {message}", file=sys.stderr, flush=True)
            if self.rank == 0:
                self._send(ended=message, status=status)
            elif not speak and self.dead:
                time.sleep(2)  # The launcher ends the speaker as soon as one rank exits.
            sys.stdout.flush()
        finally:
            os._exit(status)

    def _send(self, **note: Any) -> None:
        line = json.dumps(note).encode() + b"\n"
        with self._sending:
            for connection in self.peers.values():
                with suppress(OSError):  # Its listener hears of that.
                    connection.sendall(line, socket.MSG_DONTWAIT)

    def _death(self) -> str:
        return f"{self._name(self.dead[0])} has died. Its host's log may say why."

    def _name(self, rank: int) -> str:
        return f"rank {rank} (on {self.hosts[rank]})"


def connect(rank: int, size: int, host: str | None, share: Callable[[Any], Any]) -> dict[int, socket.socket]:
    """Rank 0's sockets to the others, or another rank's to rank 0.

    `host` is rank 0's, or None if all ranks are on this one. `share` gives every rank the value of rank 0.
    """
    if rank:
        port, token = share(None)
        connection = socket.create_connection((host or "127.0.0.1", port))
        connection.sendall(token + rank.to_bytes(4))
        return {0: connection}
    both = host is not None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with socket.create_server(
        ("" if host else "127.0.0.1", 0), family=family, backlog=size, dualstack_ipv6=both
    ) as door:
        _, token = share((door.getsockname()[1], os.urandom(16)))
        door.settimeout(stuck_seconds())
        peers: dict[int, socket.socket] = {}
        while len(peers) < size - 1:
            connection, _ = door.accept()
            connection.settimeout(10)
            with suppress(OSError):
                if (greeting := connection.recv(20, socket.MSG_WAITALL))[:16] == token:
                    connection.settimeout(None)
                    peers[int.from_bytes(greeting[16:])] = connection
        return peers
