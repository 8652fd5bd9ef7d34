"""Stripes hold every row once, and spread the frequent ones."""

import numpy as np
import pytest
import torch

from shardrec.models.inputs import Lookup, Table
from shardrec.sharding.planner.layout import Layout
from shardrec.sharding.planner.stripes import Stripes
from shardrec.sharding.planner.usage import Usage
from shardrec.sharding.sharded.blocks import AddressMap, Blocks
from shardrec.sharding.shards import WEIGHTS, Shard


def row_wise(name, rows, ranks):
    return Layout([Lookup(name, Table(name, rows, 4, 4))], "row_wise", "distinct", False, range(ranks))


def zipf_ids(random, rows, count):
    """Row n in proportion to about 1 / (n + 1)."""
    return ((rows + 1.0) ** random.random(count)).astype(np.int64) - 1


@pytest.mark.parametrize("ranks", [1, 2, 3, 64])
def test_an_ids_address_is_where_its_row_is_saved_from(ranks):
    layouts = [row_wise(f"t{rows}", rows, ranks) for rows in (3, 64, 65, 1000, 1025)]
    blocks = Blocks(layouts, range(ranks))
    storage = torch.full((blocks.edges[-1], 4), -1.0)
    for rank, block in enumerate(storage.split(list(blocks.heights.values()))):
        for shard in blocks.shards(Shard("", WEIGHTS, 0, 0, block), rank):
            assert (shard.tensor == -1).all()
            shard.tensor[:, 0] = int(shard.table[1:])
            shard.tensor[:, 1] = torch.arange(shard.row, shard.row + len(shard.tensor))

    lookups = [layout.reads[0] for layout in layouts]
    sizes = torch.tensor([lookup.table.rows for lookup in lookups])
    ids = torch.cat([torch.arange(size) for size in sizes])
    addresses = AddressMap(lookups, [blocks], torch.device("cpu"))
    found = storage[addresses(ids, sizes[:, None])]
    assert torch.equal(found[:, :2].long(), torch.column_stack([sizes.repeat_interleave(sizes), ids]))
    for bad in (sizes, -sizes):
        assert addresses(bad, None).tolist() == [len(storage)] * len(lookups)


def test_addresses_past_32_bits_stay_whole():
    layout = row_wise("large", 5_000_000_000, 8)
    blocks = Blocks([layout], range(8))
    found = AddressMap(layout.reads, [blocks], torch.device("cpu"))(torch.from_numpy(layout.stripes.first), None)
    assert found.tolist() == blocks.addresses(layout).tolist() and found.max() > 2**32


@pytest.mark.parametrize(("rows", "shards"), [(40_000_000, 64), (1_000_000, 4), (10**9, 8)])
def test_frequent_ids_are_spread_and_the_distinct_ones_counted(rows, shards):
    stripes, ids = Stripes.of(Table("item", rows, 4, 4), shards), zipf_ids(np.random.default_rng(0), rows, 200_000)
    distinct = np.unique(ids)
    found = np.bincount(stripes.shard[np.searchsorted(stripes.first, distinct, "right") - 1])
    assert found.max() < 1.15 * found.mean()
    assert np.mean(distinct < rows / shards) > 1.5 / shards  # What a first block of equal size would get.
    planned = stripes.by_shard(Usage(20, rows).reads(10_000, stripes.first, distinct=True))
    np.testing.assert_allclose(planned, found, rtol=0.15)
    assert len(stripes.first) <= 30 * shards
