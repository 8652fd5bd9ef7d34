"""Pairs of joined nodes, each with the neighbourhoods that its vector is made from."""

from dataclasses import fields
from typing import Any

import numpy as np

from shardrec.models.inputs import Lookup
from shardrec.models.retrieval.catalog import PinSageOptions
from shardrec.models.retrieval.objectives import COUNTED, MaxMargin
from shardrec.models.retrieval.pinsage import OWN, QUERIES, SHARED
from shardrec.models.retrieval.sides import WARM
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.datasets import Datasets
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.stream import Examples, Sampler
from shardrec.trainer.run.fitted import Fitted
from shardrec.trainer.sampling.graph import EPOCH, WALKS, Walks
from shardrec.trainer.sampling.lists import spread
from shardrec.trainer.sampling.neighbours import HARD_CANDIDATES, Neighbours, distinct
from shardrec.trainer.sampling.weighted import WeightedSampler
from shardrec.trainer.tasks.item_embeddings.edges import fit_graph, graph_of
from shardrec.trainer.tasks.item_embeddings.task import item_task, side_length
from shardrec.trainer.tasks.retrieval import COUNTS
from shardrec.trainer.tasks.sides import side_columns, sides_of


def fit(config: Config, data: Datasets) -> Fitted:
    fitted = fit_graph(config, data)
    fitted.arrays.update(vars(Neighbours.of(graph_of(fitted), fitted.options, config.train.seed, data.ranks)))
    return fitted


def examples(fitted: Fitted[PinSageOptions]) -> Examples:
    options, noise, neighbours = fitted.options, WeightedSampler.of(fitted.arrays[COUNTS] > 0), neighbours_of(fitted)

    def add_negatives(rows: Rows, random: np.random.Generator) -> Rows:
        pairs, count = rows[WALKS], min(int(rows[EPOCH][0]), options.hard_negatives)
        hard = neighbours.hard[pairs[:, :1], random.integers(HARD_CANDIDATES, size=(len(rows), count))]
        shared = noise.sample(options.negatives, random)
        own = np.concatenate([pairs, hard], axis=1)
        nodes, places = distinct(np.concatenate([own.ravel(), shared]))
        own_places = places[: own.size].reshape(own.shape)
        negatives = np.concatenate([hard, np.broadcast_to(shared, (len(rows), len(shared)))], axis=1)
        counted = (negatives > 0) & (negatives != pairs[:, :1]) & (negatives != pairs[:, 1:])
        dense = {QUERIES: own_places[:, 0], OWN: own_places[:, 1:], SHARED: places[own.size :], COUNTED: counted}
        return _node_rows(fitted, nodes, len(rows)).plus(dense)

    return Examples(Walks(graph_of(fitted), options.walks, 2), Sampler(add_negatives))


def neighbours_of(fitted: Fitted) -> Neighbours:
    return Neighbours(*(fitted.arrays[field.name] for field in fields(Neighbours)))


def item_inputs(fitted: Fitted[PinSageOptions], items: np.ndarray) -> Rows:
    return _node_rows(fitted, items, len(items)).plus({QUERIES: np.arange(len(items))})


def item_length(fitted: Fitted[PinSageOptions], lookup: Lookup) -> int:
    return side_length(fitted, lookup) * (1 + fitted.options.neighbours) ** fitted.options.layers


def _node_rows(fitted: Fitted[PinSageOptions], nodes: np.ndarray, examples: int) -> Rows:
    needed, dense = neighbours_of(fitted).convolutions(nodes, fitted.options.layers)
    own: dict[str, Any] = {fitted.options.item: spread(needed, examples), WARM: fitted.arrays[COUNTS][needed] > 0}
    return Rows(own | side_columns(sides_of(fitted), needed, examples) | dense, examples)


TASK = item_task(fit, examples, item_inputs, item_length, lambda fitted: MaxMargin(fitted.options.margin))
