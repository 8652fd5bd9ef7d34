"""Short ways to write data, make configs and call the command."""

import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from shardrec.trainer.config.loading import override
from shardrec.trainer.config.schema import Config


def program(name):
    """The one that was installed with this Python, or else the one on the path."""
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)


SHARDREC = program("shardrec")


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return str(path)


def make_config(train, /, out=None, **changes):
    """A quick fp32 config. Keys are written with `__` for dots, as in `model__name="fm"`."""
    base = {"data.train": str(train), "out": out and str(out), "train.precision": "fp32", "train.epochs": 1}
    named = {key.replace("__", "."): str(v) if isinstance(v, Path) else v for key, v in changes.items()}
    return override(Config(), base | named)


def shardrec(*words, **options):
    return subprocess.run([SHARDREC, *map(str, words)], capture_output=True, text=True, timeout=300, **options)
