"""The rank that holds a job up is named, and one that is merely busy is not."""

import os
import re
import signal
import socket
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from shardrec.sharding.distributed.backlog import Backlog, oldest_unfinished
from shardrec.sharding.distributed.heartbeat import Collective, Heartbeat
from shardrec.sharding.distributed.ranks import join
from shardrec.sharding.distributed.stall import Stall
from shardrec.sharding.distributed.watchdog import Watchdog
from tests.support.ranks import exit_codes, run_ranks, start_ranks
from tests.support.resuming import wait_for


def verdicts(*beats):
    stall = Stall("rank {}".format)
    return [stall.verdict(dict(enumerate(heartbeats)), limit=3) for heartbeats in beats]


def test_a_rank_that_works_alone_for_long_is_no_stall():
    assert not any(verdicts(*[[Heartbeat(working=True), Heartbeat(waiting=True, working=False)]] * 20))


def test_ranks_that_are_out_of_step_but_moving_are_no_stall():
    assert not any(verdicts(*([Heartbeat(beat), Heartbeat(beat + 1)] for beat in range(20))))


def test_a_job_that_idles_without_waiting_is_no_stall():
    assert not any(verdicts(*[[Heartbeat(working=False)] * 2] * 20))


def test_ranks_that_trade_message_after_message_are_no_stall():
    assert not any(verdicts(*([Heartbeat(waiting=True, message=beat)] * 2 for beat in range(1, 20))))


def test_a_gpu_that_is_behind_but_moving_is_no_stall():
    assert not any(verdicts(*([Heartbeat(gpu_seconds=beat % 3)] for beat in range(20))))


def held(exchanges, number, started=True):
    return Heartbeat(exchanges, Collective(number, "nccl:all_to_all", started), gpu_seconds=2, place="step")


@pytest.mark.parametrize(
    ("heartbeats", "message"),
    [
        (
            [Heartbeat(8), Heartbeat(7, place="spin"), Heartbeat(8)],
            "rank 1 is stuck in spin: the others have waited 3 s.",
        ),
        (
            [held(8, 8), Heartbeat(7, place="spin")],
            "rank 1 is stuck in spin: the others have waited 3 s in nccl:all_to_all",
        ),
        (
            [held(9, 8), held(9, 8, False), held(9, 8)],
            "(collective 8) has not finished in 3 s: rank 1 never started it",
        ),
        ([held(8, 8), held(9, 8, False)], ": rank 1 never started it"),  # Its host is the furthest ahead.
        ([held(8, 8), Heartbeat(7, gpu_seconds=2)], ": rank 1 never started it"),
        ([held(8, 8)] + [held(8, 8, False)] * 10, "rank 7, rank 8 and 2 more never started it"),
        ([held(9, 8), held(9, 8)], "has not finished in 3 s on any rank, though all have joined it"),
        ([held(9, 9, False), held(8, 8), Heartbeat(9)], "(collective 8) has not finished in 3 s on rank 1, though"),
        (
            [Heartbeat(8, waiting=True), Heartbeat(8, gpu_seconds=3)],
            "the GPU of rank 1 has not finished its work in 3 s",
        ),
        (
            [Heartbeat(waiting=True, working=False), Heartbeat(gpu_seconds=2, working=False)],
            "the GPU of rank 1 has not",
        ),
        (
            [Heartbeat(1, waiting=True, message=4, place="join")] * 2,
            "every rank has waited 3 s for the others, in join",
        ),
    ],
)
def test_what_holds_the_job_up_is_named_at_the_limit(heartbeats, message):
    first, second, _, last = verdicts(*[heartbeats] * 4)
    assert not first and not second and message in last


def entry(number, state, retired=False, group="0", timed=True):
    return {
        "process_group": [group, ""], "is_p2p": False, "collective_seq_id": number, "profiling_name": "nccl:x",
        "state": state, "retired": retired, "time_discovered_started_ns": int(timed and state != "scheduled"),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("entries", "found"),
    [
        ([entry(1, "completed", True), entry(2, "started"), entry(3, "scheduled")], (2, "nccl:x", True)),
        ([entry(1, "completed", True), entry(2, "scheduled")], (2, "nccl:x", False)),
        ([entry(1, "completed", True, timed=False), entry(2, "scheduled")], (2, "nccl:x", True)),
        ([entry(1, "scheduled"), entry(2, "completed", True), entry(3, "started", group="1")], None),
        ([], None),
    ],
)
def test_the_flight_recorder_is_read(entries, found):
    assert oldest_unfinished(entries, "0") == found


