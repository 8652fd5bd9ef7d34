"""Metrics of one prediction for each row."""

import math

import numpy as np
import torch

from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.sketch import ScoreSketch
from shardrec.trainer.metrics.metric import LOWEST, Metric, Metrics

LOG_LOSS = Metric("logloss", LOWEST)


def entropy(rate: float) -> float:
    """The log loss of the best constant."""
    return -sum(p * math.log(p) for p in (rate, 1 - rate) if p > 0)


class BinaryMetrics:
    METRICS = (Metric("auc"), LOG_LOSS, Metric("ne", LOWEST), Metric("calibration", best=1))

    def __init__(self) -> None:
        self.sketch = ScoreSketch()
        self.sums = np.zeros(4)

    def add(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        logits, weights = logits.astype(np.float64), weights.astype(np.float64)
        softplus = np.logaddexp(0, logits)
        each = (softplus - labels * logits, labels, np.exp(logits - softplus))
        self.sums += [weights.sum(), *((weights * values).sum() for values in each)]
        self.sketch.add(logits, weights * labels, weights * (1 - labels))

    def result(self, ranks: Ranks) -> Metrics:
        """`ne` is log loss over that of the best constant; `calibration` is predicted over observed positives."""
        weight, loss, observed, predicted = ranks.sum(torch.from_numpy(self.sums)).tolist()
        constant = entropy(observed / weight) if weight else 0
        return {
            "auc": ranks.from_leader(ranks.merge(self.sketch, ScoreSketch.merge).auc),
            "logloss": loss / weight if weight else None,
            "ne": loss / weight / constant if constant > 0 else None,
            "calibration": predicted / observed if observed else None,
        }


class RegressionMetrics:
    METRICS = (Metric("rmse", LOWEST), Metric("mae", LOWEST), Metric("r2"))

    def __init__(self) -> None:
        self.sums = np.zeros(5)

    def add(self, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        labels = labels.astype(np.float64)
        errors = predictions - labels
        self.sums += [(weights * v).sum() for v in (np.ones_like(labels), errors**2, np.abs(errors), labels, labels**2)]

    def result(self, ranks: Ranks) -> Metrics:
        weight, squared, absolute, total, squares = ranks.sum(torch.from_numpy(self.sums)).tolist()
        if not weight:
            return {"rmse": None, "mae": None, "r2": None}
        spread = squares - total**2 / weight
        r2 = 1 - squared / spread if spread > 1e-12 * squares else None
        return {"rmse": math.sqrt(squared / weight), "mae": absolute / weight, "r2": r2}
