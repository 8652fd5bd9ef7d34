"""CPU time and peak memory of `shardrec convert` on Criteo-shaped files, at one size and at ten times that.

python benchmarks/convert_speed.py [ROWS]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

KINDS = {"criteo.txt": ["--format", "criteo"], "plain.csv": [], "quoted.csv": [], "records.jsonl": []}


def text_of(name: str, table: pa.Table) -> tuple[bytes, bytes]:
    """The header and the rows."""
    if name.endswith(".jsonl"):
        return b"", "".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode()
    sink, criteo = pa.BufferOutputStream(), name == "criteo.txt"
    quoting = "needed" if name == "quoted.csv" else "none"
    csv.write_csv(
        table, sink, csv.WriteOptions(include_header=False, delimiter="\t" if criteo else ",", quoting_style=quoting)
    )
    return b"" if criteo else ",".join(table.column_names).encode() + b"\n", sink.getvalue().to_pybytes()


def write(folder: str, name: str, rows: int) -> None:
    from shardrec.trainer.data.synthetic import ClickLog

    header, text = text_of(name, ClickLog().draw(rows)[0])
    for times in (1, 10):
        with open(Path(folder, f"{times}-{name}"), "wb") as file:
            file.writelines([header, *[text] * times])


def main(rows: int = 100_000) -> None:
    for name, options in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            # In another process, because a child's peak memory starts at its parent's.
            subprocess.run([sys.executable, __file__, "write", folder, name, str(rows)], check=True)
            for times in (1, 10):
                source = Path(folder, f"{times}-{name}")
                command = [sys.executable, "-m", "shardrec.launch.cli", "convert", source, f"{source}.out", *options]
                _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
                if status:
                    sys.exit(f"{name} was not converted")
                print(
                    f"{name:<14} {rows * times:>10,} rows {source.stat().st_size / 1e6:>5.0f} MB: "
                    f"{usage.ru_utime + usage.ru_stime:>5.1f} CPU s, peak {usage.ru_maxrss / 1024:.0f} MiB",
                    flush=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        write(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main(*map(int, sys.argv[1:]))
