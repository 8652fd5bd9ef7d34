from torch import Tensor

from shardrec.models.errors import UserError
from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.ops.pairs import field_aware_sum
from shardrec.models.ranking.options import FFMOptions

MAX_ROW = 2048


class FFM(FieldModel):
    """A factorization machine whose ids have a vector for each field that they meet (Juan et al., 2016).

    All of an id's vectors are one row, so it takes one lookup.
    """

    def __init__(self, schema: Schema, options: FFMOptions) -> None:
        fields = len(schema.ids) + sum(feature.as_field for feature in schema.dense)
        if fields * options.width >= MAX_ROW:
            raise UserError(
                f"ffm needs rows of {fields:,} fields x {options.width} + 1 values, and the limit is {MAX_ROW:,}. "
                "Lower model.width, or use fewer features."
            )
        super().__init__(schema, fields * options.width, linear=True)
        self.require_fields(2)

    def forward(self, x: Fields) -> Tensor:
        return x.linear + field_aware_sum(x.vectors.unflatten(2, (self.num_fields, -1)))
