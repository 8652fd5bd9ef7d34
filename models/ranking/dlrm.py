import torch
from torch import Tensor

from shardrec.models.errors import UserError
from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.mlp import MLP, Tower
from shardrec.models.layers.pairs import InnerProducts
from shardrec.models.ops.precision import in_product_dtype
from shardrec.models.ranking.options import DLRMOptions


class DLRM(FieldModel):
    """An MLP over the inner products of the fields and of one vector made from the numbers (Naumov et al., 2019)."""

    def __init__(self, schema: Schema, options: DLRMOptions) -> None:
        super().__init__(schema, options.width)
        self.require_fields(1 if self.num_numbers else 2)
        if not self.num_numbers and "bottom" in options.model_fields_set:
            raise UserError("model.bottom has no effect: the features give no scaled numbers or vectors.")
        bottom = options.model_copy(update={"hidden": [*options.bottom, self.width]})
        self.bottom = Tower(self.num_numbers, bottom) if self.num_numbers else None
        self.products = InnerProducts(self.num_fields + bool(self.num_numbers))
        self.top = MLP(self.products.size + (self.width if self.num_numbers else 0), options)

    def forward(self, x: Fields) -> Tensor:
        vectors = in_product_dtype(x.vectors)
        if self.bottom is None:
            return self.top(self.products(vectors)).to(x.vectors.dtype)
        m = self.bottom(x.numbers)
        products = self.products(torch.cat([m[:, None], vectors], dim=1))
        return self.top(torch.cat([m, products], dim=1)).to(x.vectors.dtype)
