"""`shardrec retrieve`: each query's best items in the whole catalogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from shardrec.models.errors import UserError, import_extra
from shardrec.models.inputs import RESERVED_ROWS
from shardrec.models.retrieval.catalog import MAX_TOP
from shardrec.sharding.distributed.ranks import join
from shardrec.trainer.build import Run
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.frames import Path, addresses
from shardrec.trainer.data.kept import KEPT
from shardrec.trainer.data.rows import offsets_of
from shardrec.trainer.data.writer import check_output, write_parts
from shardrec.trainer.sampling.lists import no_lists
from shardrec.trainer.search.index import Index

ITEMS, SCORES = "items", "scores"
RECALL = 0.95

EXACT_ITEMS = 200_000
"""The most items that `auto` always searches exactly."""
EXACT_QUERIES = 10_000
"""Building an index costs about as much as this many exact queries."""


@dataclass(frozen=True)
class Retrieved:
    queries: int
    unanswered: int
    """Queries that got an empty list, because none of their items has a vector."""
    exact: bool
    recall: float | None = None
    """The share of the exact lists' items that the index found, over `checked` queries."""
    checked: int = 0


def retrieve(
    run: Path,
    queries: Path | Sequence[Path],
    out: Path,
    top: int = 10,
    keep: Sequence[str] = (),
    like: str | None = None,
    with_history: bool = False,
    search: Literal["auto", "exact", "faiss"] = "auto",
    recall: float | None = None,
) -> Retrieved:
    """Writes the kept columns, `items` and `scores` for each row of `queries`, in order and best first.

    `like` names a column of items, or of lists of them, whose nearest items are wanted. The items that a query is made
    from are left out of its list, unless `with_history`. An index is set to find `recall` of the exact lists.
    """
    ranks = join()
    keep = list(dict.fromkeys([keep] if isinstance(keep, str) else keep))
    _check(top, keep, search, recall)
    check_output(out, ranks)
    data = Dataset(addresses(queries), ranks)
    data.require([*keep, *filter(None, [like])])
    retriever = Run.load(run, retrieval_only="`shardrec predict` scores its rows.").retriever()
    small = retriever.space.size <= EXACT_ITEMS or data.rows <= EXACT_QUERIES
    # The index would take the search from a GPU to the CPU.
    exact = search == "exact" or (search == "auto" and (small or ranks.device.type == "cuda"))
    if not exact:
        import_extra("faiss", "retrieval")
    ids, kept = retriever.space.ids(), [(name, data.common_type(name)) for name in keep]
    schema = pa.schema([*kept, (ITEMS, pa.list_(ids.type)), (SCORES, pa.list_(pa.float32()))])

    catalogue = retriever.catalogue
    asked = retriever.queries_like(data, like, keep) if like else retriever.queries(data, keep)
    index = None if exact else Index(catalogue, recall or RECALL, data.rows)
    unanswered = []

    def batches() -> Iterator[pa.RecordBatch]:
        for some in asked:
            left_out = no_lists(len(some.rows)) if with_history else some.history
            scores, rows = (index or catalogue).top(some.vectors, top, left_out)
            if len(some.rows):
                found = rows > 0
                unanswered.append(np.count_nonzero(~some.vectors.any(axis=1)))
                offsets = pa.array(offsets_of(found.sum(axis=1)), pa.int32())
                lists = (ids.take(rows[found] - RESERVED_ROWS), pa.array(scores[found]))
                columns = [some.rows[KEPT + name] for name in keep]
                yield pa.record_batch([*columns, *(pa.ListArray.from_arrays(offsets, v) for v in lists)], schema=schema)

    write_parts(batches(), schema, out, ranks)
    return Retrieved(
        data.rows, int(sum(ranks.gather(sum(unanswered)))), exact, *(index.recall() if index else (None, 0))
    )


def _check(top: int, keep: Sequence[str], search: str, recall: float | None) -> None:
    if not 1 <= top <= MAX_TOP:
        raise UserError(f"--top must lie between 1 and {MAX_TOP:,}.")
    if taken := {ITEMS, SCORES} & {*keep}:
        raise UserError(f'the column "{min(taken)}" cannot be kept: the results have that name.')
    if search not in ("auto", "exact", "faiss"):
        raise UserError(f'--search is auto, exact or faiss, not "{search}".')
    if recall is not None and search == "exact":
        raise UserError("--recall has no effect on an exact search.")
    if recall is not None and not 0 < recall <= 1:
        raise UserError("--recall must be above 0 and at most 1.")
