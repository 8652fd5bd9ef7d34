"""DLRM, DCN v2, DIN and DIEN as a team would write them for a stock TorchRec loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, JaggedTensor, KeyedTensor
from torchrec.modules.crossnet import LowRankCrossNet

from shardrec.models.inputs import NUMBERS, Lookup
from shardrec.trainer.bench.stock import Stock, bags, hidden_layers, mlp
from shardrec.trainer.config.schema import Config

Dense = Mapping[str, Tensor]


def dlrm(lookups: Sequence[Lookup], config: Config) -> Stock:
    options: Any = config.model
    numbers = len(config.features) - len(lookups)
    return [bags(lookups, config, "vectors", options.width)], _DLRM(len(lookups), numbers, options)


def dcn_v2(lookups: Sequence[Lookup], config: Config) -> Stock:
    options: Any = config.model
    size = len(lookups) * options.width + len(config.features) - len(lookups)
    return [bags(lookups, config, "vectors", options.width)], _StackedDCN(size, options)


def history_model(lookups: Sequence[Lookup], config: Config) -> Stock:
    """`din` or `dien`, on the columns of histories.py. Histories are padded to their `max_length`."""
    options: Any = config.model
    tables = [
        EmbeddingConfig(t.rows, options.width, t.name, feature_names=[x.feature for x in lookups if x.table == t])
        for t in dict.fromkeys(lookup.table for lookup in lookups)
    ]
    kind = _DIN if options.name == "din" else _DIEN
    longest = config.features["hist_item"].max_length or 0
    return [EmbeddingCollection(tables, device=torch.device("meta"))], kind(longest, options)


class _DLRM(nn.Module):
    def __init__(self, fields: int, numbers: int, options: Any) -> None:
        super().__init__()
        self.bottom = hidden_layers([numbers, *options.bottom, options.width], options.batch_norm, lambda _: nn.ReLU())
        self.register_buffer("pairs", torch.triu_indices(fields + 1, fields + 1, 1), persistent=False)
        self.top = mlp(options.width + self.pairs.shape[1], options)

    def forward(self, dense: Dense, found: KeyedTensor) -> tuple[Tensor, float]:
        bottom = self.bottom(dense[NUMBERS])
        vectors = torch.cat([bottom[:, None], found.values().view(len(bottom), -1, bottom.shape[1])], dim=1)
        products = torch.bmm(vectors, vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([bottom, products], dim=1)), 0.0


class _StackedDCN(nn.Module):
    def __init__(self, size: int, options: Any) -> None:
        super().__init__()
        self.cross, self.mlp = LowRankCrossNet(size, options.cross_layers, options.rank), mlp(size, options)

    def forward(self, dense: Dense, found: KeyedTensor) -> tuple[Tensor, float]:
        return self.mlp(self.cross(torch.cat([found.values(), dense[NUMBERS]], dim=1))), 0.0


class _Dice(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.norm, self.alpha = nn.BatchNorm1d(units, 1e-8, affine=False), nn.Parameter(torch.zeros(units))

    def forward(self, x: Tensor) -> Tensor:
        p = self.norm(x).sigmoid()
        return x * (p + (1 - p) * self.alpha.to(x.dtype))


class _HistoryModel(nn.Module):
    """A subclass turns [batch, longest, size] items into one interest, and any auxiliary loss."""

    def __init__(self, longest: int, options: Any) -> None:
        super().__init__()
        self.longest, self.size = longest, 2 * options.width
        self.mlp = mlp(options.width + 3 * self.size, options, _Dice)

    def forward(self, dense: Dense, found: Mapping[str, JaggedTensor]) -> tuple[Tensor, Tensor | float]:
        target = torch.cat([found["item"].values(), found["cate"].values()], dim=1)
        items = torch.cat([found[name].to_padded_dense(self.longest) for name in ("hist_item", "hist_cate")], dim=2)
        real = torch.arange(self.longest, device=items.device) < found["hist_item"].lengths()[:, None]
        interest, other = self.interest(items, real, target)
        return self.mlp(torch.cat([found["user"].values(), target, interest, interest * target], dim=1)), other


class _DIN(_HistoryModel):
    def __init__(self, longest: int, options: Any) -> None:
        super().__init__(longest, options)
        self.unit = hidden_layers([4 * self.size, *options.unit_sizes], False, _Dice)
        self.unit.append(nn.Linear(options.unit_sizes[-1], 1))

    def interest(self, items: Tensor, real: Tensor, target: Tensor) -> tuple[Tensor, float]:
        query = target[:, None].expand_as(items)
        scores = self.unit(torch.cat([items, query, items * query, items - query], dim=2).flatten(0, 1))
        return torch.bmm((scores.view_as(real) * real)[:, None], items).squeeze(1), 0.0


class _DIEN(_HistoryModel):
    """The first GRU is torch's. It has none with attention, so the second is a loop."""

    def __init__(self, longest: int, options: Any) -> None:
        super().__init__(longest, options)
        self.extractor = nn.GRU(self.size, self.size, batch_first=True)
        self.bilinear = nn.Linear(self.size, self.size, bias=False)
        self.of_input, self.of_state = nn.Linear(self.size, 3 * self.size), nn.Linear(self.size, 3 * self.size)

    def interest(self, items: Tensor, real: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        states = self.extractor(items)[0]
        scores = (states * self.bilinear(target)[:, None]).sum(dim=2).masked_fill(~real, -1e4)
        h = torch.zeros_like(target)
        for x, attention in zip(self.of_input(states).unbind(1), (scores.softmax(dim=1) * real).unbind(1)):
            (x_r, x_z, x_c), (h_r, h_z, h_c) = x.chunk(3, dim=1), self.of_state(h).chunk(3, dim=1)
            candidate = (x_c + (x_r + h_r).sigmoid() * h_c).tanh()
            h = h + attention[:, None] * (x_z + h_z).sigmoid() * (candidate - h)
        positive, negative = ((states[:, :-1] * after[:, 1:]).sum(dim=2) for after in (items, items.roll(1, 0)))
        each = (F.softplus(-positive) + F.softplus(negative)) * real[:, 1:]
        return h, (each.sum(dim=1) / real[:, 1:].sum(dim=1).clamp(min=1)).mean()
