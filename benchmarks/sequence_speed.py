"""How the cost of a DIN or DIEN step follows its real items, from Parquet to optimizer step, on one thread.

python benchmarks/sequence_speed.py
"""

import tempfile
from pathlib import Path

import histories
import numpy as np
from histories import Histories
from peers import step_seconds

from shardrec.launch import terminal
from shardrec.trainer.bench.measure import Bench
from shardrec.trainer.config.loading import load_config

STEPS = 4


def main() -> None:
    terminal.set_up(level=40)
    long = Histories(mean=100, longest=1000)
    one_long = Histories().lengths(STEPS)
    one_long[:: long.batch_size] = 1000
    shapes = {
        "skewed, at most 100": Histories().lengths(STEPS),
        "the same, and one of 1,000": one_long,
        "all 100": np.full(STEPS * long.batch_size, 100),
        "skewed, at most 1,000": long.lengths(STEPS),
        "all 1,000": np.full(long.batch_size, 1000),
    }
    print("| histories | items a batch | DIN ms | µs an item | DIEN ms | µs an item |\n|---|---|---|---|---|---|")
    for title, lengths in shapes.items():
        cells, items = [], long.batch_size * lengths.mean()
        with tempfile.TemporaryDirectory() as folder:
            histories.write(lengths, file := Path(folder, "rows.parquet"))
            for name in ("din", "dien"):
                bench = Bench(long.configure(load_config(f"model.name={name}", "train.threads=1"), file))
                seconds = min(step_seconds(bench.loop, len(lengths) // long.batch_size) for _ in range(3))
                cells.append(f"{1e3 * seconds:.0f} | {1e6 * seconds / items:.2f}")
        print(f"| {title} | {items:,.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
