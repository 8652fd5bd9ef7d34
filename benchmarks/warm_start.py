"""Compares three ways to score tomorrow, on generated days whose ids drift.

python benchmarks/warm_start.py OUT
"""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from shardrec.trainer.config.loading import load_config
from shardrec.trainer.train import train

TURNOVER = 0.3


def write_day(path: Path, day: int, rows: int, ids: int, seed: int, part: int = 0) -> str:
    """`ids` users and as many items are active, and each day replaces `TURNOVER` of them."""
    truth, random = np.random.default_rng(seed), np.random.default_rng([seed, day, part])
    effects, tastes = truth.normal(size=(2, 2 * ids)), truth.normal(size=(2, 2 * ids, 2))
    users, items = random.integers(ids, size=(2, rows)) + int(day * TURNOVER * ids)
    logits = effects[0, users] + effects[1, items] + 0.5 * (tastes[0, users] * tastes[1, items]).sum(axis=1) - 1
    labels = random.random(rows) < 1 / (1 + np.exp(-logits))
    pq.write_table(pa.table({"user_id": users, "item_id": items, "label": labels}), path)
    return str(path)


def compare(out: Path, rows: int, ids: int, seed: int, *settings: str) -> dict[str, dict]:
    """Each model's metrics on rows of the second day that none of them saw."""
    out.mkdir(parents=True, exist_ok=True)
    first, second = (write_day(out / f"day-{day}.parquet", day, rows, ids, seed) for day in (0, 1))
    test = write_day(out / "test.parquet", 1, rows, ids, seed, part=1)
    runs = {
        "stale": [f"data.train={first}"],
        "new_day_alone": [f"data.train={second}"],
        "warm_start": [f"data.train={second}", f"start_from={out / 'stale'}"],
    }
    common = [f"data.test={test}", f"train.seed={seed}", *settings]
    return {name: train(load_config(*common, *words, f"out={out / name}"))["test"] for name, words in runs.items()}


def main(out: Path, rows: int = 100_000, ids: int = 5000, seeds: int = 3) -> None:
    logging.disable(logging.INFO)
    results = [compare(out / f"seed-{seed}", rows, ids, seed) for seed in range(seeds)]
    for name in results[0]:
        auc, loss = ([result[name][metric] for result in results] for metric in ("auc", "logloss"))
        print(f"{name:14} AUC {np.mean(auc):.4f} ({min(auc):.4f} to {max(auc):.4f}), log loss {np.mean(loss):.4f}")


if __name__ == "__main__":
    typer.run(main)
