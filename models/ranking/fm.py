from torch import Tensor

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.factorization import bi_interaction
from shardrec.models.options import FieldOptions


class FM(FieldModel):
    """A factorization machine: first-order weights, and the inner product of every pair of fields (Rendle, 2010)."""

    def __init__(self, schema: Schema, options: FieldOptions) -> None:
        super().__init__(schema, options.width, linear=True)

    def forward(self, x: Fields) -> Tensor:
        return x.linear + bi_interaction(x.vectors).sum(dim=1)
