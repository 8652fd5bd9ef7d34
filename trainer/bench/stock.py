"""The yardstick: the loop that TorchRec's own tutorials lead to, on batches already in memory."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import ShardingEnv

from shardrec.models.inputs import LABEL, Lookup
from shardrec.models.network import Network
from shardrec.sharding.batch import Batch
from shardrec.sharding.cluster import Cluster
from shardrec.sharding.collections import KeyedBatch
from shardrec.sharding.distributed.ranks import Ranks, table_group
from shardrec.sharding.sharders import fuse_optimizer
from shardrec.trainer.config.schema import ResolvedConfig

Stock = tuple[list[nn.Module], nn.Module]
"""TorchRec collections, and a module from the batch's dense tensors and their outputs to logits and any other loss."""
MakeStock = Callable[[Sequence[Lookup], ResolvedConfig], Stock]


def bags(lookups: Sequence[Lookup], config: ResolvedConfig, prefix: str, width: int) -> EmbeddingBagCollection:
    dtype = DataType.FP16 if config.tables.dtype == "fp16" else DataType.FP32
    tables = [
        EmbeddingBagConfig(lookup.table.rows, width, f"{prefix}{number}", dtype, [lookup.feature])
        for number, lookup in enumerate(lookups)
    ]
    return EmbeddingBagCollection(tables, device=torch.device("meta"))


def hidden_layers(sizes: Sequence[int], batch_norm: bool, activation: Callable[[int], nn.Module]) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, units in pairwise(sizes):
        layers.extend([nn.Linear(inputs, units), *[nn.BatchNorm1d(units)] * batch_norm, activation(units)])
    return layers


def mlp(inputs: int, options: Any, activation: Callable[[int], nn.Module] = lambda _: nn.ReLU()) -> nn.Sequential:
    """[batch, inputs] -> [batch]."""
    layers = hidden_layers([inputs, *options.hidden], options.batch_norm, activation)
    return layers.extend([nn.Linear(options.hidden[-1], 1), nn.Flatten(0)])


def field_model(lookups: Sequence[Lookup], config: ResolvedConfig) -> Stock:
    """`lr`, `fm`, `dnn` or `deepfm`."""
    options: Any = config.model
    weights = [bags(lookups, config, "weights", 4)] if options.name != "dnn" else []
    vectors = [bags(lookups, config, "vectors", options.width)] if options.name != "lr" else []
    return [*weights, *vectors], _FieldModel(len(lookups), options)


class _FieldModel(nn.Module):
    def __init__(self, fields: int, options: Any) -> None:
        super().__init__()
        self.fields, self.linear, self.pairs = fields, options.name != "dnn", options.name in ("fm", "deepfm")
        self.bias = nn.Parameter(torch.zeros(1))
        self.mlp = mlp(fields * options.width, options) if options.name in ("dnn", "deepfm") else None

    def forward(self, dense: Mapping[str, Tensor], *found: KeyedTensor) -> tuple[Tensor, float]:
        weights, vectors, logits = found[0].values(), found[-1].values(), self.bias
        if self.linear:
            logits = logits + weights[:, ::4].sum(dim=1)
        if self.pairs:
            each = vectors.view(len(vectors), self.fields, -1)
            logits = logits + 0.5 * (each.sum(dim=1).square() - each.square().sum(dim=1)).sum(dim=1)
        return logits + self.mlp(vectors) if self.mlp else logits, 0.0


class _Loss(nn.Module):
    def __init__(self, model: nn.Module, bf16: bool) -> None:
        super().__init__()
        self.model, self.bf16 = model, bf16

    def forward(self, batch: KeyedBatch, found: list[Any]) -> tuple[Tensor, Tensor]:
        labels = batch.dense[LABEL]
        with torch.autocast(labels.device.type, torch.bfloat16, enabled=self.bf16):
            logits, other = self.model(batch.dense, *found)
        loss = F.binary_cross_entropy_with_logits(logits.float(), labels) + other
        return loss, loss.detach()


class _Whole(nn.Module):
    def __init__(self, collections: list[nn.Module], dense: nn.Module) -> None:
        super().__init__()
        self.collections, self.dense = nn.ModuleList(collections), dense

    def forward(self, batch: KeyedBatch) -> tuple[Tensor, Tensor]:
        return self.dense(batch, [collection(batch.features) for collection in self.collections])


def stock_loop(
    make: MakeStock, ours: Network, config: ResolvedConfig, batches: Sequence[Batch], ranks: Ranks
) -> Callable[[int], Tensor]:
    """A function that takes that many steps, with our tables, precision and optimizers, and returns the last loss."""
    collections, dense = make(ours.model.lookups, config)
    module, group, cluster = _Whole(collections, _Loss(dense, ours.bf16)), table_group(ranks), Cluster.of(ranks)
    fuse_optimizer(module.collections.parameters(), config.tables, config.tables.lr)
    # Left alone, the planner replicates small tables and leaves them to the dense optimizer, which is other work.
    fused = ParameterConstraints(compute_kernels=["fused"])
    tables = [name.split(".")[-2] for name, _ in module.collections.named_parameters()]
    topology = Topology(ranks.size, cluster.device, cluster.gpu_bytes or None, local_world_size=ranks.local_size)
    planner = EmbeddingShardingPlanner(topology, constraints=dict.fromkeys(tables, fused))
    plan = planner.collective_plan(module, pg=group)
    model = DistributedModelParallel(module, ShardingEnv.from_process_group(group), ranks.device, plan)
    pipeline = TrainPipelineSparseDist(model, torch.optim.Adam(dense.parameters(), fused=True), ranks.device)
    keys = [lookup.feature for lookup in ours.model.lookups]

    def run(steps: int) -> Tensor:
        coming = (KeyedBatch.of(batch, keys) for batch in islice(cycle(batches), steps))
        return [pipeline.progress(coming) for _ in range(steps)][-1]

    return run
