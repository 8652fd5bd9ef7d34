"""What the tasks on an item graph share."""

from functools import cached_property
from typing import TypeVar

import numpy as np

from shardrec.models.retrieval.catalog import GraphOptions
from shardrec.trainer.config.features import Feature
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.sampling.graph import Graph
from shardrec.trainer.tasks.item_vectors import EDGES, ItemVectorTask

WEIGHT_COLUMN = "weight"

GraphOptionsT = TypeVar("GraphOptionsT", bound=GraphOptions)


class GraphTask(ItemVectorTask[GraphOptionsT]):
    @cached_property
    def graph(self) -> Graph:
        """Each rank holds all of it, so that a walk needs no messages."""
        data = self.dataset(self.config.data.train)
        weight = self.config.data.weight or (WEIGHT_COLUMN if WEIGHT_COLUMN in data.types else None)
        chunks = self.edges(data, weight).read([(0, data.rows)])
        edges = ((rows[EDGES[0]].values, rows[EDGES[1]].values, rows[EDGES[2]].values) for rows in chunks)
        return Graph(edges, self.space.rows, self.options.directed)

    def training_features(self, data: Dataset) -> list[Feature]:
        if not self.holds_edges(data):
            self.refuse("model.source", "model.target", why=" with sessions")
            return super().training_features(data)
        self.refuse("model.times", why=" with edges")
        return [Feature(type="id", column=column) for column in self.edge_columns]

    def count(self, data: Dataset) -> np.ndarray:
        """Scaled to a mean of one for each edge, whatever the unit of the weights."""
        strength = self.graph.strength
        return strength * (len(self.graph.steps.values) / (strength.sum() or 1))
