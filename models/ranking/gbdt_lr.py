from dataclasses import replace

from torch import Tensor

from shardrec.models.errors import UserError
from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.ranking.collaborative_catalog import LEAVES, LeavesOptions


class GBDTLR(FieldModel):
    """Logistic regression on the leaf that each boosted tree gives: b + sum_t w[t, leaf_t(x)] (He et al., 2014)."""

    def __init__(self, schema: Schema, options: LeavesOptions) -> None:
        leaves = tuple(feature for feature in schema.ids if feature.name == LEAVES)
        if not leaves:
            raise UserError(f'gbdt_lr needs a feature "{LEAVES}" of the type trees.')
        super().__init__(replace(schema, ids=leaves, dense=()), width=0, linear=True)

    def forward(self, x: Fields) -> Tensor:
        return x.linear
