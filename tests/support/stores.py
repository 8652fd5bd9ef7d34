"""A stand-in for an object store on the loopback interface, for Arrow's real clients to talk to."""

import base64
import hashlib
import json
import multiprocessing
import os
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.managers import BaseManager
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

_S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Store(ThreadingHTTPServer):
    """Serves objects for reading, by GCS's JSON API and by S3's."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.contents, self.descriptions, self.seen, self.whole, self.failure = {}, {}, [], [], None
        self.delay = self.waiting = self.most_waiting = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def gs(self, name):
        options = f"scheme=http&endpoint_override=127.0.0.1:{self.server_port}&retry_limit_seconds=1"
        return f"gs://anonymous@bucket/{name}?{options}"

    def s3(self, name):
        return f"s3://bucket/{name}?scheme=http&endpoint_override=127.0.0.1:{self.server_port}&region=us-east-1"

    def upload(self, name, content, checksum=True):
        generation = int(self.descriptions.get(name, {}).get("generation", 0)) + 1
        digest = base64.b64encode(hashlib.sha256(content).digest()[:4]).decode()  # Clients take it as given.
        self.contents[name] = content
        self.descriptions[name] = {
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "etag": f"upload-{generation}",
            "timeCreated": f"2024-01-01T00:00:{generation:02}Z",
        } | ({"crc32c": digest} if checksum else {})

    def copy(self, name, target):
        self.contents[target], self.descriptions[target] = (
            self.contents[name],
            self.descriptions[name] | {"name": target},
        )

    def fail(self, status):
        """Answers every request with it from now on."""
        self.failure = status

    def slow_down(self, seconds):
        """Delays every answer from now on."""
        self.delay, self.most_waiting = seconds, 0

    def most_at_once(self):
        """The most requests that have been delayed at one time."""
        return self.most_waiting

    def wait(self):
        with self.lock:
            self.waiting += 1
            self.most_waiting = max(self.most_waiting, self.waiting)
        time.sleep(self.delay)
        with self.lock:
            self.waiting -= 1

    def requests(self):
        """Since the last call."""
        seen, self.seen = self.seen, []
        return seen

    def downloads(self):
        """The objects that were sent whole since the last call. Arrow begins to fetch any that it opens."""
        whole, self.whole = self.whole, []
        return whole


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        store.seen.append(self.path)
        store.wait()
        name, query = unquote(url.path.partition("/o/")[2]), parse_qs(url.query)
        if store.failure:
            self._answer(store.failure, b"")
        elif url.path.split("/")[1] == "bucket":
            self._as_s3(unquote(url.path.removeprefix("/bucket").lstrip("/")), query)
        elif url.path.endswith("/o"):
            found = [entry for name, entry in store.descriptions.items() if name.startswith(query["prefix"][0])]
            self._answer(200, json.dumps({"items": found}).encode())
        elif name not in store.contents:
            self._answer(404, b"")
        elif query.get("alt") == ["media"]:
            self._send(name)
        else:
            self._answer(200, json.dumps(store.descriptions[name]).encode())

    do_HEAD = do_GET

    def _as_s3(self, name, query):
        contents = self.server.contents
        if "list-type" in query:
            names = [name for name in sorted(contents) if name.startswith(query.get("prefix", [""])[0])]
            found = (f"<Contents><Key>{name}</Key><Size>{len(contents[name])}</Size></Contents>" for name in names)
            listing = f"<KeyCount>{len(names)}</KeyCount><IsTruncated>false</IsTruncated>{''.join(found)}"
            self._answer(200, f"<ListBucketResult>{listing}</ListBucketResult>".encode())
        elif name in contents:
            self._send(name)
        else:
            self._answer(404, b"")

    def _send(self, name):
        content = self.server.contents[name]
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        part = memoryview(content)[int(first) : int(last or len(content)) + 1]
        with suppress(ConnectionError):
            self._answer(200, part)
            if len(part) == len(content) and self.command == "GET":
                self.server.whole.append(name)

    def _answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Manager(BaseManager):
    pass


_Manager.register("Store", Store)


@contextmanager
def serving():
    """A `Store` in a process of its own, because pyarrow holds the GIL during some of its requests."""
    with mock.patch.dict(os.environ, _S3_ENVIRONMENT), _Manager(ctx=multiprocessing.get_context("spawn")) as manager:
        yield manager.Store()
