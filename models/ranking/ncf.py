"""Neural collaborative filtering (He et al., 2017)."""

import torch
from torch import Tensor, nn

from shardrec.models.fields import Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.mlp import MLP
from shardrec.models.ranking.collaborative_catalog import NeuMFOptions, PairMLPOptions, PairOptions
from shardrec.models.ranking.pair import PairModel


class GMF(PairModel):
    """h . (p * q) + b. With h at one, where it starts, this is a plain inner product."""

    def __init__(self, schema: Schema, options: PairOptions) -> None:
        super().__init__(schema, options, options.width)
        self.h = nn.Parameter(torch.ones(options.width))
        self.b = nn.Parameter(torch.zeros(1))

    def forward(self, x: Fields) -> Tensor:
        p, q = self.pair(x)
        return (p * q * self.h).sum(dim=1) + self.b


class NCFMLP(PairModel):
    """MLP(p; q)."""

    def __init__(self, schema: Schema, options: PairMLPOptions) -> None:
        super().__init__(schema, options, options.width)
        self.mlp = MLP(2 * options.width, options)

    def forward(self, x: Fields) -> Tensor:
        return self.mlp(torch.cat(self.pair(x), dim=1))


class NeuMF(PairModel):
    """h . (p * q) + MLP(p'; q'), which is one output unit over both halves. An id's row holds p and then p'."""

    def __init__(self, schema: Schema, options: NeuMFOptions) -> None:
        super().__init__(schema, options, options.width + options.mlp_width)
        self.halves = [options.width, options.mlp_width]
        self.h = nn.Parameter(torch.ones(options.width))
        self.mlp = MLP(2 * options.mlp_width, options)

    def forward(self, x: Fields) -> Tensor:
        (p, p_deep), (q, q_deep) = (side.split(self.halves, dim=1) for side in self.pair(x))
        return (p * q * self.h).sum(dim=1) + self.mlp(torch.cat([p_deep, q_deep], dim=1))

    def join_stages(self, gmf: dict[str, Tensor], mlp: dict[str, Tensor]) -> dict[str, Tensor]:
        """The dense weights under which the logit is the mean of a trained GMF's and a trained MLP's."""
        stacked = {name: torch.cat([gmf[name], mlp[name]]) for name in gmf if name.startswith("projections.")}
        head = {"mlp.head.weight": mlp["mlp.head.weight"] / 2, "mlp.head.bias": (mlp["mlp.head.bias"] + gmf["b"]) / 2}
        return mlp | stacked | head | {"h": gmf["h"] / 2}
