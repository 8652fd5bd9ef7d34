"""Publishing to a real Redis server."""

import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pyarrow.parquet as pq
import pytest
import redis

from examples.redis_client import rank
from shardrec.models.errors import UserError
from shardrec.trainer.jobs.publish import publish
from shardrec.trainer.jobs.retrieve import retrieve
from shardrec.trainer.jobs.vectors import vectors
from tests.support.resuming import wait_for
from tests.support.runs import shardrec, write
from tests.support.tastes import read_vectors, watches
from tests.support.weights import trained

pytestmark = [pytest.mark.system, pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")]

KEY = "shardrec:{vectors}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(folder, *more):
    folder.mkdir()
    port, log = free_port(), folder / "redis.log"
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", "sesame", "--logfile", log]
    with subprocess.Popen(["redis-server", *options, *more], cwd=folder) as server:
        try:
            wait_for(lambda: server.poll() is not None or (log.exists() and "Ready to accept" in log.read_text()))
            assert server.poll() is None, log.read_text()
            yield f"redis://:sesame@127.0.0.1:{port}/0"
        finally:
            server.kill()


@pytest.fixture
def url(tmp_path):
    with serving(tmp_path / "server") as url:
        yield url


def constant(path, value, rows=3000):
    return write(path, {"id": np.arange(rows), "vector": [[value] * 128] * rows})


def test_a_client_ranks_as_retrieve_does(url, tmp_path):
    data, run = write(tmp_path / "watches.parquet", watches(500, 0)), tmp_path / "run"
    trained(data, run, model__name="youtube_dnn", model__negatives=64)
    vectors(run, tmp_path / "items")
    vectors(run, tmp_path / "users", users=data)
    retrieve(run, data, tmp_path / "lists.parquet", keep=["user", "hist_item"])
    done = shardrec("publish", tmp_path / "items", url, "--users", tmp_path / "users")
    assert done.returncode == 0 and "85 items and 500 users" in done.stderr and "sesame" not in done.stderr

    client, items = redis.Redis.from_url(url), read_vectors(tmp_path / "items")
    for row in pq.read_table(tmp_path / "lists.parquet").to_pylist()[:100]:
        best = rank(client, str(row["user"]), [item for item in items if item not in row["hist_item"]])[:10]
        assert [item for item, _ in best] == row["items"]
        assert [score for _, score in best] == pytest.approx(row["scores"], abs=1e-5)


def test_readers_never_see_two_versions_at_once(url, tmp_path):
    files = [constant(tmp_path / f"{value}.parquet", float(value)) for value in (1, 2, 3, 4)]
    client, stop, seen = redis.Redis.from_url(url), threading.Event(), set()
    publish(files[0], url, users=files[0])

    def read():
        while not stop.is_set():
            seen.add(tuple(score / 128 for _, score in rank(client, "2999", ["0", "2999"])))

    reader = threading.Thread(target=read)
    writers = [threading.Thread(target=publish, args=(file, url, file)) for file in files[1:]]
    reader.start()
    wait_for(lambda: seen)
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    wait_for(lambda: len(seen) > 1)
    stop.set()
    reader.join()
    assert seen <= {(1, 1), (4, 4), (9, 9), (16, 16)}
    current = client.hgetall(KEY)
    lasting = {key for key in client.keys("*") if client.ttl(key) == -1}
    assert lasting == {KEY.encode(), current[b"items"], current[b"users"]} and len(client.keys("*")) == 9


def test_a_failed_publication_changes_nothing(url, tmp_path):
    client, good = redis.Redis.from_url(url), constant(tmp_path / "good.parquet", 1.0)
    publish(good, url)
    client.set("shardrec:{taken}", "mine")
    before = {key: client.dump(key) for key in client.keys("*")}
    mistakes = {
        "more than one vector": {"users": write(tmp_path / "a.parquet", {"id": [1, 1], "vector": [[0.0] * 128] * 2})},
        "must be finite": {"users": write(tmp_path / "b.parquet", {"id": [1], "vector": [[np.nan] * 128]})},
        "3 numbers": {"users": write(tmp_path / "c.parquet", {"id": [1], "vector": [[0.0] * 3]})},
        "holds something other": {"name": "taken"},
        "may hold letters": {"name": "a} b"},
    }
    for message, arguments in mistakes.items():
        with pytest.raises(UserError, match=message):
            publish(good, url, **arguments)
    with pytest.raises(UserError, match="Redis: ") as refusal:
        publish(good, url.replace("sesame", "guess"))
    assert "guess" not in str(refusal.value)
    client.config_set("maxmemory", client.info("memory")["used_memory"] + (4 << 20))
    with pytest.raises(UserError, match="maxmemory"):
        publish(constant(tmp_path / "large.parquet", 1.0, 20_000), url)
    assert {key: client.dump(key) for key in client.keys("*")} == before


def test_a_switch_whose_reply_is_lost_leaves_the_new_version_for_good(url, tmp_path, monkeypatch):
    """The client library runs a watched transaction again when its connection breaks, even after it took effect."""
    client, file = redis.Redis.from_url(url), constant(tmp_path / "a.parquet", 1.0)
    old = publish(file, url).version
    parse, lost = redis.client.Pipeline.parse_response, []

    def lose_one_reply(pipeline, *arguments, **options):
        reply = parse(pipeline, *arguments, **options)
        if pipeline.watching and isinstance(reply, list) and not lost:
            lost.append(reply)
            raise redis.ConnectionError("the connection broke")
        return reply

    monkeypatch.setattr(redis.client.Pipeline, "parse_response", lose_one_reply)
    new = publish(file, url).version
    assert lost and client.hget(KEY, "version") == new.encode()
    assert client.ttl(f"{KEY}:{new}:items") == -1 and client.ttl(f"{KEY}:{old}:items") > 0


def test_a_server_that_would_evict_the_live_version_is_refused(url, tmp_path):
    client, large = redis.Redis.from_url(url), constant(tmp_path / "large.parquet", 1.0, 20_000)
    publish(large, url)
    before = sorted(client.keys("*"))
    client.config_set("maxmemory", client.info("memory")["used_memory"] + (4 << 20))
    for policy, message in {"allkeys-lru": "allkeys-lru", "volatile-lru": "short of memory|maxmemory"}.items():
        client.config_set("maxmemory-policy", policy)
        with pytest.raises(UserError, match=message):
            publish(large, url)
        assert sorted(client.keys("*")) == before


@pytest.mark.parametrize("ending", ["/vectors", "/0?timeut=5", "/0?decode_responses=true"])
def test_an_address_that_the_client_would_misread_is_refused(ending, url, tmp_path):
    with pytest.raises(UserError, match="must look like"):
        publish(constant(tmp_path / "a.parquet", 1.0, 3), url.removesuffix("/0") + ending)
    assert not redis.Redis.from_url(url).keys("*")


def test_a_cluster_names_the_node_that_takes_the_vectors(tmp_path):
    file, bus = constant(tmp_path / "a.parquet", 1.0, 3), free_port()
    with (
        serving(tmp_path / "owner", "--cluster-enabled", "yes", "--cluster-port", str(bus)) as owner,
        serving(tmp_path / "other", "--cluster-enabled", "yes", "--cluster-port", str(free_port())) as other,
    ):
        nodes, port = [redis.Redis.from_url(url) for url in (owner, other)], urlsplit(owner).port
        nodes[0].execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        nodes[1].execute_command("CLUSTER", "MEET", "127.0.0.1", port, bus)
        wait_for(lambda: all(b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO") for node in nodes))
        with pytest.raises(UserError, match=f"on the node 127.0.0.1:{port}"):
            publish(file, other, users=file)
        publish(file, owner, users=file)
        assert rank(nodes[0], "1", ["2"]) == [("2", 128)]
