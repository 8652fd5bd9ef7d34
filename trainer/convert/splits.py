"""Assigns rows to train, valid and test: at random, or by time."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from shardrec.models.errors import UserError
from shardrec.trainer.convert.settings import Settings
from shardrec.trainer.convert.sources import Block, quoted
from shardrec.trainer.data.sketch import ScoreSketch
from shardrec.trainer.data.split_times import split_starts
from shardrec.trainer.data.split_writer import SPLITS


class Splitter:
    """Gives each row a key, its time or a random number, and cuts at two keys. Rows of one time stay together."""

    def __init__(self, settings: Settings, schema: pa.Schema, blocks: Iterable[Block]) -> None:
        """`blocks` are read only for a split by time into shares."""
        self.column = settings.by_time
        self.random = np.random.default_rng(settings.seed)
        valid, test = settings.valid or 0, settings.test or 0
        self.cuts = np.array([1 - valid - test, 1 - test])
        asked = (True, valid or settings.valid_from, test or settings.test_from)
        self.names = [name for name, wanted in zip(SPLITS, asked) if wanted]
        if not self.column:
            return
        kind = schema.field(self.column).type
        if not (pa.types.is_temporal(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            raise UserError(
                f"--by-time: column {quoted(self.column)} holds neither numbers nor times. "
                "Say how to read it, as in --time-format '%d %b %Y'."
            )
        if valid or test:
            self.cuts = self._quantiles(blocks, bool(valid), bool(test))
        else:
            unit = pa.timestamp("us", "UTC") if pa.types.is_temporal(kind) else pa.float64()
            first, last = split_starts(settings.valid_from, settings.test_from, unit)
            last = np.inf if last is None else last
            self.cuts = np.array([last if first is None else first, last], np.float64)

    def assign(self, block: Block) -> np.ndarray:
        """Each row's place in SPLITS."""
        keys = self._times(block) if self.column else self.random.random(len(block))
        return np.searchsorted(self.cuts, keys, side="right")

    def _times(self, block: Block) -> np.ndarray:
        column = block.columns[self.column or ""]
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False).view(pa.int64())
        times = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if not (known := np.isfinite(times)).all():
            raise UserError(
                f"{block.place(int(known.argmin()))}: {quoted(self.column)} is missing, so the row has no split."
            )
        return times

    def _quantiles(self, blocks: Iterable[Block], valid: bool, test: bool) -> np.ndarray:
        """The cuts nearest to the shares that leave each split a time of its own."""
        sketch = ScoreSketch()
        for block in blocks:
            sketch.add(self._times(block), np.ones(len(block)), np.zeros(len(block)))
        times, counts, _ = sketch.points()
        if len(times) < len(self.names):
            raise UserError(
                f"--by-time: {quoted(self.column)} has too few different times for {len(self.names)} splits."
            )
        before = np.append(0, np.cumsum(counts)) / counts.sum()
        first, last = (int(np.abs(before - cut).argmin()) for cut in self.cuts)
        last = min(max(last, 1 + valid), len(times) - test)
        return np.append(times, np.inf)[[max(1, min(first, last - 1)) if valid else last, last]]
