"""Skip-gram over random walks."""

import numpy as np

from shardrec.models.retrieval.catalog import WalkOptions
from shardrec.trainer.data.batches import Sampler
from shardrec.trainer.data.reader import Source
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.sampling.graph import WALKS, Walks
from shardrec.trainer.sampling.weighted import WeightedSampler
from shardrec.trainer.sampling.windows import walk_blocks
from shardrec.trainer.tasks.graph import GraphTask
from shardrec.trainer.tasks.skip_gram import SkipGramTask


class DeepWalkTask(GraphTask[WalkOptions], SkipGramTask[WalkOptions]):
    def source(self) -> Source:
        return Walks(self.graph, self.options.walks, self.options.length)

    def sampler(self) -> Sampler:
        noise = WeightedSampler.of(self.chances())

        def lay_out(rows: Rows, random: np.random.Generator) -> Rows:
            blocks = walk_blocks(rows[WALKS], self.options.window)
            return self.block_rows(blocks.with_negatives(noise, self.options, random))

        return Sampler(lay_out)


TASK = DeepWalkTask
