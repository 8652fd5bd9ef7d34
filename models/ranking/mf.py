from torch import Tensor

from shardrec.models.fields import Fields
from shardrec.models.inputs import Schema
from shardrec.models.ranking.collaborative_catalog import PairOptions
from shardrec.models.ranking.pair import PairModel


class MF(PairModel):
    """Matrix factorization with biases: mu + b_u + b_i + p_u . q_i (Koren et al., 2009)."""

    def __init__(self, schema: Schema, options: PairOptions) -> None:
        super().__init__(schema, options, options.width, linear=True)

    def forward(self, x: Fields) -> Tensor:
        p, q = self.pair(x)
        return x.linear + (p * q).sum(dim=1)
