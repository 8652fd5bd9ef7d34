"""What skip-gram needs, whether it reads sessions or walks."""

from typing import Any, TypeVar

import numpy as np

from shardrec.models.retrieval.catalog import SkipGramOptions
from shardrec.models.retrieval.objectives import PAIRS
from shardrec.models.retrieval.skip_gram import context_of
from shardrec.trainer.data.rows import Ragged, Rows
from shardrec.trainer.sampling.lists import spread
from shardrec.trainer.sampling.windows import POWER, Blocks
from shardrec.trainer.tasks.item_vectors import ItemVectorTask
from shardrec.trainer.tasks.retrieval import COUNTS

SkipGramOptionsT = TypeVar("SkipGramOptionsT", bound=SkipGramOptions)


class SkipGramTask(ItemVectorTask[SkipGramOptionsT]):
    def chances(self) -> np.ndarray:
        """Each item's weight as a negative."""
        return self.arrays[COUNTS].astype(np.float64) ** POWER

    def block_rows(self, blocks: Blocks) -> Rows:
        item, count = self.options.item, len(blocks.centres)
        ids = {item: spread(blocks.centres, count), context_of(item): spread(blocks.contexts, count)}
        return Rows(ids | {PAIRS: blocks.pairs}, count)

    def bags(self, items: np.ndarray) -> Ragged:
        """The items whose mean is each item's vector. One that training never reached has none."""
        warm = self.arrays[COUNTS][items] > 0
        return Ragged.of(items[warm], warm)

    def item_inputs(self, items: np.ndarray) -> Rows:
        item = self.options.item
        columns: dict[str, Any] = {item: self.bags(items), context_of(item): np.zeros(len(items), np.int32)}
        return Rows(columns, len(items))
