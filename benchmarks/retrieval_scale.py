"""CPU seconds of `vectors` and `retrieve` on one thread, without imports, at one size and at ten times that.

python -m benchmarks.retrieval_scale [--items 30000] [--queries 20000]
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardrec.trainer.config.loading import override
from shardrec.trainer.config.schema import Config
from shardrec.trainer.jobs.retrieve import retrieve
from shardrec.trainer.jobs.vectors import vectors
from shardrec.trainer.train import train

WIDTH, HISTORY, SHELF = 64, 10, 200

CASES: dict[str, tuple[tuple[int, int], Callable[[Path, Path, Path], object]]] = {
    "`vectors`": ((10, 1), lambda run, _, out: vectors(run, out)),
    "`vectors --table`": ((10, 1), lambda run, _, out: vectors(run, out, table="item")),
    "`vectors --users`": ((1, 10), lambda run, queries, out: vectors(run, out, users=queries)),
    "`retrieve --search exact`, more items": ((10, 1), lambda *paths: retrieve(*paths, search="exact")),
    "`retrieve --search exact`, more queries": ((1, 10), lambda *paths: retrieve(*paths, search="exact")),
    "`retrieve --like`": ((10, 10), lambda *paths: retrieve(*paths, like="hist_item")),
    "`retrieve --like --search faiss`": ((10, 10), lambda *paths: retrieve(*paths, like="hist_item", search="faiss")),
}
"""What the items and the queries are multiplied by for the larger job, and the job."""


def write_queries(path: Path, count: int, items: int) -> Path:
    """Each user keeps to one shelf."""
    random = np.random.default_rng(count)
    seen = random.integers(items // SHELF, size=(count, 1)) * SHELF + random.integers(SHELF, size=(count, 1 + HISTORY))
    history = pa.FixedSizeListArray.from_arrays(seen[:, 1:].ravel(), HISTORY)
    pq.write_table(pa.table({"user": np.arange(count), "item": seen[:, 0], "hist_item": history}), path)
    return path


def make_run(folder: Path, items: int) -> Path:
    """A `youtube_dnn` after one step. Its item vectors are given, and lie around their shelves' as trained ones do."""
    random = np.random.default_rng(0)
    shelves = random.standard_normal((items // SHELF + 1, WIDTH), np.float32)
    values = shelves[np.arange(items) // SHELF] + random.standard_normal((items, WIDTH), np.float32)
    start, run = folder / f"start-{items}.parquet", folder / f"run-{items}"
    column = pa.FixedSizeListArray.from_arrays(values.ravel(), WIDTH)
    pq.write_table(pa.table({"id": np.arange(items), "vector": column}), start)
    settings = {
        "data.train": str(write_queries(folder / f"train-{items}.parquet", 1000, items)),
        "features": {"item": {"type": "id", "start": str(start)}, "hist_item": {"type": "history", "table": "item"}},
        "model.name": "youtube_dnn",
        "train.max_steps": 1,
        "tables.backend": "plain",
        "out": str(run),
    }
    train(override(Config(), settings))
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=30_000)
    parser.add_argument("--queries", type=int, default=20_000)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"| command | {options.items:,} items, {options.queries:,} queries | items | queries | then | ratio |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        runs = {scale: make_run(folder, scale * options.items) for scale in (1, 10)}

        def seconds(job: Callable[[Path, Path, Path], object], items: int, queries: int) -> float:
            data = write_queries(folder / "queries.parquet", queries, items * options.items)
            out, start = folder / "out.parquet", time.process_time()
            job(runs[items], data, out)
            out.unlink()
            return time.process_time() - start

        for name, ((items, queries), job) in CASES.items():
            seconds(job, 1, 100)  # A first call has imports of its own.
            small, large = seconds(job, 1, options.queries), seconds(job, items, queries * options.queries)
            print(f"| {name} | {small:.2f} | x{items} | x{queries} | {large:.2f} | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
