"""PinSage's neighbourhoods: the nodes that short random walks visit most."""

from dataclasses import dataclass

import numpy as np

from shardrec.models.retrieval.catalog import PinSageOptions
from shardrec.models.retrieval.pinsage import layer_keys
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.rows import offsets_of
from shardrec.trainer.sampling.graph import Graph

HARD_CANDIDATES = 16
_BLOCK_VISITS = 1 << 19


@dataclass(frozen=True)
class Neighbours:
    nodes: np.ndarray
    """[rows, neighbours]: most visited first, and 0 where there are no more."""
    weights: np.ndarray
    """Their shares of the visits to them."""
    hard: np.ndarray
    """[rows, HARD_CANDIDATES]: a random choice of the nodes of lower visit ranks, and 0 for a node without any."""

    @classmethod
    def of(cls, graph: Graph, options: PinSageOptions, seed: int, ranks: Ranks) -> "Neighbours":
        """The ranks share the work. Each block of nodes has its own random stream, so their number does not matter."""
        size = max(1, _BLOCK_VISITS // (options.visit_walks * options.visit_length))
        blocks = [np.arange(start, min(start + size, graph.rows)) for start in range(0, graph.rows, size)]
        mine = range(len(blocks) * ranks.rank // ranks.size, len(blocks) * (ranks.rank + 1) // ranks.size)
        parts = [_visit(graph, blocks[block], options, np.random.default_rng([seed, 5, block])) for block in mine]
        return cls(*(np.concatenate(arrays) for arrays in zip(*(part for one in ranks.gather(parts) for part in one))))

    def convolutions(self, nodes: np.ndarray, layers: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """For distinct `nodes`: every node that their vectors depend on, and each layer's dense inputs."""
        dense: dict[str, np.ndarray] = {}
        for layer in reversed(range(layers)):
            around = self.nodes[nodes]
            wider, places = distinct(np.concatenate([nodes, around.ravel()]), leading=len(nodes))
            dense |= dict(zip(layer_keys(layer), (places[len(nodes) :].reshape(around.shape), self.weights[nodes])))
            nodes = wider
        return nodes, dense


def distinct(nodes: np.ndarray, leading: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The distinct nodes, and each node's place among them. The `leading` nodes are distinct, and stay first."""
    values, inverse = np.unique(nodes, return_inverse=True)
    others = np.ones(len(values), bool)
    others[inverse[:leading]] = False
    order = np.concatenate([inverse[:leading], np.flatnonzero(others)])
    places = np.empty(len(values), np.int64)
    places[order] = np.arange(len(values))
    return values[order], places[inverse]


def _visit(
    graph: Graph, nodes: np.ndarray, options: PinSageOptions, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    visited = graph.walk(nodes.repeat(options.visit_walks), options.visit_length + 1, random)[:, 1:]
    visited = visited.reshape(len(nodes), -1)
    pairs = np.arange(len(nodes))[:, None] << 32 | visited
    pairs, visits = np.unique(pairs[(visited > 0) & (visited != nodes[:, None])], return_counts=True)
    owner = pairs >> 32
    # Chance breaks ties: the order of the rows would favour frequent items.
    order = np.argsort(owner * 2.0 * visited.shape[1] - visits + random.random(len(visits)))
    found, visits = np.append(pairs[order].astype(np.int32), np.int32(0)), np.append(visits[order], 0)
    offsets = offsets_of(np.bincount(owner, minlength=len(nodes)))
    starts, stops = offsets[:-1, None], offsets[1:, None]

    top = starts + np.arange(options.neighbours)
    top = np.where(top < stops, top, -1)
    weights = visits[top] / visits[top].sum(axis=1, keepdims=True).clip(min=1)
    lower = stops - starts - options.hard_rank
    hard = starts + options.hard_rank + (random.random((len(nodes), HARD_CANDIDATES)) * lower).astype(np.int64)
    return found[top], weights.astype(np.float32), found[np.where(lower > 0, hard, -1)]
