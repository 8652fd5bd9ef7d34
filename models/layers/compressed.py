"""xDeepFM's compressed interaction network (Lian et al., 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardrec.models.layers.pairs import ElementProducts
from shardrec.models.ops.precision import in_product_dtype
from shardrec.models.ops.tiles import Tiled, tiles


class CIN(Tiled):
    """sum_l w_l.pool(X^l), where X^l_h = sum_ij W^l_hij (X^{l-1}_i * X^0_j): [batch, fields, width] -> [batch].

    Nothing between the weights is non-linear, so they are multiplied together before they meet the batch. The last
    layer then needs one map, and no outer product; the one before it needs at most one map more than there are fields.
    The first layer's products are symmetric, and half of them are formed.
    """

    def __init__(self, fields: int, maps: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.randn(size, before, fields) / (before * fields) ** 0.5 for before, size in zip([fields, *maps], maps)
        )
        self.heads = nn.ParameterList(torch.randn(size) / sum(maps) ** 0.5 for size in maps)
        self.products = ElementProducts(fields, squares=True)

    def forward(self, vectors: Tensor) -> Tensor:
        _, fields, width = vectors.shape
        weights, last = list(self.weights)[:-1], self.weights[-1]
        heads, last_head = list(self.heads)[:-1], self.heads[-1]
        # Row j of `readout`, applied to the last maps that are formed, gives the factor of X^0_j in the logit.
        readout = (last_head[:, None, None] * last).sum(dim=0).T
        layers = [weight.flatten(1) for weight in weights]
        if layers:
            i, j = self.products.first, self.products.second
            layers[0] = layers[0].index_select(1, i * fields + j) + layers[0].index_select(1, j * fields + i) * (i != j)
            readout = torch.cat([readout, heads[-1][None]])
            heads = heads[:-1]
            if fields + 1 < readout.shape[1]:
                layers[-1], readout = readout @ layers[-1], None
        layers = [in_product_dtype(layer) for layer in layers]
        largest = max([fields, *(layer.shape[1] for layer in layers)])
        parts = [self._tile(tile, layers, heads, readout) for tile in tiles(vectors, largest * width)]
        return torch.cat(parts)

    def _tile(self, vectors: Tensor, layers: list[Tensor], heads: list[Tensor], readout: Tensor | None) -> Tensor:
        batch, fields, width = vectors.shape
        x = first = in_product_dtype(vectors).transpose(0, 1).reshape(fields, batch * width)
        terms = []
        for depth, layer in enumerate(layers):
            x = layer @ ((x[:, None] * first).flatten(0, 1) if depth else self.products(first))
            if depth < len(heads):
                terms.append(heads[depth][None] @ x)
        if readout is not None:
            x = readout @ x
        factors, pooled = x.split([fields, x.shape[0] - fields])
        total = torch.cat([factors * first, pooled, *terms]).sum(dim=0)
        return total.view(batch, width).sum(dim=1, dtype=vectors.dtype)
