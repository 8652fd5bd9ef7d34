"""The reader's rate from an S3 server that delays every request, against its rate from the local disk.

    python benchmarks/store_speed.py [--delay 0.1] [--threads N] [--files 24] [--shapes strings,integers,bags,histories]

The server is the tests' own, on the loopback interface, and shares the cores. An epoch starts with nothing read ahead.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from reader_shapes import SHAPES

from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.run import hardware

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.stores import serving

ROUNDS = 3


def compare(name: str, files: int, delay: float, threads: int, folder: Path) -> None:
    shape, first = SHAPES[name], folder / "0.parquet"
    features = shape.fitted(first)
    with serving() as store:
        store.upload("data/0.parquet", first.read_bytes())
        for number in range(1, files):
            os.link(first, folder / f"{number}.parquet")
            store.copy("data/0.parquet", f"data/{number}.parquet")
        local, remote = Dataset([str(folder)]), Dataset([store.s3("data")])
        store.slow_down(delay)

        def rate(data: Dataset) -> float:
            start = time.perf_counter()
            shape.read(data, features, threads)
            return data.rows / (time.perf_counter() - start)

        rounds = [(rate(remote), rate(local)) for _ in range(ROUNDS)]
    ours, plain = (statistics.median(side) / 1e6 for side in zip(*rounds))
    shares = sorted(one / other for one, other in rounds)
    print(
        f"{name}: {ours:.2f}M rows/s against the disk's {plain:.2f}M: "
        f"{statistics.median(shares):.2f} of it ({shares[0]:.2f} to {shares[-1]:.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delay", type=float, default=0.1, help="Seconds.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--files", type=int, default=24)
    parser.add_argument("--shapes", default=",".join(SHAPES))
    options = parser.parse_args()
    hardware.use_cores(Ranks(), options.threads)
    hardware.keep_freed_memory()
    for name in options.shapes.split(","):
        with tempfile.TemporaryDirectory() as folder:
            compare(name, options.files, options.delay, options.threads, Path(folder))


if __name__ == "__main__":
    main()
