"""What the models of a user and an item share."""

from dataclasses import replace

from torch import Tensor

from shardrec.models.errors import UserError, nearest
from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.ranking.collaborative_catalog import PairOptions


class PairModel(FieldModel):
    """Reads only the features that `options.user` and `options.item` name."""

    def __init__(self, schema: Schema, options: PairOptions, width: int, linear: bool = False) -> None:
        known = {feature.name: feature for feature in schema.ids}
        for side, names in (("user", options.user), ("item", options.item)):
            for name in names:
                if name not in known:
                    raise UserError(f'model.{side}: there is no feature of ids "{name}".{nearest(name, known)}')
        chosen = tuple(known[name] for name in options.user + options.item)
        super().__init__(replace(schema, ids=chosen, dense=()), width, linear=linear)
        self._sides = [[self.names.index(name) for name in names] for names in (options.user, options.item)]

    def pair(self, x: Fields) -> tuple[Tensor, Tensor]:
        """p and q, [batch, width] each: the sums of the user's vectors and of the item's."""
        vectors = x.vectors.unbind(1)
        p, q = (sum((vectors[i] for i in others), vectors[first]) for first, *others in self._sides)
        return p, q
