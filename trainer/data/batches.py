"""From a source's rows to one rank's batches."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from shardrec.models.inputs import WEIGHT
from shardrec.models.network import Network
from shardrec.sharding.batch import Batch, id_order
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.arrays import concatenate, copy_into
from shardrec.trainer.data.partition import EpochPartition
from shardrec.trainer.data.prefetch import prefetch
from shardrec.trainer.data.reader import Seed, Source
from shardrec.trainer.data.rows import Ragged, Rows, cut, values_of


@dataclass(frozen=True)
class Sampler:
    """Changes each step's rows after they are read, to add negatives for example."""

    apply: Callable[[Rows, np.random.Generator], Rows]
    """Must return at least one row."""
    growth: int | None = 1
    """Rows out for each row in, or None if that varies."""


@dataclass(frozen=True)
class Step:
    batch: Batch
    rows: Rows
    filler: bool
    """The rank had no rows in this step, and holds a stand-in of zero weight."""
    weight: float
    """The sum of this rank's sample weights."""


def collate(rows: Rows, features: Sequence[str], id_type: type = np.int64, pinned: bool = False) -> Batch:
    """`features` are the lookups' in `id_order`. Other NumPy columns whose names start with "@" are dense inputs."""
    columns = [rows.columns[feature] for feature in features]
    lists = {index: column for index, column in enumerate(columns) if isinstance(column, Ragged)}
    lengths = _ones(len(columns), len(rows), pinned)
    if lists:
        lengths = _copied([lengths.numpy()], lengths.shape, np.int32, pinned)
        listed = concatenate([column.lengths for column in lists.values()])
        lengths.numpy()[list(lists)] = listed.reshape(len(lists), len(rows))
    dense = {
        name: _copied([values_of(column)], values_of(column).shape, values_of(column).dtype, pinned)
        for name, column in rows.columns.items()
        if name.startswith("@") and isinstance(column, np.ndarray | Ragged)
    }
    totals = [len(lists[index].values) if index in lists else len(rows) for index in range(len(columns))]
    ids = _copied(rows.flat(features), [sum(totals)], id_type, pinned)
    return Batch(ids, lengths, totals, dense, len(rows), one_each=not lists)


def _copied(parts: Sequence[np.ndarray], shape: Sequence[int], dtype: type | np.dtype, pinned: bool) -> Tensor:
    """The parts end to end. NumPy copies them, since torch would wake a team of threads for it."""
    tensor = torch.empty(shape, dtype=_torch_type(dtype), pin_memory=pinned)
    copy_into(tensor.numpy(), parts)
    return tensor


@cache
def _torch_type(dtype: type | np.dtype) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


@lru_cache(2)
def _ones(lookups: int, examples: int, pinned: bool) -> Tensor:
    return _copied([np.ones((lookups, examples), np.int32)], (lookups, examples), np.int32, pinned)


def steps(
    source: Source,
    partition: EpochPartition,
    network: Network,
    ranks: Ranks,
    *,
    shuffle: Seed | None = None,
    sampler: Sampler | None = None,
    first_step: int = 0,
    row_weight: float | None = None,
    background: bool = True,
) -> Generator[Step, None, None]:
    """This rank's steps of `partition`. The ranks must draw them together if the sampler's growth varies.

    `row_weight` is the weight that each row is expected to have after sampling. A step's loss is divided by what its
    rows are expected to weigh, or without it, by the number of its examples. Dividing by what they do weigh would
    take from a heavy row most of its weight.
    """
    features = [lookup.feature for lookup in id_order(network.model.lookups)]
    # Ids are copied to the device and sent between ranks, so they are no wider than they must be.
    wide = network.zero_collision or any(table.rows > 2**30 for table in network.model.tables)
    on_gpu = ranks.device.type == "cuda"

    def prepare() -> Iterator[Step]:
        if on_gpu:  # To pin memory, a new thread would otherwise open a context on GPU 0.
            torch.cuda.set_device(ranks.device)
        chunks = source.read(partition.share(ranks.rank), shuffle)
        for step, rows in enumerate(cut(prefetch(chunks, 1) if background else chunks, partition.sizes(ranks.rank))):
            filler = not len(rows)
            if filler:  # A row that this step holds anyway: Adam moves whatever it touches, even with no gradient.
                stop = partition.share(0)[-1][1]
                rows = next(source.read([(stop - 1, stop)], shuffle)).slice(0, 1)
            if sampler:
                rows = sampler.apply(rows, np.random.default_rng([*(shuffle or ()), 2, first_step + step, ranks.rank]))
            if filler:
                rows = rows.plus({WEIGHT: np.zeros(len(rows), np.float32)})
            weight = float(rows[WEIGHT].sum(dtype=np.float64)) if WEIGHT in rows.columns else len(rows)
            yield Step(collate(rows, features, np.int64 if wide else np.int32, on_gpu), rows, filler, weight)

    growth = sampler.growth if sampler else 1
    spare_core = on_gpu or torch.get_num_threads() > 1
    for number, step in enumerate(prefetch(prepare(), 4) if background and spare_core else prepare()):
        batch, rows = step.batch, partition.step_rows(number)
        if growth is None:
            mine = torch.zeros(2, ranks.size, dtype=torch.float64)
            mine[0, ranks.rank] = batch.examples
            mine[1, ranks.rank] = step.weight
            sizes, weights = ranks.sum(mine)
            batch.stride, total = int(sizes.max()), float(weights.sum())
        else:
            batch.stride, total = -(-rows // ranks.size) * growth, rows * growth
        if row_weight is not None:
            total = rows * row_weight
        batch.scale = ranks.size / total if total else 0.0
        yield step
