"""An item graph in memory, and random walks on it. Nodes are table rows, and row 0 stands for none."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardrec.models.inputs import RESERVED_ROWS
from shardrec.trainer.data.partition import Span
from shardrec.trainer.data.reader import Seed
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.sampling.weighted import WeightedSampler

WALKS = "@walks"
"""[walks, length]. A walk that meets a dead end holds zeros after it."""
EPOCH = "@epoch"

Edges = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Sources, targets and weights."""

_BLOCK = 4096


def summed_edges(chunks: Iterable[Edges], directed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct edge as `source << 32 | target`, in order, and its total weight.

    Repeats are summed as they come, so memory follows the distinct edges and not the rows.
    """
    parts = [(np.zeros(0, np.int64), np.zeros(0))]
    for sources, targets, weights in chunks:
        kept = (np.minimum(sources, targets) >= RESERVED_ROWS) & (weights > 0)
        sources, targets, weights = sources[kept].astype(np.int64), targets[kept].astype(np.int64), weights[kept]
        parts.append((sources << 32 | targets, weights))
        if not directed:
            back = sources != targets
            parts.append((targets[back] << 32 | sources[back], weights[back]))
        if sum(len(keys) for keys, _ in parts[1:]) > max(len(parts[0][0]), 1 << 20):
            parts = [_summed(parts)]
    return _summed(parts)


def _summed(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    keys, weights = (np.concatenate(arrays) for arrays in zip(*parts))
    parts.clear()
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    weights = weights[order]
    del order
    first = np.flatnonzero(np.diff(keys, prepend=-1))
    return keys[first], np.add.reduceat(weights, first)


class Graph:
    def __init__(self, chunks: Iterable[Edges], rows: int, directed: bool) -> None:
        keys, weights = summed_edges(chunks, directed)
        sources, targets = (keys >> 32).astype(np.int32), keys.astype(np.int32)
        del keys
        self.rows = rows
        self.strength = (np.bincount(sources, weights, rows) + np.bincount(targets, weights, rows)) / 2
        """The weight of each node's edges. A long undirected walk visits nodes in proportion to it."""
        self.steps = WeightedSampler(targets, weights, sources, rows)
        self.starts = np.flatnonzero(np.diff(self.steps.offsets)).astype(np.int32)
        """The nodes that an edge leaves."""

    def walk(self, starts: np.ndarray, length: int, random: np.random.Generator) -> np.ndarray:
        """[starts, length]: each step follows an edge in proportion to its weight."""
        walks = np.empty((length, len(starts)), np.int32)
        walks[0] = starts
        for step in range(1, length):
            walks[step] = self.steps.draw(walks[step - 1], random)
        return np.ascontiguousarray(walks.T)


class Walks:
    """An epoch of `rounds` walks from each node. Each round has its own order, and each block its own random stream.

    So a walk depends on the seed and its position alone, whichever rank reads it and wherever a run resumes.
    """

    def __init__(self, graph: Graph, rounds: int, length: int) -> None:
        self.graph, self.length = graph, length
        self.rows = rounds * len(graph.starts)

    def read(self, spans: Sequence[Span], seed: Seed | None = None) -> Iterator[Rows]:
        nodes, order, ordered = len(self.graph.starts), self.graph.starts, -1
        epoch, seed = (seed[-1], seed) if seed else (0, ())
        for start, stop in spans:
            while start < stop:
                turn, place = divmod(start, nodes)
                if seed and turn != ordered:
                    order, ordered = np.random.default_rng([*seed, 3, turn]).permutation(self.graph.starts), turn
                block, skipped = divmod(place, _BLOCK)
                random = np.random.default_rng([*seed, 4, turn, block])
                walks = self.graph.walk(order[block * _BLOCK :][:_BLOCK], self.length, random)[skipped:][: stop - start]
                yield Rows({WALKS: walks, EPOCH: np.full(len(walks), epoch, np.int32)}, len(walks))
                start += len(walks)
