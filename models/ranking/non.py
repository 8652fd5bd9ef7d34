from itertools import groupby

import torch
from torch import Tensor, nn

from shardrec.models.fields import FieldModel, Fields
from shardrec.models.inputs import Schema
from shardrec.models.layers.attention import SelfAttention
from shardrec.models.layers.factorization import bi_interaction
from shardrec.models.layers.field_wise import FieldWise
from shardrec.models.layers.mlp import MLP, Tower
from shardrec.models.model import Output
from shardrec.models.ops.precision import in_product_dtype
from shardrec.models.ranking.options import NONOptions


class NON(FieldModel):
    """Network On Network: a network in each field, operations across the fields, and a network that fuses their
    outputs (Luo et al., 2020). In training, each hidden layer of the last two also predicts the label."""

    def __init__(self, schema: Schema, options: NONOptions) -> None:
        super().__init__(schema, options.width)
        self.require_fields(1)
        self.combine, self.operations, self.strength = options.combine, options.operations, options.auxiliary
        width, inner = self.width, options.field_hidden
        size = 2 * width if self.combine == "concat" else width

        # Under a product the network starts near 1, where it leaves the vector as it is.
        start = float(self.combine == "product")
        self.field_wise = None if self.combine == "none" else FieldWise(self.num_fields, [width, *inner, width], start)
        self.gate = FieldWise(self.num_fields, [2 * width, width]) if self.combine == "gate" else None
        # A number or ready-made vector has no e_i to be combined with: its network gives r_i.
        runs = groupby(feature.size for feature in schema.dense if not feature.as_field)
        self.number_shapes = [(len(list(run)), inputs) for inputs, run in runs]
        between = inner if self.field_wise else []
        self.number_wise = nn.ModuleList(FieldWise(n, [inputs, *between, size]) for n, inputs in self.number_shapes)
        fields = self.num_fields + sum(n for n, _ in self.number_shapes)

        chosen = self.operations
        self.linear = nn.Linear(fields * size, 1) if "linear" in chosen else None
        self.dnn = Tower(fields * size, options) if "dnn" in chosen else None
        self.attention = SelfAttention(size, options.heads, options.head_width) if "attention" in chosen else None
        outputs = {
            "linear": 1,
            "dnn": self.dnn.size if self.dnn else 0,
            "fm": 1,
            "bi_interaction": size,
            "attention": fields * options.heads * options.head_width,
        }
        self.fusion = MLP(sum(outputs[name] for name in chosen), options.model_copy(update={"hidden": options.fusion}))
        layers = {"dnn": options.hidden if self.dnn else [], "fusion": options.fusion} if self.strength else {}
        self.heads = nn.ModuleDict(
            {f"{part}_{i}": nn.Linear(n, 1) for part, sizes in layers.items() for i, n in enumerate(sizes, start=1)}
        )

    def refine(self, x: Fields) -> Tensor:
        """[batch, fields, size]: every r_i, the numbers' last."""
        r = e = in_product_dtype(x.vectors).transpose(0, 1)  # [fields, batch, width]
        if self.field_wise is not None:
            e = e.contiguous()
            own = self.field_wise(e)
            r = own * e if self.combine == "product" else torch.cat([own, e], dim=2)
            if self.gate is not None:
                r = e + self.gate(r).sigmoid() * (own - e)
        parts = [r]
        numbers = x.numbers.split([n * inputs for n, inputs in self.number_shapes], dim=1) if self.num_numbers else ()
        for network, shape, part in zip(self.number_wise, self.number_shapes, numbers):
            parts.append(network(part.unflatten(1, shape).transpose(0, 1)))
        return torch.cat([part.transpose(0, 1) for part in parts], dim=1)

    def forward(self, x: Fields) -> Output:
        r = self.refine(x)
        heads: dict[str, Tensor] = {}
        outputs = {}
        if self.linear is not None:
            outputs["linear"] = self.linear(r.flatten(1))
        if self.dnn is not None:
            outputs["dnn"] = self._through("dnn", self.dnn, r.flatten(1), heads)
        if "fm" in self.operations or "bi_interaction" in self.operations:
            pooled = bi_interaction(r.to(x.vectors.dtype))  # A difference of squares needs the precision.
            outputs |= {"bi_interaction": pooled, "fm": pooled.sum(dim=1, keepdim=True)}
        if self.attention is not None:
            outputs["attention"] = self.attention(r).flatten(1)
        joined = torch.cat([outputs[name].to(r.dtype) for name in self.operations], dim=1)
        logit = self.fusion.head(self._through("fusion", self.fusion.tower, joined, heads)).squeeze(1)
        return Output(logit.to(x.vectors.dtype), heads=heads, head_strength=self.strength)

    def _through(self, part: str, tower: Tower, x: Tensor, heads: dict[str, Tensor]) -> Tensor:
        """The tower's output. Its layers' own logits are added to `heads`."""
        for depth, layer in enumerate(tower, start=1):
            x = layer(x)
            if self.training and self.strength:
                heads[f"{part}_{depth}"] = self.heads[f"{part}_{depth}"](x).squeeze(1)
        return x
