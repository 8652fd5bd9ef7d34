"""What skip-gram needs, whether it reads sessions or walks."""

import numpy as np

from shardrec.models.retrieval.catalog import SkipGramOptions
from shardrec.models.retrieval.objectives import PAIRS
from shardrec.models.retrieval.skip_gram import context_of
from shardrec.trainer.data.rows import Ragged, Rows
from shardrec.trainer.run.fitted import Fitted
from shardrec.trainer.sampling.lists import spread
from shardrec.trainer.sampling.windows import POWER, Blocks
from shardrec.trainer.tasks.retrieval import COUNTS


def chances(fitted: Fitted) -> np.ndarray:
    """Each item's weight as a negative."""
    return fitted.arrays[COUNTS].astype(np.float64) ** POWER


def block_rows(item: str, blocks: Blocks) -> Rows:
    count = len(blocks.centres)
    ids = {item: spread(blocks.centres, count), context_of(item): spread(blocks.contexts, count)}
    return Rows(ids | {PAIRS: blocks.pairs}, count)


def bag_rows(item: str, bags: Ragged) -> Rows:
    """Examples whose vectors are the means of the items in their bags."""
    return Rows({item: bags, context_of(item): np.zeros(len(bags), np.int32)}, len(bags))


def item_inputs(fitted: Fitted[SkipGramOptions], items: np.ndarray) -> Rows:
    """An item that training never reached has no vector."""
    warm = fitted.arrays[COUNTS][items] > 0
    return bag_rows(fitted.options.item, Ragged.of(items[warm], warm))
