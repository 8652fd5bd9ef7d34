"""Measures the sample weights of the training data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from shardrec.models.errors import UserError
from shardrec.models.inputs import WEIGHT
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.scans import own_rows


@dataclass(frozen=True)
class Weights:
    mean: float
    effective_share: float
    """Kish's effective sample size over the rows: 1 for equal weights, and near 0 if a few rows hold most."""


def measure_weights(
    data: Dataset, columns: Sequence[str], weights_of: Callable[[pa.RecordBatch], np.ndarray], ranks: Ranks
) -> Weights:
    """The ranks share one pass over `columns`. `weights_of` gives a weight for each row that is trained on."""

    def encode(batch: pa.RecordBatch) -> Rows:
        weights = weights_of(batch).astype(np.float64)
        return Rows({WEIGHT: weights}, len(weights))

    sums = np.zeros(3)
    for rows in own_rows(ParquetSource(data, columns, encode), ranks):
        sums += [rows[WEIGHT].sum(), np.square(rows[WEIGHT]).sum(), len(rows)]
    total, squares, count = ranks.sum(torch.from_numpy(sums)).tolist()
    if not total:
        raise UserError(f"{data.name}: data.weight is zero in every training row.")
    return Weights(total / count, total**2 / squares / count)
