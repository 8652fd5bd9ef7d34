"""Each of Airbnb's additions improves the ranking that it is meant to. `pytest -s` prints the figures."""

import numpy as np
import pyarrow as pa
import pytest

from shardrec.trainer.jobs.vectors import vectors
from tests.support.runs import write
from tests.support.tastes import Travellers, read_vectors
from tests.support.weights import trained

CHANCE = 0.5


def learned(folder, sessions, **options):
    clicks, booked = sessions
    data = write(folder / "train.parquet", {"items": clicks.tolist(), "booked": pa.array(booked, mask=booked < 0)})
    items = write(folder / "items.parquet", Travellers(0).items())
    trained(data, folder / "run", model={"name": "airbnb", "width": 16} | options, data__items=items, train__epochs=2)
    vectors(folder / "run", folder / "vectors.parquet")
    return np.array([vector for _, vector in sorted(read_vectors(folder / "vectors.parquet").items())])


def share_below(table, first, wanted, alike):
    """The share of its market's listings that rank below the wanted one, by cosine with the first click. Both have runs
    of `alike` listings, which are no rivals."""
    market = wanted[:, None] // Travellers.listings * Travellers.listings + np.arange(Travellers.listings)
    scores, right = np.einsum("qw,qlw->ql", table[first], table[market]), (table[first] * table[wanted]).sum(axis=1)
    rivals = (market // alike != wanted[:, None] // alike) & (market // alike != first[:, None] // alike)
    return (scores < right[:, None])[rivals].mean()


def test_only_the_booked_context_finds_the_booking(tmp_path):
    sessions, (clicks, booked) = Travellers(0).lingering(6000), Travellers(1).lingering(15_000)
    without, default = (
        share_below(
            learned(tmp_path / name, sessions, **options),
            clicks[booked >= 0, 0],
            booked[booked >= 0],
            Travellers.houses,
        )
        for name, options in {"without": {"booked_context": 0}, "default": {}}.items()
    )
    print(f"the booked listing: {without:.3f} without the booked context, {default:.3f} with it")
    assert without == pytest.approx(CHANCE, abs=0.06)
    assert default > CHANCE + 0.2


def test_market_negatives_rank_better_within_a_market(tmp_path):
    sessions, (clicks, _) = Travellers(0).wandering(6000), Travellers(1).wandering(5000)
    first, second = clicks[clicks[:, 0] != clicks[:, 1], :2].T
    without, default = (
        share_below(learned(tmp_path / name, sessions, **options), first, second, 1)
        for name, options in {"without": {"market_negatives": 0}, "default": {}}.items()
    )
    print(f"the next click: {without:.3f} without market negatives, {default:.3f} with them")
    assert default > max(CHANCE + 0.2, without + 0.015)
