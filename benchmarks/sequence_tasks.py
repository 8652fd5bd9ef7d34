"""Trains a pooled model, DIN and DIEN on generated data in which only some of a history's items matter.

    python benchmarks/sequence_tasks.py

related: the label says whether any item of the history is of the target's category.
recent:  a history is 3 to 6 runs of one category each, one of them the target's; the label says whether it is the last.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardrec.trainer.config.loading import override
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.rows import offsets_of
from shardrec.trainer.train import train

TASKS = ("related", "recent")
MODELS = ("dnn", "din", "dien")
SPLITS = {"train": 30_000, "valid": 3000, "test": 3000}
CATEGORIES, ITEMS_EACH = 100, 3


def generate(task: str, rows: int, random: np.random.Generator) -> pa.Table:
    label, target = random.integers(0, 2, rows), random.integers(0, CATEGORIES, rows)
    interests = random.integers(10, 31, rows) if task == "related" else random.integers(3, 7, rows)
    offsets = offsets_of(interests)
    past = (np.repeat(target, interests) + random.integers(1, CATEGORIES, offsets[-1])) % CATEGORIES
    if task == "related":
        past[(offsets[:-1] + random.integers(0, interests))[label == 1]] = target[label == 1]
    else:
        past[offsets[1:] - 1 - np.where(label, 0, random.integers(1, interests))] = target
        runs = random.integers(2, 7, len(past))
        past, offsets = np.repeat(past, runs), offsets_of(runs)[offsets]
    item, past_item = (ITEMS_EACH * cate + random.integers(0, ITEMS_EACH, len(cate)) for cate in (target, past))
    lists = {"hist_item": past_item, "hist_cate": past}
    histories = {name: pa.ListArray.from_arrays(offsets, values) for name, values in lists.items()}
    return pa.table({"label": label, "item": item, "cate": target} | histories)


def auc(task: str, model: str, folder: Path, **changes: object) -> float:
    """On the test rows, with default settings."""
    files = {f"data.{split}": str(folder / f"{task}-{split}.parquet") for split in SPLITS}
    for seed, (file, rows) in enumerate(zip(files.values(), SPLITS.values())):
        pq.write_table(generate(task, rows, np.random.default_rng(seed)), file)
    settings = {"model.name": model, "train.epochs": 3, "out": str(folder / f"{task}-{model}")}
    return train(override(Config(), files | settings | changes))["test"]["auc"]


def main() -> None:
    print(f"| task | {' | '.join(MODELS)} |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for task in TASKS:
            print(f"| {task} | {' | '.join(f'{auc(task, model, Path(folder)):.3f}' for model in MODELS)} |", flush=True)


if __name__ == "__main__":
    main()
