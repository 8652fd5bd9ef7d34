import torch
from torch import Tensor

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.mlp import MLP
from shardrec.models.ranking.options import FNNOptions


class FNN(FieldModel):
    """An MLP over the bias, the weights and the vectors of a trained factorization machine (Zhang et al., 2016)."""

    def __init__(self, schema: Schema, options: FNNOptions) -> None:
        super().__init__(schema, options.width, linear=True)
        self.number_weights = None  # The MLP takes the numbers themselves.
        self.mlp = MLP(1 + self.num_fields + self.flat_size, options)

    def forward(self, x: Fields) -> Tensor:
        assert self.bias is not None
        return self.mlp(torch.cat([self.bias.expand(x.weights.shape[0], 1), x.weights, x.flat], dim=1))
