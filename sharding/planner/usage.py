"""How often a step reads each part of a table."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_GROUPS = 2000
"""Of adjacent rows. They grow with the row's number, as stripes do."""


@dataclass(frozen=True)
class Usage:
    ids: float
    """That an example looks up in the table, on average."""
    rows: int
    counts: np.ndarray | None = None
    """Of each row in the data. Without them, row n is read in proportion to 1 / (n + 1), as Zipf's law has it."""

    def reads(self, examples: int, first: np.ndarray, distinct: bool) -> np.ndarray:
        """The ids that so many examples are expected to hold, in the stripes that start at the rows `first`."""
        edges, groups, rows, shares = self._classes
        each = shares * examples * self.ids
        by_group = np.bincount(groups, rows * (-np.expm1(-each) if distinct else each), len(edges) - 1)
        before = np.append(0, by_group.cumsum())
        return np.diff(np.interp(first, edges, before), append=before[-1])

    @cached_property
    def _classes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The groups' edges. Then, for each class of about equally frequent rows in a group: the group, how many rows
        it has, and the share of all ids that falls on one of them.
        """
        length = self.rows if self.counts is None else len(self.counts)
        edges = np.unique(np.geomspace(1, length + 1, _GROUPS).round().astype(np.int64)) - 1
        groups, rows = np.arange(len(edges) - 1), np.diff(edges)
        if self.counts is None:
            weights = 2 / (edges[:-1] + edges[1:] + 1)
        else:
            _, doublings = np.frexp(self.counts)
            classes = groups.repeat(rows) * 64 + doublings.clip(0, 63)
            sizes = np.bincount(classes)
            used = np.flatnonzero(sizes)
            groups, rows, weights = used // 64, sizes[used], np.bincount(classes, self.counts)[used] / sizes[used]
        return edges, groups, rows, weights / (weights @ rows)
