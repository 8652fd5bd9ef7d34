"""Columns laid end to end, so that one NumPy call works on them all."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np


class Stack:
    """Where each column lies in a flat array of all their values."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = lengths
        self.bounds = [0, *accumulate(lengths)]
        self._rectangular = len(set(lengths)) == 1

    def shaped(self, values: np.ndarray) -> np.ndarray:
        """A view of the flat array that broadcasts with what `each` gives."""
        return values.reshape(len(self.lengths), self.lengths[0]) if self._rectangular else values

    def each(self, by_column: np.ndarray) -> np.ndarray:
        """A column's entry for each of its values."""
        return by_column[:, None] if self._rectangular else np.repeat(by_column, self.lengths)

    def columns_at(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds[1:], places, side="right")

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        flat = values.ravel()
        return [flat[start:stop] for start, stop in pairwise(self.bounds)]
