"""Checks the default settings: on generated logs against logistic regression, and on real data against LightGBM.

    python benchmarks/defaults.py logs [--only tuned|held-out]
    python benchmarks/defaults.py real FOLDER [FOLDER ...]
    python benchmarks/defaults.py batch

Each FOLDER holds Parquet in `train`, `valid` and `test`, with a column `label`. It exits with 1 if a target is missed.
"""

import argparse
import itertools
import logging
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from generated_logs import HELD_OUT, TUNED_ON, Log

from shardrec.launch import api

BATCHES = (8192, 65_536)
MODELS = ("lr", "deepfm", "dnn")
AUC_BEHIND = 0.002
CALIBRATION = 0.05
TEST_CLICKS = 10_000
MOST_TEST_VALUES = 24_000_000

Row = tuple[list[str], bool]
"""The cells of a line, and whether it meets the targets."""


def tested(folder: Path, out: Path, settings: dict[str, object]) -> dict[str, float]:
    splits = {f"data.{name}": str(folder / name) for name in ("train", "valid", "test") if (folder / name).exists()}
    return api.train(splits | settings | {"out": str(out)})["test"]


def on_log(name: str, log: Log) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log.write(folder / "train", log.rows, 0)
        if log.epochs is None:
            log.write(folder / "valid", log.rows // 8, 1)
        log.write(folder / "test", min(math.ceil(TEST_CLICKS / log.rate), MOST_TEST_VALUES // log.columns), 2)
        found = [tested(folder, folder / model, {"model.name": model, "train.epochs": log.epochs}) for model in MODELS]
    gains = [metrics["auc"] - found[0]["auc"] for metrics in found[1:]]
    calibrations = [metrics["calibration"] for metrics in found[1:]]
    cells = [name, f"{log.rows:,}", f"{100 * log.rate:g}%", f"{found[0]['auc']:.4f}"]
    cells += [*(f"{gain:+.4f}" for gain in gains), *(f"{calibration:.3f}" for calibration in calibrations)]
    return cells, min(gains) >= -AUC_BEHIND and max(abs(value - 1) for value in calibrations) <= CALIBRATION


def lightgbm_auc(folder: Path) -> float:
    """On the test rows, with the settings and the number of trees that are best on the validation rows."""
    import lightgbm

    train, valid, test = (pq.read_table(folder / name) for name in ("train", "valid", "test"))
    names = [name for name in train.column_names if name != "label"]
    numeric = [
        name for name in names if pa.types.is_integer(train[name].type) or pa.types.is_floating(train[name].type)
    ]
    small = [name for name in numeric if pc.count_distinct(train[name]).as_py() <= 100]
    named_ids = [name for name in names if name not in numeric or name.endswith(("_id", "_code", "user", "item"))]

    def fit(ids: list[str], leaves: int, smoothing: float) -> tuple[float, float]:
        def rows(table: pa.Table, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
            columns = [pc.index_in(table[n], pc.unique(train[n])) if n in ids else table[n] for n in names]
            values = np.column_stack([column.to_numpy().astype(float) for column in columns])
            return lightgbm.Dataset(
                values, table["label"].to_numpy(), reference=reference, categorical_feature=[*map(names.index, ids)]
            )

        settings = {"objective": "binary", "metric": "auc", "learning_rate": 0.06, "feature_fraction": 0.5}
        settings |= {"num_leaves": leaves, "lambda_l2": 5, "cat_smooth": smoothing, "cat_l2": smoothing, "verbose": -1}
        fitted = rows(train)
        stop = lightgbm.early_stopping(50, verbose=False)
        trees = lightgbm.train(settings, fitted, 2000, valid_sets=[rows(valid, fitted)], callbacks=[stop])
        scores = trees.predict(rows(test).data)
        return trees.best_score["valid_0"]["auc"], auc(scores, test["label"].to_numpy())

    # Whole numbers with few values may be ids too. One middling setting decides that for the rest.
    readings = [named_ids, *([sorted({*named_ids, *small})] if set(small) - set(named_ids) else [])]
    first = [fit(ids, 31, 10) for ids in readings]
    ids = readings[first.index(max(first))]
    others = [fit(ids, *setting) for setting in itertools.product((7, 31, 127), (10, 100)) if setting != (31, 10)]
    return max(first + others)[1]


def auc(scores: np.ndarray, labels: np.ndarray) -> float:
    negatives, positives = np.sort(scores[labels == 0]), scores[labels == 1]
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / 2 / len(negatives))


def on_real(folder: Path) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        ours = tested(folder, Path(scratch) / "run", {})
    theirs = lightgbm_auc(folder)
    cells = [folder.name, f"{ours['auc']:.4f}", f"{theirs:.4f}", f"{ours['auc'] - theirs:+.4f}"]
    return [*cells, f"{ours['logloss']:.4f}"], ours["auc"] >= theirs


def on_batches() -> Row:
    log = Log(20_000_000, 0.03, users=500_000, items=50_000, columns=8, largest=3000)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log.write(folder / "train", log.rows, 0)
        log.write(folder / "test", 1_000_000, 2)
        usual, large = (tested(folder, folder / str(size), {"train.batch_size": size})["auc"] for size in BATCHES)
    return [f"{usual:.4f}", f"{large:.4f}"], large > usual - AUC_BEHIND


def show(header: list[str], rows: Iterator[Row]) -> bool:
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    all_met = True
    for cells, met in rows:
        print(f"| {' | '.join(cells)} |{'' if met else ' MISSED'}", flush=True)
        all_met &= met
    return all_met


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("logs").add_argument("--only", choices=["tuned", "held-out"])
    commands.add_parser("real").add_argument("folders", type=Path, nargs="+")
    commands.add_parser("batch")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if arguments.command == "batch":
        return show([f"test AUC at batch {size:,}" for size in BATCHES], iter([on_batches()]))
    if arguments.command == "real":
        return show(["data", "DeepFM", "LightGBM", "difference", "DeepFM's log loss"], map(on_real, arguments.folders))
    logs = {"tuned": TUNED_ON, "held-out": HELD_OUT, None: TUNED_ON | HELD_OUT}[arguments.only]
    header = ["log", "rows", "clicks", "`lr`", "`deepfm`", "`dnn`", "`deepfm` calibration", "`dnn` calibration"]
    return show(header, itertools.starmap(on_log, logs.items()))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
