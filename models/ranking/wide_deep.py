from torch import Tensor

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.mlp import MLP
from shardrec.models.options import MLPOptions


class WideDeep(FieldModel):
    """A linear model of the features and their crosses, trained jointly with an MLP (Cheng et al., 2016)."""

    def __init__(self, schema: Schema, options: MLPOptions) -> None:
        super().__init__(schema, options.width, linear=True, wide_crosses=True)
        self.mlp = MLP(self.flat_size, options)

    def forward(self, x: Fields) -> Tensor:
        return x.linear + self.mlp(x.flat)
