from torch import Tensor

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.compressed import CIN
from shardrec.models.layers.mlp import MLP
from shardrec.models.ranking.options import XDeepFMOptions


class XDeepFM(FieldModel):
    """A linear model, a compressed interaction network and an MLP over the same field vectors (Lian et al., 2018)."""

    def __init__(self, schema: Schema, options: XDeepFMOptions) -> None:
        super().__init__(schema, options.width, linear=True)
        self.require_fields(1)
        self.cin = CIN(self.num_fields, options.maps)
        self.mlp = MLP(self.flat_size, options)

    def forward(self, x: Fields) -> Tensor:
        return x.linear + self.cin(x.vectors) + self.mlp(x.flat)
