"""Cuts a looked-up batch into runs of examples, for gradient accumulation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shardrec.models.inputs import Inputs, weights_key


@dataclass(frozen=True)
class MicroBatch:
    inputs: Inputs
    ids: Tensor
    spans: list[slice]
    """Its part of the batch's pooled rows, and then of each other lookup's."""


def micro_batch_size(examples: int, count: int) -> int:
    """Of all but the last, so that they share one compilation and one CUDA graph."""
    return -(-examples // count)


def micro_batches(inputs: Inputs, ids: Tensor, count: int) -> Iterator[MicroBatch]:
    """`ids` are `Network.needed_ids`. Every dense input must be by example, or by id of a weighted list."""
    assert inputs.lengths is not None
    batch, names = len(inputs.pooled), list(inputs.rows)
    edges = [*range(0, batch, micro_batch_size(batch, count)), batch]
    unpooled = inputs.lengths[len(inputs.lengths) - len(names) :]
    row_edges = F.pad(unpooled.cumsum(dim=1), (1, 0))[:, edges].tolist() if names else []
    counts = [len(rows) for rows in inputs.rows.values()] if len(ids) else []
    single_ids, *other_ids = ids.split([len(ids) - sum(counts), *counts])

    for bounds in zip(*map(pairwise, [edges, *row_edges])):
        examples, *spans = (slice(start, stop) for start, stop in bounds)
        rows = {name: inputs.rows[name][span] for name, span in zip(names, spans)}
        by_id = dict(zip(map(weights_key, names), spans))
        dense = {key: values[by_id.get(key, examples)] for key, values in inputs.dense.items()}
        own_ids = [single_ids.view(-1, batch)[:, examples].flatten()]
        own_ids += [each[span] for each, span in zip(other_ids, spans)]
        part = replace(inputs, pooled=inputs.pooled[examples], rows=rows, dense=dense)
        yield MicroBatch(replace(part, lengths=inputs.lengths[:, examples]), torch.cat(own_ids), [examples, *spans])
