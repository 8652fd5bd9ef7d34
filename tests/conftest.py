import os

# Tests run side by side, and several start ranks of their own.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

from pathlib import Path

import pytest
from hypothesis import settings

from shardrec.trainer.data.synthetic import ClickLog

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    """A small generated click log, with the folders train, valid and test."""
    folder = tmp_path_factory.mktemp("clicks")
    log = ClickLog(sizes=(200, 50, 12, 5), counts=2)
    for split, (name, rows) in enumerate({"train": 4000, "valid": 1000, "test": 1000}.items()):
        log.write(folder / name, rows, split)
    return folder


@pytest.fixture(scope="session")
def public_data():
    """Public data sets, which may not be redistributed. Tests that want them are skipped where they are absent."""
    folder = Path(os.environ.get("SHARDREC_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set SHARDREC_DATA to a folder of the public data sets")
    return folder
