"""Whole tables of one width, end to end in one tensor, so that one read and one update serve them all."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shardrec.models.inputs import Table
from shardrec.sharding.config import ADAM_BETAS, EPS, Optimizer
from shardrec.sharding.shards import WEIGHTS, Shard


class Stack:
    """A table's rows are at `starts[name]` onwards."""

    def __init__(self, tables: Sequence[Table], optimizer: Optimizer, device: torch.device) -> None:
        self.tables, self.optimizer = tables, optimizer
        *starts, rows = accumulate((table.rows for table in tables), initial=0)
        self.starts = {table.name: start for table, start in zip(tables, starts)}
        width = tables[0].stored_width
        widths = {"sgd": [], "rowwise_adagrad": [1], "adagrad": [width], "adam": [width, width]}[optimizer]
        # A single column is kept as a vector, which torch indexes several times faster.
        self.weights, *self.state = (torch.zeros(rows, size, device=device).squeeze(1) for size in (width, *widths))
        self._places: Tensor | None = None

    def shards(self) -> Iterator[Shard]:
        parts = {WEIGHTS: self.weights} | {f"momentum{n}": state for n, state in enumerate(self.state, start=1)}
        for table in self.tables:
            for part, tensor in parts.items():
                own = tensor.narrow(0, self.starts[table.name], table.rows)
                yield Shard(table.name, part, 0, 0, own.view(table.rows, -1))

    def read(self, rows: Tensor) -> Tensor:
        """[rows, stored width]."""
        return self.weights.index_select(0, rows).view(len(rows), self.tables[0].stored_width)

    def update(self, rows: Tensor, grad: Tensor, lr: float, steps: int) -> None:
        """FBGEMM's rules. `grad` is that of `read(rows)`, and `steps` counts this one."""
        rows, step = self._sum_repeats(rows, grad.squeeze(1))
        if self.optimizer == "adam":
            first, second = ADAM_BETAS
            mean = self._accumulate(self.state[0], rows, (1 - first) * step, first)
            square = self._accumulate(self.state[1], rows, (1 - second) * step.square(), second)
            step = mean / (1 - first**steps) / ((square / (1 - second**steps)).sqrt() + EPS)
        elif self.optimizer == "adagrad":
            step /= self._accumulate(self.state[0], rows, step.square()).sqrt() + EPS
        elif self.optimizer == "rowwise_adagrad":
            single = step.dim() == 1
            square = (step.square() if single else step.square().sum(dim=1)) / self.tables[0].kernel_width
            root = self._accumulate(self.state[0], rows, square).sqrt() + EPS
            step /= root if single else root[:, None]
        self.weights.index_add_(0, rows, step.mul_(-lr))

    def _sum_repeats(self, rows: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Each row once, with its total gradient. Every use writes its place by its row, and one wins: no sorting."""
        if self._places is None:
            self._places = rows.new_empty(len(self.weights), dtype=torch.int32)
        places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        winners = self._places.scatter_(0, rows, places).index_select(0, rows)
        won = torch.from_numpy(np.flatnonzero((winners == places).cpu())).to(rows.device)  # A third of torch's time.
        totals = grad.new_zeros(grad.shape).index_add_(0, winners.long(), grad)
        return rows.index_select(0, won), totals.index_select(0, won)

    @staticmethod
    def _accumulate(state: Tensor, rows: Tensor, addend: Tensor, kept: float = 1) -> Tensor:
        total = addend.add(state.index_select(0, rows), alpha=kept)
        state.index_copy_(0, rows, total)
        return total
