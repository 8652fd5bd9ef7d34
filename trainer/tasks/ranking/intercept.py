"""Fits a model's intercept again, where a few rows hold much of the weight.

At the optimum, the weighted mean of the scores is that of the labels. Steps that seldom meet a heavy row end far from
it, though each is unbiased. One number added to every prediction restores it, and changes no order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardrec.models.inputs import LABEL, WEIGHT
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.partition import Span
from shardrec.trainer.data.reader import Seed, Source
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.scans import own_rows, own_span, position_hashes
from shardrec.trainer.run.fitted import Fitted, once
from shardrec.trainer.run.progress import Diverged
from shardrec.trainer.sampling.reservoir import sample_size
from shardrec.trainer.tasks.inference import Inference
from shardrec.trainer.tasks.ranking.evaluator import NOT_FINITE
from shardrec.trainer.tasks.ranking.labels import stored_weights, training_rows

_SAMPLE_ROWS = 50_000
_UNEVEN = 0.5
"""Weights that leave less than this effective share of the rows are worth a pass to fit the intercept."""


def fit_shift(fitted: Fitted, inference: Inference) -> float:
    if not (sample := _weighted_sample(fitted)):
        return 0.0
    objective, mine = inference.engine.network.objective, [found for _, found in inference.predictions(sample)]
    predictions = torch.from_numpy(np.concatenate([part for parts in fitted.ranks.gather(mine) for part in parts]))
    if not predictions.isfinite().all():
        raise Diverged(NOT_FINITE)
    return sample.shift(predictions - objective.shift - math.log(fitted.config.negatives.already_kept), objective.score)


@dataclass
class WeightedSample:
    """Training rows drawn in proportion to their weights, as a `Source` that every rank holds."""

    drawn: Rows
    """Their weights are divided by their chances. A heavy row is certain to be among them."""
    label_mean: float
    """Weighted, over all the rows."""

    def __post_init__(self) -> None:
        self.rows = len(self.drawn)

    @classmethod
    def of(cls, source: Source, mean_weight: float, wanted: int, ranks: Ranks) -> "WeightedSample":
        """The same rows for any rank count."""
        position, _ = own_span(source.rows, ranks)
        total, mine, labels = mean_weight * source.rows, [], 0.0
        for rows in own_rows(source, ranks):
            weights = rows[WEIGHT].astype(np.float64)
            chances = np.minimum(1, wanted * weights / total)
            chosen = np.flatnonzero(position_hashes(position, len(rows)) / 2.0**64 < chances)
            mine.append(rows.take(chosen).plus({WEIGHT: (weights[chosen] / chances[chosen]).astype(np.float32)}))
            labels += float(weights @ rows[LABEL])
            position += len(rows)
        return cls(
            Rows.concat([rows for part in ranks.gather(mine) for rows in part]), sum(ranks.gather(labels)) / total
        )

    def read(self, spans: Sequence[Span], seed: Seed | None = None) -> Iterator[Rows]:
        return (self.drawn.slice(start, stop) for start, stop in spans)

    def shift(self, predictions: Tensor, score: Callable[[Tensor], Tensor]) -> float:
        """What to add to the rows' `predictions`, so that the weighted mean of their scores is the labels'."""
        predictions, weights = predictions.double(), torch.tensor(self.drawn[WEIGHT], dtype=torch.float64)
        high = float(predictions.abs().max()) + abs(self.label_mean) + 20  # A sigmoid is flat beyond 20.
        low = -high
        for _ in range(50):
            middle = (low + high) / 2
            too_low = weights @ score(predictions + middle) < self.label_mean * weights.sum()
            low, high = (middle, high) if too_low else (low, middle)
        return low


@once
def _weighted_sample(fitted: Fitted) -> WeightedSample | None:
    if not fitted.config.data.weight or fitted.config.negatives.draw:
        return None
    if (weights := stored_weights(fitted)).effective_share >= _UNEVEN:
        return None
    size = int(np.clip(sample_size(fitted.train.values_per_row(fitted.features.columns())), 4000, _SAMPLE_ROWS))
    return WeightedSample.of(training_rows(fitted), weights.mean, size, fitted.ranks)
