from torch import Tensor

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.options import Options


class LR(FieldModel):
    """Logistic regression: one weight for each id."""

    def __init__(self, schema: Schema, options: Options) -> None:
        super().__init__(schema, width=0, linear=True)

    def forward(self, x: Fields) -> Tensor:
        return x.linear
