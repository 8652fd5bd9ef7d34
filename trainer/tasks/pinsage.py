"""Pairs of joined nodes, each with the neighbourhoods that its vector is made from."""

from dataclasses import fields
from typing import Any

import numpy as np

from shardrec.models.inputs import Lookup
from shardrec.models.objectives import Objective
from shardrec.models.retrieval.catalog import PinSageOptions
from shardrec.models.retrieval.objectives import COUNTED, MaxMargin
from shardrec.models.retrieval.pinsage import OWN, QUERIES, SHARED
from shardrec.models.retrieval.sides import WARM
from shardrec.trainer.data.batches import Sampler
from shardrec.trainer.data.reader import Source
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.features.items import side_columns
from shardrec.trainer.sampling.graph import EPOCH, WALKS, Walks
from shardrec.trainer.sampling.lists import spread
from shardrec.trainer.sampling.neighbours import HARD_CANDIDATES, Neighbours, distinct
from shardrec.trainer.sampling.weighted import WeightedSampler
from shardrec.trainer.tasks.graph import GraphTask
from shardrec.trainer.tasks.retrieval import COUNTS


class PinSageTask(GraphTask[PinSageOptions]):
    reads_items = True

    @property
    def neighbours(self) -> Neighbours:
        return Neighbours(*(self.arrays[field.name] for field in fields(Neighbours)))

    def fit(self) -> None:
        super().fit()
        self.arrays |= vars(Neighbours.of(self.graph, self.options, self.config.train.seed, self.ranks))

    def objective(self) -> Objective:
        return MaxMargin(self.options.margin)

    def source(self) -> Source:
        return Walks(self.graph, self.options.walks, 2)

    def sampler(self) -> Sampler:
        options, noise = self.options, WeightedSampler.of(self.arrays[COUNTS] > 0)

        def add_negatives(rows: Rows, random: np.random.Generator) -> Rows:
            pairs, count = rows[WALKS], min(int(rows[EPOCH][0]), options.hard_negatives)
            hard = self.neighbours.hard[pairs[:, :1], random.integers(HARD_CANDIDATES, size=(len(rows), count))]
            shared = noise.sample(options.negatives, random)
            own = np.concatenate([pairs, hard], axis=1)
            nodes, places = distinct(np.concatenate([own.ravel(), shared]))
            own_places = places[: own.size].reshape(own.shape)
            negatives = np.concatenate([hard, np.broadcast_to(shared, (len(rows), len(shared)))], axis=1)
            counted = (negatives > 0) & (negatives != pairs[:, :1]) & (negatives != pairs[:, 1:])
            dense = {QUERIES: own_places[:, 0], OWN: own_places[:, 1:], SHARED: places[own.size :], COUNTED: counted}
            return self._node_rows(nodes, len(rows)).plus(dense)

        return Sampler(add_negatives)

    def inference_length(self, lookup: Lookup) -> int:
        return super().inference_length(lookup) * (1 + self.options.neighbours) ** self.options.layers

    def item_inputs(self, items: np.ndarray) -> Rows:
        return self._node_rows(items, len(items)).plus({QUERIES: np.arange(len(items))})

    def _node_rows(self, nodes: np.ndarray, examples: int) -> Rows:
        needed, dense = self.neighbours.convolutions(nodes, self.options.layers)
        own: dict[str, Any] = {self.options.item: spread(needed, examples), WARM: self.arrays[COUNTS][needed] > 0}
        return Rows(own | side_columns(self.sides, needed, examples) | dense, examples)


TASK = PinSageTask
