"""Models that see an example as one vector for each field."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardrec.models.errors import UserError
from shardrec.models.inputs import NUMBERS, IdFeature, Inputs, Lookup, Schema, Table, weights_key
from shardrec.models.model import Model
from shardrec.models.ops.jagged import pool


@dataclass
class Fields:
    vectors: Tensor
    """[batch, fields, width], in the order of `FieldModel.names`."""
    numbers: Tensor
    """[batch, numbers]: scaled numbers and ready-made vectors."""
    weights: Tensor
    """[batch, fields]: each field's first-order weight; [batch, 0] in a model without a linear part."""
    linear: Tensor
    """[batch]: the bias plus every first-order term; zero in a model without a linear part."""

    @property
    def flat(self) -> Tensor:
        """[batch, `FieldModel.flat_size`]: the vectors end to end, then the numbers."""
        vectors = self.vectors.flatten(1)
        return torch.cat([vectors, self.numbers], dim=1) if self.numbers.shape[1] else vectors


class FieldModel(Model):
    """Turns features into `Fields`. A subclass adds its layers and a `forward` from `Fields` to logits.

    An id's row holds its vector and then, if `linear`, its first-order weight, so each feature is looked up once.
    With `wide_crosses`, crossed features have only that weight. With `pool_histories` off, histories are looked up
    but are not fields: the subclass reads them with `item_rows`.
    """

    def __init__(
        self,
        schema: Schema,
        width: int,
        *,
        linear: bool = False,
        wide_crosses: bool = False,
        pool_histories: bool = True,
        scale: float = 0.01,
    ) -> None:
        super().__init__()
        self.width = width
        self.has_linear = linear
        self._row = width + linear
        wide = [f for f in schema.ids if wide_crosses and f.cross]
        unread = [f for f in schema.ids if f.history and not pool_histories]
        fields = [f for f in schema.ids if f not in wide and f not in unread]

        # Single ids with ordinary tables of their own kind come first, and are read as one block.
        listed = {f.table for f in schema.ids if f.pooling}
        block = [f for f in fields if f.table not in listed and f.width is None]
        self._block = len(block)
        self._others = [f for f in fields if f not in block]
        self._wide = wide
        unpooled = {f.table for f in schema.ids if _needs_each_row(f, schema)}

        def table(f: IdFeature) -> Table:
            if f in wide:
                return Table(f.table, f.rows, 1, 0)
            return Table(f.table, f.rows, f.width or self._row, f.width or width, scale)

        self.lookups = [Lookup(f.name, table(f), f.table not in unpooled) for f in block + self._others + wide + unread]
        self.paddable = frozenset(f.name for f in schema.ids if f.pooling and f.table in unpooled)
        self._columns: dict[str, slice] = {}
        start = 0
        for lookup in self.lookups:
            if lookup.pooled:
                self._columns[lookup.feature] = slice(start, start + lookup.table.width)
                start += lookup.table.stored_width

        resized = [f for f in fields + unread if f.width is not None]
        self._projection_of = {f.name: i for i, f in enumerate(resized)}
        self.projections = nn.ModuleList(nn.Linear(f.width or 0, self._row, bias=False) for f in resized)

        # Field numbers come last in the numbers, and last among the fields.
        number_fields = [f.name for f in schema.dense if f.as_field]
        self.names = [f.name for f in block + self._others] + number_fields
        self.num_fields = len(self.names)
        self.num_numbers = sum(f.size for f in schema.dense if not f.as_field)
        self.flat_size = self.num_fields * width + self.num_numbers
        self.number_rows = nn.Parameter(scale * torch.randn(len(number_fields), self._row)) if number_fields else None
        self.number_weights = nn.Parameter(torch.zeros(self.num_numbers)) if linear and self.num_numbers else None
        self.bias = nn.Parameter(torch.zeros(1)) if linear else None

    def require_fields(self, least: int) -> None:
        if self.num_fields < least:
            raise UserError(
                f"{type(self).__name__} needs at least {least} fields, and the features give {self.num_fields}."
            )

    def read(self, inputs: Inputs) -> Fields:
        batch = inputs.pooled.shape[0]
        numbers = inputs.dense.get(NUMBERS, inputs.pooled.new_zeros(batch, 0))
        stored = self.lookups[0].table.stored_width if self._block else self._row
        block = inputs.pooled if self._block == len(self._columns) else inputs.pooled[:, : self._block * stored]
        parts = [self._project(f.name, self._combine(f, inputs))[:, None] for f in self._others]
        if self.number_rows is not None:
            parts.append(numbers[:, self.num_numbers :, None] * self.number_rows)
            numbers = numbers[:, : self.num_numbers]
        rows = block.reshape(batch, self._block, stored)  # [batch, fields, at least row]
        if parts:
            rows = torch.cat([rows[..., : self._row], *parts], dim=1)
        vectors, weights, _ = rows.split([self.width, int(self.has_linear), rows.shape[2] - self._row], dim=2)
        weights = weights.flatten(1)

        linear = weights.sum(dim=1)
        if self.bias is not None:
            linear = linear + self.bias
        if self.number_weights is not None:
            linear = linear + (numbers * self.number_weights).sum(dim=1)
        for feature in self._wide:
            linear = linear + self._combine(feature, inputs)[:, 0]
        return Fields(vectors.contiguous(), numbers, weights, linear)

    def item_rows(self, feature: str, inputs: Inputs) -> Tensor:
        """[ids, width]: the vector of every id of an unpooled feature."""
        return self._project(feature, inputs.rows[feature])[:, : self.width]

    def _project(self, feature: str, rows: Tensor) -> Tensor:
        if feature not in self._projection_of:
            return rows[:, : self._row]
        projection = self.projections[self._projection_of[feature]]
        return projection(rows[:, : projection.in_features]).to(rows.dtype)

    def _combine(self, feature: IdFeature, inputs: Inputs) -> Tensor:
        """[batch, at least the table's width]: one row for each example."""
        if feature.name in self._columns:
            total = inputs.pooled[:, self._columns[feature.name]]
            if feature.pooling == "mean":
                return total / self.lengths(inputs, feature.name).clamp(min=1)[:, None]
            return total
        rows = inputs.rows[feature.name]
        if feature.pooling is None:
            return rows
        weights = inputs.dense[weights_key(feature.name)] if feature.weighted else None
        return pool(rows, self.lengths(inputs, feature.name), feature.pooling, weights, inputs.padded)


def _needs_each_row(feature: IdFeature, schema: Schema) -> bool:
    if feature.pooling is None:
        return False
    return schema.regularised or feature.weighted or feature.pooling == "max" or feature.history is not None
