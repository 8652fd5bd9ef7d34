"""Skip-gram with negative sampling: item2vec over sessions, and DeepWalk over random walks."""

import torch.nn.functional as F
from torch import Tensor

from shardrec.models.inputs import Inputs, Lookup, Schema, Table
from shardrec.models.model import Model
from shardrec.models.ops.jagged import pool
from shardrec.models.ops.precision import autocast
from shardrec.models.retrieval.catalog import SkipGramOptions

SCALE = 0.01


def context_of(item: str) -> str:
    """The name of the context table, and of its lookup."""
    return f"{item}:context"


class SkipGram(Model):
    """An example is a block of centres, and the contexts and negatives that they share.

    Each token is looked up once in each table, and one small product scores all the pairs of a block. At inference an
    example is a bag of items, and gets the direction of their mean.
    """

    def __init__(self, schema: Schema, options: SkipGramOptions, spare_columns: int = 0) -> None:
        super().__init__()
        self.item, self.context, self.width = options.item, context_of(options.item), options.width
        (rows,) = (f.rows for f in schema.ids if f.name == self.item)
        inputs = Table(self.item, rows, self.width + spare_columns, self.width, SCALE)
        contexts = Table(self.context, rows, self.width, self.width, SCALE, ids=self.item)
        self.lookups = [Lookup(self.item, inputs, pooled=False), Lookup(self.context, contexts, pooled=False)]

    def centres(self, inputs: Inputs) -> Tensor:
        """[tokens, width]."""
        return inputs.rows[self.item][:, : self.width]

    def scores(self, centres: Tensor, inputs: Inputs) -> Tensor:
        """[blocks, centres, width] -> [blocks, centres, contexts]."""
        contexts = inputs.rows[self.context][:, : self.width].unflatten(0, (len(centres), -1))
        return centres @ contexts.mT

    def forward(self, inputs: Inputs) -> Tensor:
        # The products are so small that casting their operands would cost more than it saves.
        with autocast(inputs.pooled, bf16=False):
            centres = self.centres(inputs)
            if not self.training:
                return F.normalize(pool(centres, self.lengths(inputs, self.item), "mean"), dim=1)
            return self.scores(centres.unflatten(0, (len(inputs.pooled), -1)), inputs)
