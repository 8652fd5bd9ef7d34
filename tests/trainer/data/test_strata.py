"""Every window of a shuffled epoch has the data's own click rate, however the files were written."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardrec.models.inputs import LABEL
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.shuffle import Shuffle
from shardrec.trainer.data.strata import MOST_STRATA, scan_labels
from tests.support.runs import write

ROWS, WINDOW = 240_000, 8000


def source_of(folder, files, binary=True, **options):
    start = 0
    for number, labels in enumerate(files):
        write(folder / f"{number:03}.parquet", {"y": labels, "n": start + np.arange(len(labels))}, **options)
        start += len(labels)

    def encode(batch):
        return Rows({LABEL: batch["y"].to_numpy(), "n": batch["n"].to_numpy()}, len(batch))

    source = ParquetSource(Dataset([str(folder)]), ["y", "n"], encode)
    source.shuffle = Shuffle(4, WINDOW, 1 << 24, scan_labels(source, binary, Ranks()).strata)
    return source


def clicks(rates, rows):
    return (np.random.default_rng(0).random((len(rates), rows)) < np.array(rates)[:, None]).astype(np.float32)


LAYOUTS = {
    "a file for each surface": clicks(np.geomspace(0.01, 0.25, 12), ROWS // 12),
    "surfaces in many files, in any order": clicks(np.random.default_rng(1).choice([0.01, 0.1, 0.4], 60), ROWS // 60),
    "a file for each label": clicks([0] * 9 + [1] * 3, ROWS // 12),
    "one row group sorted by a rare label": [np.sort(clicks([0.005], ROWS)[0])],
    "each file sorted by label": np.sort(clicks([0.1] * 6, ROWS // 6)),
    "one row group sorted by surface": [clicks(np.geomspace(0.01, 0.25, 8), ROWS // 8).flatten()],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_window_has_the_rate_of_the_whole(tmp_path, layout):
    source, rate = source_of(tmp_path, LAYOUTS[layout]), np.mean(LAYOUTS[layout])
    windows = list(source.read([(0, ROWS)], (0, 0)))
    assert len(windows) == ROWS // WINDOW and 1 < len(source.shuffle.strata) <= MOST_STRATA
    assert np.array_equal(np.sort(np.concatenate([rows["n"] for rows in windows])), np.arange(ROWS))
    assert max(abs(rows[LABEL].mean() - rate) for rows in windows) < 3.5 * (rate * (1 - rate) / WINDOW) ** 0.5


def test_ratings_grouped_by_their_value_are_mixed_too(tmp_path):
    source = source_of(tmp_path, [np.full(ROWS // 6, 1e6 + stars) for stars in (1, 2, 3, 4, 5, 5)], binary=False)
    means = [rows[LABEL].mean() - 1e6 for rows in source.read([(0, ROWS)], (0, 0))]
    assert means == pytest.approx([20 / 6] * len(means), abs=0.01)


@pytest.mark.parametrize("rate", [0.0005, 0.02, 0.5])
@pytest.mark.parametrize("group", [500, ROWS])
def test_shuffled_data_needs_no_strata(tmp_path, rate, group):
    assert not source_of(tmp_path, clicks([rate], ROWS), row_group_size=group).shuffle.strata


@settings(max_examples=15)
@given(st.lists(st.sampled_from([0, 0.2, 1]), min_size=2, max_size=9), st.integers(50, 3000), st.sampled_from([1, 4]))
def test_a_stored_shuffle_gives_one_order_from_wherever_it_is_read(tmp_path_factory, rates, group, threads):
    labels = clicks(rates, 700).flatten()
    source = source_of(tmp_path_factory.mktemp("files"), [labels], row_group_size=group)

    def read(*spans):
        return [n for rows in source.read(spans, (3, 1)) for n in rows["n"].tolist()]

    source.shuffle = Shuffle(4, 300, 1 << 24, source.shuffle.strata)
    whole = read((0, len(labels)))
    assert sorted(whole) == list(range(len(labels)))
    source.shuffle, source.threads = Shuffle(**json.loads(json.dumps(asdict(source.shuffle)))), threads
    assert read((611, 1333), (5, 31)) == whole[611:1333] + whole[5:31]
