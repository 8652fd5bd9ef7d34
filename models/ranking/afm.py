from torch import Tensor

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.attention import PairAttention
from shardrec.models.ranking.options import AFMOptions


class AFM(FieldModel):
    """A factorization machine that weights its pairs by attention (Xiao et al., 2017)."""

    def __init__(self, schema: Schema, options: AFMOptions) -> None:
        super().__init__(schema, options.width, linear=True)
        self.require_fields(2)
        self.attention = PairAttention(self.num_fields, self.width, options.attention_units)

    def forward(self, x: Fields) -> Tensor:
        return x.linear + self.attention(x.vectors)
