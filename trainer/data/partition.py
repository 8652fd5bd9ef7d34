"""Divides the unread rows of an epoch among the ranks, so that all take the same number of steps.

An epoch is one order of all its rows, the same for any rank count. A position in it is the list of spans not yet
trained on, so a run can resume on other ranks and still see every row once.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, repeat

Span = tuple[int, int]


def within(spans: Sequence[Span], start: int, stop: int) -> list[Span]:
    """Rows `start` to `stop` of the spans laid end to end."""
    chosen, passed = [], 0
    for first, last in spans:
        low, high = max(first, first + start - passed), min(last, first + stop - passed)
        if low < high:
            chosen.append((low, high))
        passed += last - first
    return chosen


def spaced_spans(rows: int, wanted: int, places: int, starts: Sequence[int] | None = None) -> list[Span]:
    """About `wanted` rows from evenly spaced places, since files may be sorted. A span begins at one of `starts`."""
    if rows <= wanted:
        return [(0, rows)]
    starts = starts or range(rows)
    firsts = sorted({starts[len(starts) * place // places] for place in range(places)})
    return [(first, min(limit, first + wanted // len(firsts))) for first, limit in pairwise([*firsts, rows])]


class EpochPartition:
    """Each rank gets one span of the spans, so it opens few files. Every step but the last has `batch` rows."""

    def __init__(self, spans: Sequence[Span], batch: int, ranks: int) -> None:
        self.spans, self.batch, self.ranks = spans, batch, ranks
        self.rows = sum(stop - start for start, stop in spans)
        self.steps = -(-self.rows // batch)
        self.last = self.rows - (self.steps - 1) * batch

    def step_rows(self, step: int) -> int:
        return self.batch if step < self.steps - 1 else self.last

    def sizes(self, rank: int) -> Iterator[int]:
        """The rank's rows in each step."""
        return chain(repeat(self._part(self.batch, rank), self.steps - 1), [self._part(self.last, rank)])

    def share(self, rank: int, after: int = 0) -> list[Span]:
        """The rank's rows, but for those of its first `after` steps."""
        start, stop = (
            (self.steps - 1) * self._before(self.batch, r) + self._before(self.last, r) for r in (rank, rank + 1)
        )
        return within(self.spans, start + after * self._part(self.batch, rank), stop) if after < self.steps else []

    def unread(self, after: int) -> list[Span]:
        return [span for rank in range(self.ranks) for span in self.share(rank, after)]

    def _part(self, rows: int, rank: int) -> int:
        return rows // self.ranks + (rank < rows % self.ranks)

    def _before(self, rows: int, rank: int) -> int:
        return rank * (rows // self.ranks) + min(rank, rows % self.ranks)
