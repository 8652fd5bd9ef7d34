"""Weighted draws, many at once."""

import numpy as np

from shardrec.trainer.data.rows import offsets_of

_INSIDE = 1e-5
"""Keeps a point from being rounded up to the end of its group."""


class WeightedSampler:
    """Draws one of a group's `values` in proportion to its weight. `groups` is sorted, and weights are above zero.

    A group of n values is laid out over n unit cells, and each cell knows the first value that reaches into it. That
    answers most draws at once, and the others are searched for.
    """

    def __init__(self, values: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int) -> None:
        sizes = np.bincount(groups, minlength=count)
        self.values, self.offsets = values, offsets_of(sizes)
        cells = sizes / np.bincount(groups, weights, count).clip(min=np.finfo(float).tiny)
        self.ends = np.cumsum(weights * cells[groups])
        np.clip(self.ends, self.offsets[groups], self.offsets[1:][groups], out=self.ends)
        filled = self.offsets[1:][sizes > 0]
        self.ends[filled - 1] = filled  # Rounding in the sum must not lend a group to its neighbour.
        first = np.searchsorted(self.ends, np.arange(len(values)), side="right")
        self.first = first.astype(np.int32 if len(values) < 2**31 else np.int64)

    @classmethod
    def of(cls, weights: np.ndarray, groups: np.ndarray | None = None) -> "WeightedSampler":
        """Draws places in `weights`. `groups`, in any order, holds the group of each; by default there is one."""
        groups = np.zeros(len(weights), np.int32) if groups is None else groups
        places = np.flatnonzero(weights > 0)
        places = places[np.argsort(groups[places], kind="stable")].astype(np.int32)
        return cls(places, weights[places].astype(np.float64), groups[places], int(groups.max()) + 1)

    def draw(self, groups: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """One value for each of `groups`, and 0 for a group without any."""
        flat = groups.ravel()
        starts, stops = self.offsets.take(flat), self.offsets[1:].take(flat)
        sizes = stops - starts
        points = np.minimum(starts + random.random(len(flat)) * sizes, stops - _INSIDE)
        places = self.first.take(points.astype(np.int64), mode="clip")
        further = np.flatnonzero(self.ends.take(places) <= points)
        places[further] = np.searchsorted(self.ends, points[further], side="right")
        return np.where(sizes > 0, self.values.take(places), 0).reshape(groups.shape)

    def sample(self, shape: int | tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        """Values of the first group."""
        return self.draw(np.zeros(shape, np.int32), random)
