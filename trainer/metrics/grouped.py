"""Metrics within groups, such as users, whose rows may lie on any rank."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.hashing import mix
from shardrec.trainer.metrics.metric import Metric, Metrics
from shardrec.trainer.metrics.retrieval import caught_and_ndcg

PARTITION_ROWS = 1 << 20
_RECORD = np.dtype([("group", "i8"), ("score", "f4"), ("label", "f4"), ("weight", "f4")])


class GroupedMetrics:
    """Rows wait on local disk, in partitions by group. Each partition is then gathered and sorted on one rank.

    `gauc` is the mean of the groups' AUCs, each weighted by its rows' weight; a group with one class is skipped.
    `hr@k` is the share of groups with a positive in their top k, and `ndcg@k` the mean NDCG, both over the groups that
    have a positive. There, a positive ranks below the negatives that it ties with.
    """

    def __init__(self, rows: int, ranks: Ranks, top: int) -> None:
        self.ranks, self.top = ranks, top
        self.partitions = -(-rows // PARTITION_ROWS)
        self.folder = tempfile.TemporaryDirectory(prefix="shardrec-groups-")
        self.waiting: list[np.ndarray] = []

    @staticmethod
    def metrics(top: int) -> list[Metric]:
        return [Metric("gauc"), Metric(f"hr@{top}"), Metric(f"ndcg@{top}")]

    def add(self, groups: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        self.waiting.append(np.rec.fromarrays([groups, scores, labels, weights], dtype=_RECORD)[weights > 0])
        if sum(map(len, self.waiting)) > PARTITION_ROWS:
            self._spill()

    def result(self) -> Metrics:
        self._spill()
        sums = np.zeros(7)
        with self.folder:
            for partition in range(self.partitions):
                path = Path(self.folder.name, str(partition))
                mine = np.fromfile(path, _RECORD) if path.exists() else np.zeros(0, _RECORD)
                if parts := self.ranks.gather_to(partition % self.ranks.size, mine):
                    sums += _sum_groups(np.concatenate(parts), self.top)
        auc, weight, used, skipped, hits, ndcg, rankable = self.ranks.sum(torch.from_numpy(sums)).tolist()
        return {
            "gauc": auc / weight if weight else None,
            "groups": int(used),
            "groups_skipped": int(skipped),
            f"hr@{self.top}": hits / rankable if rankable else None,
            f"ndcg@{self.top}": ndcg / rankable if rankable else None,
        }

    def _spill(self) -> None:
        records, self.waiting = np.concatenate([np.zeros(0, _RECORD), *self.waiting]), []
        partitions = mix(np.ascontiguousarray(records["group"])) % np.uint64(self.partitions)
        order = np.argsort(partitions)
        numbers, starts = np.unique(partitions[order], return_index=True)
        for number, part in zip(numbers, np.split(records[order], starts[1:])):
            with Path(self.folder.name, str(number)).open("ab") as file:
                part.tofile(file)


def _sum_groups(records: np.ndarray, top: int) -> np.ndarray:
    if not len(records):
        return np.zeros(7)
    records = records[np.lexsort((records["label"], -records["score"], records["group"]))]
    new_group = np.concatenate([[True], records["group"][1:] != records["group"][:-1]])
    group, starts = np.cumsum(new_group) - 1, np.flatnonzero(new_group)
    ties = np.flatnonzero(new_group | np.concatenate([[True], records["score"][1:] != records["score"][:-1]]))

    labels, weights = records["label"].astype(np.float64), records["weight"].astype(np.float64)
    positive, negative = np.add.reduceat(weights * labels, ties), np.add.reduceat(weights * (1 - labels), ties)
    positives, negatives = np.bincount(group[ties], positive), np.bincount(group[ties], negative)
    above = np.cumsum(positive) - positive / 2 - (np.cumsum(positives) - positives)[group[ties]]
    used = (positives > 0) & (negatives > 0)
    aucs = np.bincount(group[ties], negative * above)[used] / (positives * negatives)[used]
    sizes = (positives + negatives)[used]

    relevant = np.flatnonzero(labels > 0.5)
    wanted = np.bincount(group[relevant], minlength=len(starts))
    caught, ndcg = caught_and_ndcg(group[relevant], relevant - starts[group[relevant]], wanted, top)
    ranked = [np.count_nonzero(caught), ndcg.sum(), np.count_nonzero(wanted)]
    return np.array([(aucs * sizes).sum(), sizes.sum(), used.sum(), (~used).sum(), *ranked])
