"""CPU time and peak memory of export, evaluate and predict, at one size and at ten times that.

python benchmarks/scoring_scale.py [--rows 100000] [--table-rows 1000000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SHARDREC = Path(sys.executable).with_name("shardrec")
COMMANDS = (
    "export run export",
    "evaluate run data",
    "predict run data from-run",
    "predict export data from-export",
)


def prepare(folder: str, rows: int, table_rows: int) -> None:
    """A default DeepFM after one step. Two hashed tables hold nearly all of its rows."""
    from shardrec.trainer.config.loading import override
    from shardrec.trainer.config.schema import Config
    from shardrec.trainer.data.synthetic import ClickLog
    from shardrec.trainer.train import train

    ClickLog().write(f"{folder}/train", 10_000)
    ClickLog().write(f"{folder}/data", rows, split=1)
    hashed = {name: {"type": "id", "encoding": "hash", "rows": table_rows // 2} for name in ("C3", "C4")}
    settings = {"data.train": f"{folder}/train", "data.infer": True, "features": hashed, "out": f"{folder}/run"}
    train(override(Config(), settings | {"train.max_steps": 1, "tables.backend": "plain"}))


def measure(command: str, folder: str) -> str:
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    child = subprocess.Popen([SHARDREC, *command.split()], cwd=folder, env=one_thread, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"shardrec {command} failed.")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss * 1024 / 1e6:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--table-rows", type=int, default=1_000_000)
    options = parser.parse_args()
    print("| rows | table rows |", " | ".join(f"`{' '.join(command.split()[:2])}`" for command in COMMANDS), "|")
    print("|---" * (2 + len(COMMANDS)) + "|")
    for scale in (1, 10):
        rows, table_rows = scale * options.rows, scale * options.table_rows
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, because a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(prepare, folder, rows, table_rows).result()
            results = " | ".join(measure(command, folder) for command in COMMANDS)
            print(f"| {rows:,} | {table_rows:,} | {results} |", flush=True)


if __name__ == "__main__":
    main()
