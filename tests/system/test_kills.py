"""SIGKILL at random moments changes nothing in the end."""

import itertools
import os
import random
import signal
import threading
from unittest import mock

import pytest

from shardrec.sharding import slices
from shardrec.sharding.distributed.ranks import join
from shardrec.trainer.config.loading import override
from shardrec.trainer.io.storage import Location
from shardrec.trainer.loop import Hooks
from shardrec.trainer.train import train
from tests.support.ranks import run_ranks, start_ranks
from tests.support.resuming import assert_same_state, latest, state, wait_for
from tests.support.runs import make_config

pytestmark = pytest.mark.system


def train_until_killed(config, victim, calm, moment, count, delay):
    """After `calm` steps, the victim dies `delay` seconds after its `count`th step, or in its `count`th write or
    deletion for a checkpoint."""

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def due():
        return armed.is_set() and next(calls) == count and join().rank == victim

    def stepped(loop, *_):
        if next(steps) == calm:
            loop.checkpoints.wait()
            armed.set()
        if moment == "step" and due():
            threading.Timer(delay, die).start()

    def touching(location, *arguments):
        if moment != "step" and "/checkpoints/" in location.path and due():
            die()
        return touch(location, *arguments)

    steps, calls, armed = itertools.count(1), itertools.count(1), threading.Event()
    name = "delete" if moment == "delete" else "write_pieces"
    touch = getattr(Location, name)
    with (
        mock.patch.object(Location, name, touching),
        mock.patch.object(slices, "SLICE_BYTES", 2048),
        mock.patch.object(slices, "FILE_BYTES", 4096),
    ):
        train(config, hooks=Hooks(after_step=stepped))


def test_twenty_kills_end_in_the_weights_of_an_unbroken_run(clicks, tmp_path):
    config = make_config(
        clicks / "train",
        tmp_path / "run",
        data__valid=clicks / "valid",
        model__dropout=0.2,
        model__hidden=[16],
        tables__placement={"C1": "row_wise"},
        train__batch_size=200,
        train__epochs=12,
        train__patience=100,
        train__validate_every=15,
        checkpoint__every_steps=4,
    )
    run_ranks(2, train, override(config, {"out": str(tmp_path / "unbroken")}))
    chance = random.Random(0)
    moments = ["step"] * 10 + ["write"] * 7 + ["delete"] * 3
    chance.shuffle(moments)
    steps, during_a_save = [], 0
    for number, moment in enumerate(moments):
        victim = 0 if moment == "delete" else chance.randrange(2)
        calm, count = (5 if number % 4 else 1), chance.randint(1, 8 if moment == "write" else 3)
        (folder := tmp_path / f"job-{number}").mkdir()
        processes = start_ranks(
            folder, 2, train_until_killed, config, victim, calm, moment, count, chance.uniform(0, 0.02)
        )
        try:
            assert wait_for(lambda: processes[victim].exitcode) == -signal.SIGKILL  # noqa: B023
        finally:
            for process in processes:
                process.kill()
                process.join()
        steps.append(saved.progress["step"] if (saved := latest(config.out)) else 0)
        during_a_save += any(not (path / "COMPLETE").exists() for path in (tmp_path / "run").glob("checkpoints/*"))
    print(f"resumed from steps {steps}; {during_a_save} kills left a checkpoint half written or half deleted")
    assert steps == sorted(steps) and len(set(steps)) >= 10 and during_a_save >= 5
    run_ranks(2, train, config)
    assert_same_state(state(config.out), state(tmp_path / "unbroken"))
    kept = [sorted(path.name for path in (tmp_path / run).glob("checkpoints/*")) for run in ("run", "unbroken")]
    assert kept[0] == kept[1]
