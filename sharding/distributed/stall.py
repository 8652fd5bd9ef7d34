"""Tells from the ranks' heartbeats whether a job has hung, and whether a host, a GPU or the network holds it up."""

import os
from collections.abc import Callable, Mapping

from shardrec.sharding.distributed.heartbeat import Collective, Heartbeat

STUCK_SECONDS = "SHARDREC_STUCK_SECONDS"
"""The variable that says how long a rank may be silent or stuck."""

_MOST_NAMED = 8
_GPU_ADVICE = "Look for an Xid error in that host's kernel log."
_NETWORK_ADVICE = "Suspect the network; on GPUs, NCCL_DEBUG=INFO shows which links are in use."


def stuck_seconds() -> int:
    return int(os.environ.get(STUCK_SECONDS, 600))


class Unchanged:
    """Counts the beats for which a value has stayed the same."""

    def __init__(self) -> None:
        self.value: object = None
        self.beats = 0

    def count(self, value: object) -> int:
        self.beats = self.beats + 1 if value == self.value else 0
        self.value = value
        return self.beats


class Stall:
    """Long work on one rank, such as fitting, is not a stall. `name` says what to call a rank."""

    def __init__(self, name: Callable[[int], str]) -> None:
        self.name = name
        self.exchanges, self.messages = Unchanged(), Unchanged()
        self.idle = 0

    def verdict(self, beats: Mapping[int, Heartbeat], limit: int) -> str | None:
        """Takes each second's heartbeats, and gives the job's last message once it has hung for `limit` beats."""
        no_exchange = self.exchanges.count([beat.exchanges for beat in beats.values()]) >= limit
        no_message = self.messages.count([beat.message for beat in beats.values()]) >= limit
        idle = any(beat.waiting for beat in beats.values()) and not any(beat.working for beat in beats.values())
        self.idle = self.idle + 1 if idle else 0
        cause = self._held_exchange(beats, limit) if no_exchange else None
        if not cause and no_message and all(beat.message for beat in beats.values()):
            cause = f"every rank has waited {limit} s for the others, in {beats[min(beats)].place}. {_NETWORK_ADVICE}"
        if not cause and self.idle >= limit and (absent := [rank for rank in beats if not beats[rank].waiting]):
            gpus = [rank for rank in absent if beats[rank].gpu_seconds]
            cause = self._stuck_gpus(gpus, beats, limit) if gpus else self._stuck_hosts(absent, beats, limit)
        return cause and f"{cause} If it is only slow, raise {STUCK_SECONDS}."

    def _held_exchange(self, beats: Mapping[int, Heartbeat], limit: int) -> str | None:
        """A host that waits for its GPU spins, and may have issued more or fewer collectives than the others."""
        unfinished = {rank: beat.unfinished for rank, beat in beats.items() if beat.unfinished}
        oldest = min(unfinished.values(), default=None)
        counts = [beat.exchanges for beat in beats.values()]
        behind = [r for r, beat in beats.items() if beat.exchanges == min(counts) < max(counts) and r not in unfinished]
        if hosts := [rank for rank in behind if not beats[rank].gpu_seconds]:
            return self._stuck_hosts(hosts, beats, limit, oldest)
        if not oldest:
            gpus = behind or [rank for rank, beat in beats.items() if beat.gpu_seconds >= limit]
            return self._stuck_gpus(gpus, beats, limit) if gpus else None
        held = {rank: collective for rank, collective in unfinished.items() if collective.number == oldest.number}
        if absent := sorted(behind + [rank for rank, collective in held.items() if not collective.started]):
            return (
                f"{oldest} has not finished in {limit} s: {self._list(absent)} never started it. The GPU is stuck in "
                f"earlier work, and its host is in {beats[absent[0]].place}. {_GPU_ADVICE}"
            )
        where = "on any rank" if len(held) == len(beats) else f"on {self._list(sorted(held))}"
        return f"{oldest} has not finished in {limit} s {where}, though all have joined it. {_NETWORK_ADVICE}"

    def _stuck_hosts(
        self, ranks: list[int], beats: Mapping[int, Heartbeat], limit: int, collective: Collective | None = None
    ) -> str:
        more = f", as are {len(ranks) - 1} more" if len(ranks) > 1 else ""
        where = f" in {collective}" if collective else ""
        name, place = self.name(ranks[0]), beats[ranks[0]].place
        return f"{name} is stuck in {place}{more}: the others have waited {limit} s{where}."

    def _stuck_gpus(self, ranks: list[int], beats: Mapping[int, Heartbeat], limit: int) -> str:
        return (
            f"the GPU of {self._list(ranks)} has not finished its work in {limit} s, and its host is in "
            f"{beats[ranks[0]].place}. {_GPU_ADVICE}"
        )

    def _list(self, ranks: list[int]) -> str:
        more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
        return ", ".join(map(self.name, ranks[:_MOST_NAMED])) + more
