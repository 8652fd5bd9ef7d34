"""Readies a ranking model for inference, on a sample of all its training rows.

Batch norm's running statistics describe the last few steps, under weights that have moved since. The intercept wanders
with those steps too, most where clicks are rare or a few rows are heavy. So the statistics are measured again, and one
number is added to every prediction, which makes the mean score that of the labels and changes no order.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardrec.models.inputs import WEIGHT
from shardrec.models.layers.mlp import measuring_statistics
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.partition import within
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.scans import own_rows, own_span, position_hashes
from shardrec.trainer.data.shuffle import Shuffle
from shardrec.trainer.run.fitted import Fitted, once
from shardrec.trainer.run.progress import Diverged
from shardrec.trainer.sampling.reservoir import sample_size
from shardrec.trainer.tasks.inference import Inference, MadeSource
from shardrec.trainer.tasks.ranking.drawn_negatives import training_sampler
from shardrec.trainer.tasks.ranking.evaluator import NOT_FINITE
from shardrec.trainer.tasks.ranking.labels import stored_weights, training_labels, training_rows, training_strata

_SAMPLE_ROWS = 50_000
_STATISTICS_ROWS = 16_384
_WINDOWS = 8
"""The sample comes from so many places in a shuffled epoch, which spares a pass over large data."""
_UNEVEN = 0.5
"""Weights that leave less than this effective share of the rows are worth such a pass, to find every heavy row."""


def calibrate(fitted: Fitted, inference: Inference) -> float:
    # A job that is told to stop finishes this first: the statistics are saved with the weights, and only once.
    _measure_statistics(fitted, replace(inference, check_stop=lambda: None))
    inference.check_stop()
    if fitted.config.negatives.draw:
        return 0.0
    uneven = fitted.config.data.weight and stored_weights(fitted).effective_share < _UNEVEN
    sample = _sample_by_weight(fitted) if uneven else _even_sample(fitted)
    objective = inference.engine.network.objective
    mine = [found for _, found in inference.predictions(MadeSource(len(sample), sample.slice))]
    predictions = torch.from_numpy(np.concatenate([part for parts in fitted.ranks.gather(mine) for part in parts]))
    if not predictions.isfinite().all():
        raise Diverged(NOT_FINITE)
    predictions = predictions.double() - objective.shift - math.log(fitted.config.negatives.already_kept)
    weights = torch.tensor(sample.columns.get(WEIGHT, np.ones(len(sample))), dtype=torch.float64)
    return _shift(predictions, weights, training_labels(fitted).mean, objective.score)


def _measure_statistics(fitted: Fitted, inference: Inference) -> None:
    """On the examples that training would make of the rows."""
    with measuring_statistics(inference.engine.network) as any_norm:
        if any_norm:
            rows, sampler = _even_sample(fitted), training_sampler(fitted)
            examples = len(rows) * (1 + (fitted.config.negatives.draw or 0)) * fitted.config.negatives.keep
            chosen = rows.take(np.arange(0, len(rows), math.ceil(examples / _STATISTICS_ROWS)))
            deque(inference.results(MadeSource(len(chosen), chosen.slice), sampler), maxlen=0)
    inference.engine.share_statistics()


def _shift(predictions: Tensor, weights: Tensor, label_mean: float, score: Callable[[Tensor], Tensor]) -> float:
    """What to add to the `predictions`, so that the weighted mean of their scores is `label_mean`."""
    high = float(predictions.abs().max()) + abs(label_mean) + 20  # A sigmoid is flat beyond 20.
    low = -high
    for _ in range(50):
        middle = (low + high) / 2
        too_low = weights @ score(predictions + middle) < label_mean * weights.sum()
        low, high = (middle, high) if too_low else (low, middle)
    return low


@once
def _even_sample(fitted: Fitted) -> Rows:
    """The same rows for any rank count."""
    source = training_rows(fitted)
    source.shuffle = Shuffle.current(len(source.columns), training_strata(fitted))
    places = min(_WINDOWS, source.rows // source.window) or 1
    each = min(_sample_rows(fitted), source.rows) // places
    spans = [(start, start + each) for start in (source.rows * place // places for place in range(places))]
    mine = within(spans, *own_span(each * places, fitted.ranks))
    return _gathered(list(source.read(mine, seed=[0])), fitted.ranks)


@once
def _sample_by_weight(fitted: Fitted) -> Rows:
    """A row's chance follows its weight, which is then divided by that chance. A heavy row is certain to be drawn."""
    source, wanted, mine = training_rows(fitted), _sample_rows(fitted), []
    position, _ = own_span(source.rows, fitted.ranks)
    total = stored_weights(fitted).mean * source.rows
    for rows in own_rows(source, fitted.ranks):
        weights = rows[WEIGHT].astype(np.float64)
        chances = np.minimum(1, wanted * weights / total)
        chosen = np.flatnonzero(position_hashes(position, len(rows)) / 2.0**64 < chances)
        mine.append(rows.take(chosen).plus({WEIGHT: (weights[chosen] / chances[chosen]).astype(np.float32)}))
        position += len(rows)
    return _gathered(mine, fitted.ranks)


def _gathered(mine: list[Rows], ranks: Ranks) -> Rows:
    return Rows.concat([rows for part in ranks.gather(mine) for rows in part])


def _sample_rows(fitted: Fitted) -> int:
    return int(np.clip(sample_size(fitted.train.values_per_row(fitted.features.columns())), 4000, _SAMPLE_ROWS))
