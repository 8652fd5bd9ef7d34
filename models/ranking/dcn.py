from torch import Tensor

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.cross import VectorCross
from shardrec.models.layers.mlp import MLP
from shardrec.models.ranking.options import DCNOptions


class DCN(FieldModel):
    """A cross network beside an MLP, under one linear output (Wang et al., 2017)."""

    def __init__(self, schema: Schema, options: DCNOptions) -> None:
        super().__init__(schema, options.width)
        self.cross = VectorCross(self.flat_size, options.cross_layers)
        self.mlp = MLP(self.flat_size, options)

    def forward(self, x: Fields) -> Tensor:
        flat = x.flat
        return self.cross(flat) + self.mlp(flat)