def test_a_call_that_blocks_on_the_gpu_is_timed_and_holds_no_beat_up(monkeypatch):
    finished = threading.Event()
    monkeypatch.setattr(Backlog, "_wait_for_gpu", lambda _: finished.wait())
    backlog = Backlog(torch.device("cuda", 0), None)
    assert [backlog.check(600)[2] for _ in range(5)] == [0, 0, 1, 2, 3]
    finished.set()
    backlog.close()
    assert backlog.check(600)[2] == 0


def hang_in_a_read():
    threading.Event().wait()


def misbehave(folder, culprit, fault, meeting):
    ranks = join()
    Watchdog.running.report = (folder / f"message-{ranks.rank}").write_text
    ranks.barrier()
    if ranks.rank == culprit:
        hang_in_a_read() if fault == "hang" else os.kill(os.getpid(), fault)
    if meeting == "nccl":  # Unlike gloo, it raises nothing when a peer dies.
        time.sleep(600)
    ranks.barrier() if meeting == "message" else dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    ("culprit", "fault", "meeting", "message"),
    [
        (1, "hang", "exchange", "is stuck in hang_in_a_read (test_watchdog.py:"),
        (1, "hang", "message", "is stuck in hang_in_a_read (test_watchdog.py:"),
        (0, signal.SIGSTOP, "exchange", "has been silent for 4 s"),
        (1, signal.SIGKILL, "nccl", "has died"),
    ],
)
def test_the_job_ends_and_names_the_rank(tmp_path, monkeypatch, culprit, fault, meeting, message):
    monkeypatch.setenv("SHARDREC_STUCK_SECONDS", "4")
    processes = start_ranks(tmp_path, 2, misbehave, tmp_path, culprit, fault, meeting)
    try:
        assert wait_for(lambda: processes[1 - culprit].exitcode) == 1
    finally:
        for process in processes:
            process.kill()
    said = (tmp_path / f"message-{1 - culprit}").read_text()
    assert said.startswith(f"rank {culprit} (on ") and message in said


def connections():
    """This process's open TCP connections, by descriptor."""
    return {c.fd for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_ESTABLISHED}


def lose_the_network(folder):
    """The tables' connections stay open and carry nothing more, as when a switch drops their packets."""
    dist.init_process_group("gloo", os.environ["SHARDREC_RENDEZVOUS"], world_size=2, rank=int(os.environ["RANK"]))
    links = connections()
    ranks = join()
    Watchdog.running.report = (folder / f"message-{ranks.rank}").write_text
    dist.all_reduce(torch.ones(1))
    ranks.barrier()
    time.sleep(0.2)
    kept, void = [os.dup(link) for link in links], [socket.socketpair() for _ in links]
    for link, (end, _) in zip(links, void):
        end.setblocking(False)
        os.dup2(end.fileno(), link)
    assert kept
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():  # A host that waits for a GPU spins too.
        time.sleep(0.001)


def test_an_exchange_that_the_network_swallows_ends_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDREC_STUCK_SECONDS", "4")
    assert exit_codes(start_ranks(tmp_path, 2, lose_the_network, tmp_path)) == [1, 1]
    said = (tmp_path / "message-1").read_text()
    assert re.match(r"gloo:all_reduce \(collective \d+\) has not finished in 4 s on any rank", said)


def work_between_exchanges():
    join()
    dist.all_reduce(torch.ones(1))
    time.sleep(5)
    dist.all_reduce(torch.ones(1))


def test_exchanges_that_have_finished_are_no_hang(monkeypatch):
    monkeypatch.setenv("SHARDREC_STUCK_SECONDS", "3")
    run_ranks(2, work_between_exchanges)


def is_watched():
    from shardrec.sharding.distributed import ranks

    ranks.choose_device = lambda *_: torch.device("cuda", 0)
    Backlog._wait_for_gpu = lambda _: None
    join()
    return Watchdog.running is not None


def test_a_lone_gpu_is_watched_under_torchrun_and_not_in_a_process_of_the_users(monkeypatch):
    assert run_ranks(1, is_watched) == [False]
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert run_ranks(1, is_watched) == [True]
