"""How well item vectors tell hidden edges from other pairs."""

from collections.abc import Sequence

import numpy as np

from shardrec.models.inputs import MISSING_ROW, UNSEEN_ROW
from shardrec.trainer.data.hashing import mix
from shardrec.trainer.data.sketch import ScoreSketch
from shardrec.trainer.metrics.metric import Metrics
from shardrec.trainer.metrics.retrieval import ListMetrics
from shardrec.trainer.sampling.lists import as_lists
from shardrec.trainer.search.exact import ExactTopK, in_step


class LinkMetrics:
    """Each edge's cosine is set against that of its source with a random item that training reached.

    `auc` is over the edges with both ends reached. `cold_auc` is over those where one end is known only from
    `data.items`, which is then taken as the source. The list metrics seek each target among all items but its source.
    """

    def __init__(self, catalogue: ExactTopK, warm: np.ndarray, cuts: Sequence[int]) -> None:
        self.catalogue, self.warm, self.rivals = catalogue, warm, np.flatnonzero(warm)
        self.lists = ListMetrics(cuts)
        self.sketches = {"auc": ScoreSketch(), "cold_auc": ScoreSketch()}

    def add(self, sources: np.ndarray, targets: np.ndarray, batch: int) -> None:
        """All ranks call it together, each with its own edges. An item is no neighbour of itself."""
        real = (np.minimum(sources, targets) != MISSING_ROW) & ((sources != targets) | (sources == UNSEEN_ROW))
        edges = np.stack([sources[real], targets[real]]).astype(np.int64)
        parts = (edges[:, start : start + batch] for start in range(0, edges.shape[1], batch))
        for part in in_step(parts, edges[:, :0], self.catalogue.ranks):
            self._add(*part)

    def result(self) -> Metrics:
        ranks = self.catalogue.ranks
        aucs = {name: ranks.from_leader(ranks.merge(s, ScoreSketch.merge).auc) for name, s in self.sketches.items()}
        return aucs | self.lists.result(ranks)

    def _add(self, sources: np.ndarray, targets: np.ndarray) -> None:
        # The edge picks its rival, so the result depends on neither the order of the rows nor the ranks.
        rivals = self.rivals[mix(sources << 32 | targets) % np.uint64(len(self.rivals))]
        source, target, rival = np.split(self.catalogue.fetch(np.concatenate([sources, targets, rivals])), 3)
        _, found = self.catalogue.top(source, self.lists.cuts[-1], as_lists(sources))
        self.lists.add(found, as_lists(targets))

        warm_source, warm_target = self.warm[sources], self.warm[targets]
        query = np.where((warm_source & ~warm_target)[:, None], target, source)
        scores = np.stack([(source * target).sum(axis=1), (query * rival).sum(axis=1)])
        one_cold = (warm_source != warm_target) & query.any(axis=1)
        for name, chosen in {"auc": warm_source & warm_target, "cold_auc": one_cold}.items():
            positive = np.repeat([1.0, 0.0], np.count_nonzero(chosen))
            self.sketches[name].add(scores[:, chosen].ravel(), positive, 1 - positive)
