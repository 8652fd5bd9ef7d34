"""How often a step reads each part of a table."""

from dataclasses import dataclass, field

import numpy as np

_ZIPF_GROUPS = 500


@dataclass(frozen=True)
class Usage:
    """The rows are in groups, within each of which they are read equally often."""

    ids: float
    """That an example looks up in the table, on average."""
    weights: np.ndarray
    """For each group, in proportion to how often one of its rows is read."""
    edges: np.ndarray | None = None
    """The first row of each group, and the end of the last. Without them, each group is one row."""
    _known: dict[tuple[int, bool, bytes], np.ndarray] = field(default_factory=dict, compare=False)

    @classmethod
    def zipf(cls, ids: float, rows: int) -> "Usage":
        """Row n is read in proportion to 1 / (n + 1)."""
        edges = np.unique(np.geomspace(1, rows + 1, _ZIPF_GROUPS).round()) - 1
        return cls(ids, 2 / (edges[:-1] + edges[1:] + 1), edges)

    def reads(self, examples: int, first: np.ndarray, distinct: bool) -> np.ndarray:
        """The ids that so many examples are expected to hold, in the stripes that start at the rows `first`."""
        key = examples, distinct, first.tobytes()
        if key not in self._known:
            edges = np.arange(len(self.weights) + 1.0) if self.edges is None else self.edges
            sizes = np.diff(edges)
            each = self.weights * (examples * self.ids / (self.weights @ sizes))
            before = np.append(0, np.cumsum(sizes * (-np.expm1(-each) if distinct else each)))
            self._known[key] = np.diff(np.interp(first, edges, before), append=before[-1])
        return self._known[key]
