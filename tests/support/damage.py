"""Data that only fails once it is read."""

import numpy as np

from tests.support.runs import write


def damage_the_second_file(folder):
    """Of two ranks, only rank 1 reads `b.parquet`. Its footer is intact, and its pages are not."""
    for name in ("a", "b"):
        write(folder / f"{name}.parquet", {"item": np.arange(3000) * 7919, "label": np.arange(3000) % 2})
    whole = (folder / "b.parquet").read_bytes()
    (folder / "b.parquet").write_bytes(whole[:4] + whole[5000:])
