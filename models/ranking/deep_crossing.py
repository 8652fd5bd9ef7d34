from torch import Tensor, nn

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.mlp import Linear, hidden_layer
from shardrec.models.ops.precision import in_product_dtype
from shardrec.models.ranking.options import DeepCrossingOptions


class DeepCrossing(FieldModel):
    """Residual units over the field vectors and the numbers (Shan et al., 2016)."""

    def __init__(self, schema: Schema, options: DeepCrossingOptions) -> None:
        super().__init__(schema, options.width)
        size = self.flat_size
        self.units = nn.ModuleList(
            nn.Sequential(hidden_layer(size, units, options), Linear(units, size)) for units in options.hidden
        )
        self.head = nn.Linear(size, 1)

    def forward(self, x: Fields) -> Tensor:
        stack = in_product_dtype(x.flat)
        for unit in self.units:
            stack = (stack + unit(stack)).relu_()
        return self.head(stack).squeeze(1).to(x.vectors.dtype)
