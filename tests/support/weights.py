"""Reads a run's weights back whole, and trains on real ranks."""

import numpy as np
import torch

from shardrec.sharding import slices
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.run.saved import SavedRun
from shardrec.trainer.train import train
from tests.support.ranks import run_ranks
from tests.support.runs import make_config

STILL = {"train__lr": 1e-30, "tables__lr": 1e-30, "train__max_steps": 1}
"""Settings under which a run ends with the weights that it started from."""


def open_run(run):
    return SavedRun.open(run, Ranks())


def stored_table(run, table, part="weight"):
    checkpoint = open_run(run).checkpoint
    index = [entry for entry in checkpoint.index if (entry.table, entry.part) == (table, part)]
    whole = torch.zeros(max(e.row + e.rows for e in index), max(e.column + e.columns for e in index))
    for entry, values in slices.stream(index, checkpoint.read):
        whole[entry.row : entry.row + entry.rows, entry.column : entry.column + entry.columns] = values
    return np.asarray(whole)


def trained(data, out, ranks=1, **changes):
    """The run's metrics: in this process on the plain back end, or on sharded tables over several ranks."""
    if ranks == 1:
        return train(make_config(data, out, tables__backend="plain", **changes))
    return run_ranks(ranks, train, make_config(data, out, **changes))[0]
