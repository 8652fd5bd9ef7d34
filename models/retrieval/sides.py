"""Vectors for the side features of the items in a step."""

from torch import Tensor, nn

from shardrec.models.inputs import NUMBERS, Inputs, Lookup, Schema, Table, lengths_key, weights_key
from shardrec.models.ops.jagged import pool

WARM = "@warm"
"""[items]: whether training reaches each item. The row of any other holds nothing but its starting values."""


class Sides(nn.Module):
    """One vector for each feature of ids, and one more for all the numbers together."""

    def __init__(self, schema: Schema, item: str, width: int, scale: float) -> None:
        super().__init__()
        self.width = width
        self.features = [f for f in schema.ids if f.name != item]
        self.lookups = [
            Lookup(f.name, Table(f.table, f.rows, f.width or width, f.width or width, scale), pooled=False)
            for f in self.features
        ]
        self.resizers = nn.ModuleList(
            nn.Linear(f.width, width, bias=False) if f.width else nn.Identity() for f in self.features
        )
        numbers = sum(f.size for f in schema.dense)
        self.projection = nn.Linear(numbers, width, bias=False) if numbers else None
        if self.projection is not None:
            nn.init.normal_(self.projection.weight, std=scale / numbers**0.5)
        self.count = len(self.features) + bool(numbers)

    def forward(self, inputs: Inputs) -> list[Tensor]:
        """`count` times [items, width]."""
        vectors = []
        for feature, resize in zip(self.features, self.resizers):
            rows = inputs.rows[feature.name][:, : feature.width or self.width]
            if feature.pooling:
                weights = inputs.dense[weights_key(feature.name)] if feature.weighted else None
                rows = pool(rows, inputs.dense[lengths_key(feature.name)], feature.pooling, weights)
            vectors.append(resize(rows))
        if self.projection is not None:
            vectors.append(self.projection(inputs.dense[NUMBERS]))
        return vectors
