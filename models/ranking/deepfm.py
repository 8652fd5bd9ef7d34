from torch import Tensor

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.factorization import bi_interaction
from shardrec.models.layers.mlp import MLP
from shardrec.models.ranking.options import DeepFMOptions


class DeepFM(FieldModel):
    """A factorization machine and an MLP over the same field vectors (Guo et al., 2017)."""

    def __init__(self, schema: Schema, options: DeepFMOptions) -> None:
        super().__init__(schema, options.width, linear=True)
        self.mlp = MLP(self.flat_size, options)
        self.fm_scale = options.fm_scale

    def forward(self, x: Fields) -> Tensor:
        second_order = bi_interaction(x.vectors).sum(dim=1)  # [batch, fields, width] -> [batch]
        return self.mlp(x.flat).add(x.linear + second_order, alpha=self.fm_scale)
