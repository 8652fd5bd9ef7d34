"""Ways to break a run at a chosen step, and to compare what runs have saved."""

import os
import signal
import time

import pytest
import torch

from shardrec.sharding import slices
from shardrec.sharding.distributed.ranks import Ranks, join
from shardrec.trainer.io.storage import Location
from shardrec.trainer.loop import Hooks
from shardrec.trainer.run.checkpoints import Checkpoints
from shardrec.trainer.train import train


def after_step(step, action):
    """Hooks that call `action` with the loop."""
    return Hooks(after_step=lambda loop, *_: loop.progress.step == step and action(loop))


def train_and_die(config, step):
    """Rank 0 is killed after `step`, once the save that it has begun is whole."""

    def die(loop):
        loop.checkpoints.wait()
        if join().leader:
            os.kill(os.getpid(), signal.SIGKILL)

    train(config, hooks=after_step(step, die))


def latest(run):
    return Checkpoints(Location.of(run) / "checkpoints", Ranks()).latest()


def assemble(pieces):
    """Whole tensors, by table and part, from (table, part, row, column, values)."""
    pieces, shapes = list(pieces), {}
    for table, part, row, column, values in pieces:
        corner = (row + values.shape[0], column + values.shape[1])
        shapes[table, part] = tuple(map(max, corner, shapes.get((table, part), corner)))
    whole = {key: torch.full(shape, torch.nan) for key, shape in shapes.items()}
    for table, part, row, column, values in pieces:
        whole[table, part][row : row + values.shape[0], column : column + values.shape[1]] = values
    return whole


def tables(checkpoint):
    stored = slices.stream(checkpoint.index, checkpoint.read)
    return assemble((entry.table, entry.part, entry.row, entry.column, values) for entry, values in stored)


def state(run):
    """All that the last checkpoint holds, but for timings."""
    checkpoint = latest(run)
    progress = {key: value for key, value in checkpoint.progress.items() if key not in ("seconds", "waiting", "spent")}
    return progress, tables(checkpoint) | checkpoint.dense()


def assert_same_state(ours, theirs):
    """Weights and optimizer state agree to the bit. Each save averages the ranks' running statistics, which rounds."""
    assert ours[1].keys() == theirs[1].keys()
    for key, tensor in ours[1].items():
        tolerance = 1e-6 if ".running_" in key else 0
        torch.testing.assert_close({key: tensor}, {key: theirs[1][key]}, rtol=tolerance, atol=tolerance)
    assert ours[0] | {"best": pytest.approx(ours[0]["best"], rel=1e-6)} == theirs[0], (ours[0], theirs[0])


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
