"""Random walks whose nodes bring their side features."""

import numpy as np

from shardrec.models.retrieval.sides import WARM
from shardrec.trainer.data.rows import Ragged, Rows
from shardrec.trainer.features.items import side_columns
from shardrec.trainer.sampling.lists import as_lists
from shardrec.trainer.sampling.windows import Blocks
from shardrec.trainer.tasks.deepwalk import DeepWalkTask
from shardrec.trainer.tasks.retrieval import COUNTS


class EGESTask(DeepWalkTask):
    reads_items = True

    def fit(self) -> None:
        self.config.require("data.items")
        super().fit()

    def block_rows(self, blocks: Blocks) -> Rows:
        return super().block_rows(blocks).plus(side_columns(self.sides, blocks.centres, len(blocks.centres)))

    def bags(self, items: np.ndarray) -> Ragged:
        return as_lists(items)

    def item_inputs(self, items: np.ndarray) -> Rows:
        sides = side_columns(self.sides, items, len(items))
        return super().item_inputs(items).plus(sides | {WARM: self.arrays[COUNTS][items] > 0})


TASK = EGESTask
