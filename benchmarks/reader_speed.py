"""The reader's rate by thread count, with encoding, shuffling and batching, beside bare pyarrow decoding.

    python benchmarks/reader_speed.py [--threads 1,8,16] [--shapes strings,bags] [--rounds 1] [--fit]

strings: Criteo's 26 string ids with vocabularies, and 13 counts. integers: NVIDIA's DLRM, with hashed ids.
bags: MLPerf's 214 ids an example. histories: DIN's two lists of mean length 30.
One thread is timed by CPU time, and more by the clock.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from reader_shapes import LABEL, SHAPES

from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.files import DataFile, Dataset
from shardrec.trainer.run import hardware

FILES_FOR_A_THREAD = 2


def decode(data: Dataset, columns: list[str], threads: int) -> None:
    def one(file: DataFile) -> None:
        parquet = pq.ParquetFile(file.location.path, read_dictionary=file.texts)
        for _ in parquet.iter_batches(columns=columns, use_threads=False):
            pass

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(one, data.files))


def seconds(work: Callable[[], object], threads: int) -> float:
    clock = time.process_time if threads == 1 else time.perf_counter
    start = clock()
    work()
    return clock() - start


def compare(name: str, counts: list[int], rounds: int, fit: bool, folder: Path) -> None:
    shape, files = SHAPES[name], [folder / f"{n}.parquet" for n in range(FILES_FOR_A_THREAD * max(counts))]
    features = shape.fitted(files[0])
    for file in files[1:]:
        os.link(files[0], file)
    shape.read(Dataset([str(file) for file in files]), features, max(counts))  # Faults in the memory that it needs.
    for threads in counts:
        hardware.use_cores(Ranks(), threads)
        hardware.keep_freed_memory()
        data = Dataset([str(file) for file in files[: FILES_FOR_A_THREAD * threads]])
        reading = partial(shape.fit, data) if fit else partial(shape.read, data, features, threads)
        decoding = partial(decode, data, features.columns() + LABEL.columns(), threads)
        timings = [(seconds(reading, threads), seconds(decoding, threads)) for _ in range(rounds)]
        ours, bare = (min(side) / data.rows for side in zip(*timings))
        print(
            f"| {name} | {threads} | {1e-6 / ours:.2f} | {1e-6 / bare:.2f} | {bare / ours:.2f} "
            f"| {1e3 * ours * shape.batch:.1f} for {shape.batch:,} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", help="The default is 1, half and all of the cores.")
    parser.add_argument("--shapes", default=",".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=1, help="The fastest counts.")
    parser.add_argument("--fit", action="store_true", help="Time the fitting of the features instead.")
    options = parser.parse_args()
    cores = hardware.use_cores(Ranks())
    counts = [*map(int, options.threads.split(","))] if options.threads else {1, cores // 2, cores} - {0}
    hardware.keep_freed_memory()
    print(f"{cores} cores, pyarrow {pa.__version__}")
    print("| shape | threads | M rows/s | bare pyarrow's | of it | ms a batch |\n|---|---|---|---|---|---|")
    for name in options.shapes.split(","):
        with tempfile.TemporaryDirectory() as folder:
            compare(name, sorted(counts), options.rounds, options.fit, Path(folder))


if __name__ == "__main__":
    main()
