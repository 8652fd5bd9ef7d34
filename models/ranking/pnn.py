import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardrec.models.errors import UserError
from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.mlp import MLP
from shardrec.models.layers.pairs import InnerProducts
from shardrec.models.ops.precision import in_product_dtype
from shardrec.models.ranking.options import IPNNOptions, OPNNOptions

MAX_PRODUCT_WEIGHTS = 1 << 28


class ProductNetwork(FieldModel):
    """An MLP whose first layer also takes products of the fields (Qu et al., 2016)."""

    mlp: MLP

    def with_signal(self, inputs: Tensor, signal: Tensor) -> Tensor:
        """The MLP's output when `signal` is added to the sums of its first layer."""
        first, *layers = self.mlp.tower
        linear, *rest = first.children()
        x = linear(inputs) + signal
        for module in (*rest, *layers):
            x = module(x)
        return self.mlp.head(x).squeeze(1).to(inputs.dtype)


class IPNN(ProductNetwork):
    """The products are <e_i, e_j>."""

    def __init__(self, schema: Schema, options: IPNNOptions) -> None:
        super().__init__(schema, options.width)
        self.require_fields(2)
        self.products = InnerProducts(self.num_fields)
        self.mlp = MLP(self.flat_size + (0 if options.rank_one else self.products.size), options)
        shape = (options.hidden[0], self.num_fields)
        self.t = nn.Parameter(torch.randn(shape) / self.num_fields**0.5) if options.rank_one else None

    def forward(self, x: Fields) -> Tensor:
        products = self.products(x.vectors)
        if self.t is None:
            return self.mlp(torch.cat([in_product_dtype(x.flat), products], dim=1)).to(x.vectors.dtype)
        # |sum_i t_i e_i|^2 = sum_ij t_i t_j <e_i, e_j>, which never forms a vector for each unit.
        pair_weights = (self.t[:, :, None] * self.t[:, None]).flatten(1).index_select(1, self.products.upper)
        squares = x.vectors.square().sum(dim=2)
        return self.with_signal(x.flat, products @ (2 * pair_weights).T + squares @ self.t.square().T)


class OPNN(ProductNetwork):
    """The products are f f', where f is the sum of the vectors, or else e_i e_j' for every pair."""

    def __init__(self, schema: Schema, options: OPNNOptions) -> None:
        super().__init__(schema, options.width)
        self.require_fields(2)
        square, units = self.width**2, options.hidden[0]
        products = square * (self.num_fields * (self.num_fields - 1) // 2 if options.every_pair else 1)
        if products * units > MAX_PRODUCT_WEIGHTS:
            raise UserError(
                f"opnn needs {products * units:,} weights for its outer products, and the limit is "
                f"{MAX_PRODUCT_WEIGHTS:,}. Lower model.width or the first of model.hidden."
            )
        self.mlp = MLP(self.flat_size + (0 if options.every_pair else products), options)
        # One matrix for each field, over its products with all the later ones.
        later = range(self.num_fields - 1, 0, -1) if options.every_pair else ()
        self.pair_weights = nn.ParameterList(torch.randn(units, count * square) / products**0.5 for count in later)

    def forward(self, x: Fields) -> Tensor:
        if not self.pair_weights:
            total = in_product_dtype(x.vectors.sum(dim=1))
            products = torch.bmm(total[:, :, None], total[:, None]).flatten(1)
            return self.mlp(torch.cat([in_product_dtype(x.flat), products], dim=1)).to(x.vectors.dtype)
        vectors = in_product_dtype(x.vectors)
        signal = x.vectors.new_zeros(())
        for i, weight in enumerate(self.pair_weights):
            # Forming the products again in the backward pass keeps only one field's in memory.
            arguments = (vectors[:, i], vectors[:, i + 1 :].flatten(1), weight)
            part = checkpoint(_outer, *arguments, use_reentrant=False) if self.training else _outer(*arguments)
            signal = signal + part.to(signal.dtype)
        return self.with_signal(x.flat, signal)


def _outer(left: Tensor, right: Tensor, weight: Tensor) -> Tensor:
    return (left[:, :, None] * right[:, None]).flatten(1) @ weight.T
