from torch import Tensor

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.mlp import MLP
from shardrec.models.options import MLPOptions


class DNN(FieldModel):
    """An MLP over the field vectors and the numbers."""

    def __init__(self, schema: Schema, options: MLPOptions) -> None:
        super().__init__(schema, options.width)
        self.mlp = MLP(self.flat_size, options)

    def forward(self, x: Fields) -> Tensor:
        return self.mlp(x.flat)
