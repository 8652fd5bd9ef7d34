"""Scans of the training data that the ranks share."""

from collections.abc import Iterator

import numpy as np

from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.hashing import mix
from shardrec.trainer.data.reader import Source
from shardrec.trainer.data.rows import Rows

SAMPLE_ROWS = 200_000


def own_span(rows: int, ranks: Ranks) -> tuple[int, int]:
    """This rank's part of the rows, as an `EpochPartition` with equal batches gives it."""
    start, stop = (rank * (rows // ranks.size) + min(rank, rows % ranks.size) for rank in (ranks.rank, ranks.rank + 1))
    return start, stop


def own_rows(source: Source, ranks: Ranks) -> Iterator[Rows]:
    """This rank's span of the stored order."""
    return source.read([own_span(source.rows, ranks)])


def position_hashes(first: int, count: int) -> np.ndarray:
    """A uniform uint64 for each of `count` rows from `first`. A row has the same one on any rank."""
    return mix(np.arange(first + 1, first + 1 + count))


def sampled(first: int, count: int, wanted: int, rows: int) -> np.ndarray:
    """Which of `count` rows from `first` are among about `wanted` of all the `rows`. It depends on position alone."""
    return position_hashes(first, count) <= np.uint64(min(2**64 - 1, 2**64 * wanted // rows))


def sample_rows(source: Source, ranks: Ranks, wanted: int) -> Rows:
    """About `wanted` rows on rank 0, the same for any rank count, and none on the others."""
    position, _ = own_span(source.rows, ranks)
    mine = []
    for rows in own_rows(source, ranks):
        mine.append(rows.take(np.flatnonzero(sampled(position, len(rows), wanted, source.rows))))
        position += len(rows)
    parts = [rows for part in ranks.gather_to(0, mine) for rows in part]
    return Rows.concat(parts) if parts else Rows({}, 0)
