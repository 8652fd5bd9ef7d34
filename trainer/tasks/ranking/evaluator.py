"""Evaluates a ranking model. Data with only positives is ranked row by row, each against its own negatives."""

import numpy as np
import torch

from shardrec.models.inputs import LABEL, WEIGHT
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.reader import Source
from shardrec.trainer.metrics.grouped import GroupedMetrics
from shardrec.trainer.metrics.metric import Metric, Metrics
from shardrec.trainer.metrics.pointwise import BinaryMetrics, RegressionMetrics, entropy
from shardrec.trainer.run.fitted import Fitted
from shardrec.trainer.run.progress import Diverged
from shardrec.trainer.tasks.inference import Inference
from shardrec.trainer.tasks.ranking.drawn_negatives import negatives
from shardrec.trainer.tasks.ranking.labels import GROUP, labelled_rows, only_positives, rate_after, target_of

EVALUATION_NEGATIVES = 99
NOT_FINITE = "the model's scores are no longer finite. Lower train.lr or tables.lr."
_USEFUL = 0.999
"""A loss above this share of a constant's is no better than it."""


class RankingEvaluator:
    def __init__(self, fitted: Fitted) -> None:
        self.fitted, self.config, self.ranks = fitted, fitted.config, fitted.ranks
        self.binary = target_of(fitted.config).binary
        self.monitor = "auc" if self.binary else "rmse"

    def metrics(self) -> list[Metric]:
        data = self.config.data
        judged = data.valid or data.test
        ranked = data.group or (judged and only_positives(self.config, self.fitted.data[judged], self.ranks))
        pointwise = BinaryMetrics.METRICS if self.binary else RegressionMetrics.METRICS
        return [*pointwise, *(GroupedMetrics.metrics(data.top_k) if ranked else ())]

    def source(self, data: Dataset) -> Source:
        return self._source(data, only_positives(self.config, data, self.ranks))

    def evaluate(self, inference: Inference, data: Dataset) -> Metrics:
        config, ranks = self.config, self.ranks
        drawn = only_positives(config, data, ranks)
        sampler = negatives(self.fitted).fixed_sampler(EVALUATION_NEGATIVES) if drawn else None
        growth = 1 + EVALUATION_NEGATIVES if drawn else 1
        pointwise = BinaryMetrics() if self.binary else RegressionMetrics()
        grouped = GroupedMetrics(data.rows * growth, ranks, config.data.top_k) if drawn or config.data.group else None
        count, diverged = 0, False
        for rows, predictions in inference.predictions(self._source(data, drawn), sampler):
            if not np.isfinite(predictions).all():
                diverged = True  # The ranks finish their steps, and then fail together.
                continue
            weights = rows.columns.get(WEIGHT, np.ones(len(rows), np.float32))
            if drawn:
                places = count + np.arange(len(rows)) % (len(rows) // growth)
                rows = rows.plus({GROUP: 1 + places * ranks.size + ranks.rank})
                # Scores are probabilities among as many negatives as training drew, so these count for as much.
                share = np.where(rows[LABEL], 1, (config.negatives.draw or 1) / EVALUATION_NEGATIVES)
                weights = (weights * share).astype(np.float32)
            pointwise.add(predictions, rows[LABEL], weights)
            if grouped:
                grouped.add(rows[GROUP], predictions, rows[LABEL], weights * (rows[GROUP] != 0))
            count += len(rows) // growth
        total, failures = ranks.sum(torch.tensor([count, diverged])).tolist()
        if failures:
            raise Diverged(NOT_FINITE)
        return pointwise.result(ranks) | (grouped.result() if grouped else {}) | {"rows": total}

    def no_better_than_constant(self, metrics: Metrics, training_loss: float | None) -> bool:
        if self.config.negatives.draw and (auc := metrics.get("auc")) is not None:
            return auc <= 0.5  # Log loss would depend on how many negatives the evaluated data happens to list.
        if (ne := metrics.get("ne")) is not None:
            return ne > _USEFUL
        if (r2 := metrics.get("r2")) is not None:
            return 1 - r2 > _USEFUL
        mean = self.fitted.features.statistics["label_mean"]
        constant = entropy(rate_after(mean, self.config.negatives.kept)) if self.binary else 0.5
        return training_loss is not None and training_loss > _USEFUL * constant

    def _source(self, data: Dataset, drawn: bool) -> Source:
        return labelled_rows(self.fitted, data, None if drawn else self.config.data.group, drawn)
