"""The sharded back end: fused tables under `DistributedModelParallel`, stepped by TorchRec's train pipeline."""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.types import ShardingEnv

from shardrec.models.network import Network, Result
from shardrec.sharding.batch import Batch
from shardrec.sharding.cluster import Cluster
from shardrec.sharding.collections import KeyedBatch, ShardableModel
from shardrec.sharding.config import TablesConfig
from shardrec.sharding.distributed.ranks import Ranks, table_group
from shardrec.sharding.engine import Engine
from shardrec.sharding.planner.planner import Job
from shardrec.sharding.planner.remedies import make_plan
from shardrec.sharding.sharded.bags_of_one import BagsOfOne
from shardrec.sharding.sharded.direct import DirectForward
from shardrec.sharding.sharded.exchange_guard import guarded
from shardrec.sharding.sharders import fuse_optimizer, sharders
from shardrec.sharding.shards import Shard

warnings.filterwarnings("ignore", "TBE B200 optimization")  # FBGEMM's note on a kernel's settings, on any GPU.


class ShardedEngine(Engine):
    def __init__(self, network: Network, config: TablesConfig, ranks: Ranks, batch: int, training: bool = True) -> None:
        super().__init__(network, ranks)
        config = config if training else config.for_inference(ranks.device.type)
        job = Job.of(network, config, Cluster.of(ranks), batch * ranks.size)
        self.plan = ranks.from_leader(lambda: make_plan(job))
        self.module = ShardableModel(network, config.dtype == "fp16", ranks.size)
        fuse_optimizer(self.module.table_parameters(), config)
        self.module.dense.to(ranks.device).step = self.dense_step
        env = ShardingEnv.from_process_group(table_group(ranks))
        with _WithoutDrawing():
            self.parallel = DistributedModelParallel(
                self.module,
                env,
                ranks.device,
                self.plan.sharding,
                sharders(config.exchange, job.batch),
                init_data_parallel=False,
            )
        self.steps = 0
        self._fused = self.module.fused_optimizers()
        self.kernels = [optimizer._emb_module for optimizer in self._fused]  # TorchRec has no public way to them.
        for kernel in self.kernels:
            BagsOfOne.attach(kernel)
        self._shards = self.module.shards()
        for table, id_map in self.module.id_maps().items():
            id_map.serve(table, [shard for shard in self._shards if shard.table == table.name])
            self._shards += id_map.shards(table.name, ranks.rank, ranks.size)
        whole = all(len(placed.shards) == 1 for placed in self.plan.tables) and not network.zero_collision
        self.pipelined = ranks.size > 1 or not whole
        """Otherwise there is nothing to exchange, and the kernels are called directly."""

    def train(self, batches: Iterator[Batch]) -> Iterator[Result]:
        self.parallel.train()
        self.set_steps_taken(self.steps)  # The kernels have counted every forward pass, those of validation too.
        for result in self._run(batches):
            self.steps += 1
            yield result

    def infer(self, batches: Iterator[Batch]) -> Iterator[Result]:
        self.parallel.eval()
        yield from self._run(batches)

    def shards(self) -> list[Shard]:
        # A cache holds newer rows than its table, and would hide whatever is written to the table.
        for kernel in self.kernels:
            kernel.flush()
            kernel.reset_cache_states()
        return list(self._shards)

    def describe(self) -> str:
        return self.plan.describe()

    def set_table_rate(self, lr: float) -> None:
        for optimizer in self._fused:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()  # The kernel updates in the backward pass; this only hands it the rate.

    def set_steps_taken(self, steps: int) -> None:
        self.steps = steps
        for kernel in self.kernels:
            kernel.set_optimizer_step(steps)
            kernel.iter_cpu.fill_(steps)  # The copy that Adam reads follows the other only while it is zero.

    @cached_property
    def _direct_forward(self) -> DirectForward:
        return DirectForward(self.module, self.kernels, self.ranks.device)

    @cached_property
    def _pipeline(self) -> TrainPipelineSparseDist:
        return TrainPipelineSparseDist(self.parallel, self.dense_optimizer, self.ranks.device)

    def _run(self, batches: Iterator[Batch]) -> Iterator[Result]:
        batches = guarded(batches, self.plan, self.network.model.lookups)
        return (self._run_pipelined if self.pipelined else self._run_directly)(batches)

    def _run_directly(self, batches: Iterator[Batch]) -> Iterator[Result]:
        training = self.parallel.training
        for batch in batches:
            # Handing the backward pass to the GPU's own thread costs more than the little that it has to launch.
            with torch.set_grad_enabled(training), torch.autograd.set_multithreading_enabled(False):
                if training:
                    self.dense_optimizer.zero_grad()
                loss, result = self._direct_forward(batch)
                if training:
                    loss.backward()
                    self.dense_optimizer.step()
            yield result

    def _run_pipelined(self, batches: Iterator[Batch]) -> Iterator[Result]:
        self._pipeline.reset()  # A run that was cut short leaves its prefetched batches behind.
        keyed = (KeyedBatch.of(batch, self.module.dense.keys) for batch in batches)
        while True:
            try:
                with torch.set_grad_enabled(self.parallel.training):
                    result = self._pipeline.progress(keyed)
            except StopIteration:
                return
            yield result


class _WithoutDrawing(TorchFunctionMode):
    """Leaves new tables at zero. TorchRec's random values take minutes for a billion rows, and are never used."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.uniform_, torch.nn.init.uniform_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})
