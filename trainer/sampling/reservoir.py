"""Samples of each key's rows, such as an item's or a user's, in bounded memory and the same for any rank count."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.hashing import mix
from shardrec.trainer.data.reader import Source
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.scans import own_rows, own_span, position_hashes

PRIORITY = "@priority"
"""A hash of the row's position. A key keeps its rows of the lowest."""
COUNT = "@count"
"""Summed over the rows that a key keeps, how many it has in the data."""

_PAIRED_ROWS = 32
"""For each key. More would let a few heavy keys speak for all."""
_SAMPLE_ROWS = 200_000
_SAMPLE_VALUES = 4_000_000

Pairs = tuple[np.ndarray, np.ndarray]


def prioritised(source: Source, ranks: Ranks) -> Iterator[Rows]:
    """This rank's rows, as a reservoir takes them."""
    position, _ = own_span(source.rows, ranks)
    for rows in own_rows(source, ranks):
        yield rows.plus({PRIORITY: position_hashes(position, len(rows)), COUNT: np.ones(len(rows))})
        position += len(rows)


def sample_size(values_per_row: float) -> int:
    return int(max(1000, min(_SAMPLE_ROWS, _SAMPLE_VALUES // values_per_row)))


def run_starts(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys starts."""
    return np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))


@dataclass
class Reservoir:
    """Keeps every key, with as many rows for each as fit in `size` together, and at least `least` if it has them."""

    key: str
    size: int
    least: int
    parts: list[Rows] = field(default_factory=list)

    def add(self, rows: Rows) -> None:
        self.parts.append(rows)
        if sum(map(len, self.parts)) >= 2 * len(self.parts[0]):
            self.rows()

    def merge(self, other: Self) -> Self:
        self.parts += other.parts
        if self.parts:
            self.rows()
        return self

    def rows(self) -> Rows:
        """A key's rows are together, in random order."""
        rows = Rows.concat(self.parts)
        order = np.lexsort((rows[PRIORITY], self._order(rows[self.key])))
        starts = run_starts(rows[self.key][order])
        counts = np.zeros(len(rows))
        counts[starts] = np.add.reduceat(rows[COUNT][order], starts)
        places = np.arange(len(rows)) - np.repeat(starts, np.diff(starts, append=len(rows)))
        kept = self._kept(places, counts[starts])
        self.parts = [rows.take(order[kept]).plus({COUNT: counts[kept]})]
        return self.parts[0]

    def _order(self, keys: np.ndarray) -> np.ndarray:
        return keys

    def _kept(self, places: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """`places` numbers the rows within each key, and `counts` has one entry for each key."""
        fitting = bisect_right(range(1, self.size + 1), self.size, key=lambda most: np.minimum(counts, most).sum())
        return np.flatnonzero(places < max(fitting, self.least))


@dataclass
class PairSample(Reservoir):
    """Keeps some rows of randomly chosen keys, `size` in all. A plain sample of large data holds few keys twice."""

    least: int = _PAIRED_ROWS

    def pairs(self, differing: str) -> tuple[Rows, Pairs, Pairs]:
        """The rows, random pairs of them with one key but not one value of `differing`, and as many of any rows."""
        rows = self.rows()
        keys, others = rows[self.key], rows[differing]
        firsts = np.flatnonzero((keys[1:] == keys[:-1]) & (others[1:] != others[:-1]))
        return rows, (firsts, firsts + 1), (firsts, np.random.default_rng(0).permutation(len(rows))[firsts])

    def _order(self, keys: np.ndarray) -> np.ndarray:
        return mix(keys)

    def _kept(self, places: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return np.flatnonzero(places < self.least)[: self.size]
