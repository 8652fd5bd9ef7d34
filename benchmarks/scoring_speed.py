"""Scoring from raw values, against the peers' predict: one DeepFM, one thread, CPU time, the sides taking turns.

python benchmarks/scoring_speed.py [--peers PYTHON] [--hidden 400 400 400]
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from peer_process import peer_process

from shardrec.trainer.config.loading import override
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.synthetic import ClickLog, scaled_sizes
from shardrec.trainer.jobs.export import export
from shardrec.trainer.train import train

PEERS = ("torch_rechub", "deepctr_torch", "fuxictr")


def prepare(folder: Path, rows: int, hidden: list[int]) -> None:
    """Numbers are scaled and not bucketed, as the peers have them, so every side's MLP has the same inputs."""
    log = ClickLog(scaled_sizes(1_000_000))
    log.write(folder / "train", 100_000)
    log.write(folder / "test", rows, split=1)
    features: dict[str, object] = {f"C{number + 1}": "id" for number in range(len(log.sizes))}
    features |= {f"I{number + 1}": {"type": "number", "encoding": "scaled"} for number in range(log.counts)}
    settings = {"data.train": str(folder / "train"), "out": str(folder / "run"), "features": features}
    settings |= {"model.name": "deepfm", "model.hidden": hidden, "train.max_steps": 10, "tables.backend": "plain"}
    train(override(Config(), settings))
    export(folder / "run", folder / "export")


def measure(folder: str, peers: str | None, rows: int, hidden: list[int], rounds: int) -> dict[str, list[float]]:
    """Each side's median seconds for all the rows, for one, and for 500."""
    os.environ.update(OMP_NUM_THREADS="1", POLARS_MAX_THREADS="1", TQDM_DISABLE="1")
    jobs = [(rows, 1), (1, 20), (500, 5)]
    with peer_process("scoring_sides.py", sys.executable) as ours, peer_process("scoring_sides.py", peers) as theirs:
        sides = {"shardrec": ours} | dict.fromkeys(PEERS, theirs)
        for name, ask in sides.items():
            ask(name, folder, hidden, min(rows, 5000), 2)  # Loads it and warms it up.
        seconds: dict[str, list[list[float]]] = {name: [[] for _ in jobs] for name in sides}
        for _ in range(rounds):
            for name, ask in sides.items():
                for found, job in zip(seconds[name], jobs):
                    found += ask(name, folder, hidden, *job)
    return {name: [statistics.median(found) for found in each] for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python that has the peers; by default .venv-peers/bin/python")
    parser.add_argument("--hidden", type=int, nargs="+", default=[400, 400, 400])
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rows < 500:
        parser.error("--rows must be at least 500")
    if options.peers and not os.path.exists(options.peers):
        parser.error(f"{options.peers} does not exist. Give --peers a Python that has {', '.join(PEERS)}")
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch), options.rows, options.hidden)
        results = measure(scratch, options.peers, options.rows, options.hidden, options.rounds)
    print("| | bulk, rows/s | 1 row, ms | 500 rows, ms |\n|---|---|---|---|")
    for name, (bulk, one, many) in results.items():
        print(f"| {name} | {options.rows / bulk:,.0f} | {one * 1000:.2f} | {many * 1000:.1f} |")
    print(f"In bulk, {min(results[peer][0] for peer in PEERS) / results['shardrec'][0]:.2f} times the fastest peer.")


if __name__ == "__main__":
    main()
