"""Searches the whole catalogue while each rank holds only its own span of the item vectors.

Queries travel to the vectors, and short lists travel back. Then all ranks merge their own queries' lists at once.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardrec.models.inputs import RESERVED_ROWS
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.rows import Ragged
from shardrec.trainer.sampling.lists import only, owners_of

T = TypeVar("T")
Found = tuple[np.ndarray, np.ndarray]
"""Scores and table rows, [queries, k] each and best first. Where there are no more items, the row is 0."""
Search = Callable[[np.ndarray, int, Ragged], Found]

_TILE_ITEMS = 1 << 15
_TILE_SCORES = {"cpu": 1 << 22, "cuda": 1 << 27}
_RUN = 16


def in_step(parts: Iterator[T], nothing: T, ranks: Ranks) -> Iterator[T]:
    """This rank's parts, and then `nothing` for as long as another rank has any."""
    while True:
        part = next(parts, None)
        if not ranks.sum(torch.tensor(int(part is not None))):
            return
        yield nothing if part is None else part


class ExactTopK:
    """`vectors` are those of the table rows from `first` on. An item whose vector is zero has none, and is never found.

    `fetch` and `top` run on all ranks together, each with its own queries.
    """

    def __init__(self, vectors: Tensor, first: int, ranks: Ranks) -> None:
        self.vectors, self.first, self.ranks = vectors, first, ranks
        self.width = vectors.shape[1]
        self.blank = ~vectors.any(dim=1)

    def fetch(self, rows: np.ndarray) -> np.ndarray:
        """[rows, width], with zeros for the reserved rows."""
        vectors = np.zeros((len(rows), self.width), np.float32)
        answers = []
        for asked in self.ranks.gather(rows):
            here = np.flatnonzero(self.holds(asked))
            held = self.vectors[torch.from_numpy(asked[here].astype(np.int64) - self.first)].cpu().numpy()
            answers.append((here, held))
        for places, values in self.ranks.all_to_all(answers):
            vectors[places] = values
        return vectors

    def top(self, queries: np.ndarray, k: int, left_out: Ragged, search: Search | None = None) -> Found:
        """The `k` items of the highest inner product with each query. A query of zeros finds none."""
        found = [
            (search or self.exact)(theirs, k, only(unwanted, self.holds(unwanted.values)))
            for theirs, unwanted in self.ranks.gather((queries, left_out))
        ]
        scores, rows = best_of(self.ranks.all_to_all(found), k)
        return scores, np.where(np.isfinite(scores) & queries.any(axis=1, keepdims=True), rows, 0)

    def holds(self, rows: np.ndarray) -> np.ndarray:
        return (rows >= max(self.first, RESERVED_ROWS)) & (rows < self.first + len(self.vectors))

    def exact(self, queries: np.ndarray, k: int, left_out: Ragged) -> Found:
        """Searches this rank's items, a tile at a time. `left_out` holds only rows of theirs."""
        device = self.vectors.device
        step = max(1, _TILE_SCORES[device.type] // max(1, min(len(self.vectors), _TILE_ITEMS)))
        asked = torch.tensor(queries).to(device)
        scores = asked.new_full((len(queries), k), -torch.inf)
        rows = torch.zeros_like(scores, dtype=torch.long)
        for start in range(0, len(self.vectors) if len(queries) else 0, _TILE_ITEMS):
            items, absent = self.vectors[start : start + _TILE_ITEMS], self.blank[start : start + _TILE_ITEMS]
            if filling := -len(items) % _RUN:
                items, absent = F.pad(items, (0, 0, 0, filling)), F.pad(absent, (0, filling), value=True)
            absent, first = absent.nonzero()[:, 0], self.first + start
            unwanted = only(left_out, (left_out.values >= first) & (left_out.values < first + _TILE_ITEMS))
            pairs = torch.from_numpy(np.stack([owners_of(unwanted), unwanted.values - first])).to(device)
            for low in range(0, len(queries), step):
                high = min(low + step, len(queries))
                tile = (asked[low:high] @ items.T).index_fill_(1, absent, -torch.inf)
                query, item = pairs[:, unwanted.offsets[low] : unwanted.offsets[high]]
                tile.view(-1).index_fill_(0, (query - low) * len(items) + item, -torch.inf)
                values, places = _top(tile, k)
                scores[low:high], best = torch.cat([scores[low:high], values], dim=1).topk(k)
                rows[low:high] = torch.cat([rows[low:high], places + first], dim=1).gather(1, best)
        return scores.cpu().numpy(), rows.cpu().numpy()


def best_of(parts: list[Found], k: int) -> Found:
    """Earlier parts win ties."""
    scores, rows = (np.concatenate(arrays, axis=1) for arrays in zip(*parts))
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)


def _top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k lie in the k runs with the highest maxima, and maxima are far cheaper than a selection."""
    runs = scores.shape[1] // _RUN
    if runs <= 2 * k:
        return scores.topk(min(k, scores.shape[1]))
    best_runs = scores.view(len(scores), _RUN, runs).amax(dim=1).topk(k, sorted=False).indices
    places = (best_runs[:, None] + runs * torch.arange(_RUN, device=scores.device)[:, None]).flatten(1)
    values, chosen = scores.gather(1, places).topk(k)
    return values, places.gather(1, chosen)
