import torch
from torch import Tensor, nn

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.attention import SelfAttention
from shardrec.models.layers.mlp import MLP
from shardrec.models.ranking.options import AutoIntOptions


class AutoInt(FieldModel):
    """Layers of self-attention among the fields; with an MLP beside them it is AutoInt+ (Song et al., 2019)."""

    def __init__(self, schema: Schema, options: AutoIntOptions) -> None:
        super().__init__(schema, options.width)
        self.require_fields(1)
        size = options.heads * options.head_width
        inputs = [self.width] + [size] * (options.layers - 1)
        self.layers = nn.Sequential(
            *(SelfAttention(n, options.heads, options.head_width, options.scaled) for n in inputs)
        )
        self.head = nn.Linear(self.num_fields * size + self.num_numbers, 1, bias=not options.hidden)
        self.mlp = MLP(self.flat_size, options) if options.hidden else None

    def forward(self, x: Fields) -> Tensor:
        attended = self.layers(x.vectors).flatten(1)
        if self.num_numbers:
            attended = torch.cat([attended, x.numbers.to(attended.dtype)], dim=1)
        logit = self.head(attended).squeeze(1).to(x.vectors.dtype)
        return logit if self.mlp is None else logit + self.mlp(x.flat)
