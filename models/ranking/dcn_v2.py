from torch import Tensor, nn

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.cross import MatrixCross
from shardrec.models.layers.mlp import MLP
from shardrec.models.ops.precision import in_product_dtype
from shardrec.models.ranking.options import DCNv2Options


class DCNv2(FieldModel):
    """A cross network with a matrix in each layer, beside an MLP or beneath it (Wang et al., 2021)."""

    def __init__(self, schema: Schema, options: DCNv2Options) -> None:
        super().__init__(schema, options.width)
        self.cross = MatrixCross(self.flat_size, options.cross_layers, options.rank)
        self.mlp = MLP(self.flat_size, options)
        self.cross_head = nn.Linear(self.flat_size, 1, bias=False) if options.structure == "parallel" else None

    def forward(self, x: Fields) -> Tensor:
        flat = in_product_dtype(x.flat)
        crossed = self.cross(flat)
        if self.cross_head is None:
            return self.mlp(crossed).to(x.vectors.dtype)
        return self.cross_head(crossed).squeeze(1).to(x.vectors.dtype) + self.mlp(flat)
