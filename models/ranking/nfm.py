from torch import Tensor, nn

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.factorization import bi_interaction
from shardrec.models.layers.mlp import MLP, BatchNorm, Dropout
from shardrec.models.ranking.options import NFMOptions


class NFM(FieldModel):
    """An MLP over the sum of every pair's element-wise product (He and Chua, 2017)."""

    def __init__(self, schema: Schema, options: NFMOptions) -> None:
        super().__init__(schema, options.width, linear=True)
        self.require_fields(2)
        self.norm = BatchNorm(self.width) if options.batch_norm else nn.Identity()
        self.dropout = Dropout(options.interaction_dropout) if options.interaction_dropout else nn.Identity()
        self.mlp = MLP(self.width, options)

    def forward(self, x: Fields) -> Tensor:
        return x.linear + self.mlp(self.dropout(self.norm(bi_interaction(x.vectors))))
