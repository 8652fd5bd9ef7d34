"""The reader, with hashing, shuffling and batching, against bare pyarrow decoding of the same files, on one core.

python benchmarks/reader_speed.py
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from shardrec.trainer.bench.measure import Bench
from shardrec.trainer.bench.workload import Workload
from shardrec.trainer.config.loading import load_config

ROWS = 1 << 20
ROUNDS = 5


def decode(folder: Path) -> None:
    for path in folder.iterdir():
        strings = [field.name for field in pq.read_schema(path) if field.type == pa.string()]
        for _ in pq.ParquetFile(path, read_dictionary=strings).iter_batches(use_threads=False):
            pass


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def compare(workload: Workload, folder: Path) -> tuple[float, float]:
    workload.write(folder, ROWS)
    bench = Bench(workload.configure(load_config("model.name=lr", "train.threads=1", "tables.backend=plain"), folder))
    rounds = [(cpu_seconds(lambda: bench.read(ROWS)), cpu_seconds(lambda: decode(folder))) for _ in range(ROUNDS)]
    ours, bare = map(min, zip(*rounds))
    return ROWS / ours, ROWS / bare


def main() -> None:
    for name, text_ids in {"integers": False, "strings": True}.items():
        with tempfile.TemporaryDirectory() as folder:
            ours, bare = compare(Workload(text_ids=text_ids), Path(folder))
        print(f"{name}: {ours:,.0f} rows/s against pyarrow's {bare:,.0f}: {ours / bare:.2f} of it")


if __name__ == "__main__":
    main()
