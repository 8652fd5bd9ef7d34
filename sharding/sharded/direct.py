"""Lookups on a single rank, which has nothing to exchange.

The tables and their kernels are TorchRec's. Calling the kernels without its pipeline halves the host's time in a step.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function
from torchrec import KeyedTensor

from shardrec.models.inputs import Lookup
from shardrec.models.network import Result
from shardrec.sharding.batch import Batch
from shardrec.sharding.collections import ShardableModel


class DirectForward:
    """`ShardableModel.forward` for a `Batch` on the host. Every table must be whole, and without a map of ids."""

    def __init__(self, module: ShardableModel, kernels: Sequence[Any], device: torch.device) -> None:
        self.dense, self.device = module.dense, device
        by_table: dict[str, list[Lookup]] = {}
        for lookup in module.dense.network.model.lookups:
            by_table.setdefault(module.table_names[lookup.table.name], []).append(lookup)
        self.reads = [
            _Read(kernel, [lookup for table in kernel.table_names for lookup in by_table[table]], module.dense.keys)
            for kernel in kernels
        ]
        self._ones = torch.zeros(0)
        """The lengths of batches with one id in each lookup. They stay on the device, as do their offsets."""
        self._offsets_of_ones: list[Tensor] = []

    def __call__(self, batch: Batch) -> tuple[Tensor, Result]:
        with record_function("[lookup]"):
            if batch.one_each and batch.lengths.shape == self._ones.shape:
                batch, offsets = replace(batch, lengths=self._ones).to(self.device), self._offsets_of_ones
            else:
                batch = batch.to(self.device)
                offsets = [read.offsets(batch.lengths) for read in self.reads]
                if batch.one_each:
                    self._ones, self._offsets_of_ones = batch.lengths, offsets
            ids, bounds = batch.ids.long(), [0, *accumulate(batch.totals)]
            bags: list[KeyedTensor] = []
            rows: dict[str, Tensor] = {}
            for read, its_offsets in zip(self.reads, offsets):
                its_ids = _joined([ids[bounds[first] : bounds[stop]] for first, stop in read.spans])
                found = read.kernel(indices=its_ids, offsets=its_offsets)
                if read.pooled:
                    bags.append(KeyedTensor(read.keys, read.widths, found))
                else:
                    rows |= zip(read.keys, found.split([batch.totals[place] for place in read.places]))
        return self.dense.run(bags, rows, batch.ids, batch.lengths, batch.dense, batch.scale)


class _Read:
    """One kernel's lookups, in the kernel's order. `keys` is the order of the batch."""

    def __init__(self, kernel: Any, lookups: Sequence[Lookup], keys: list[str]) -> None:
        self.kernel, self.pooled = kernel, lookups[0].pooled
        self.keys = [lookup.feature for lookup in lookups]
        self.widths = [lookup.table.kernel_width for lookup in lookups]
        self.places = [keys.index(key) for key in self.keys]
        runs = [list(run) for _, run in groupby(enumerate(self.places), lambda pair: pair[1] - pair[0])]
        self.spans = [(run[0][1], run[-1][1] + 1) for run in runs]
        """The places, as runs of adjacent ones."""

    def offsets(self, lengths: Tensor) -> Tensor:
        own = _joined([lengths[first:stop] for first, stop in self.spans])
        return torch.ops.fbgemm.asynchronous_complete_cumsum(own.flatten().long())


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
