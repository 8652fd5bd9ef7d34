"""A stand-in for an object store on the loopback interface, for Arrow's real clients to talk to."""

import base64
import hashlib
import json
import multiprocessing
import os
import threading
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
    """Serves objects by GCS's JSON API, for reading. To S3's client it is empty."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.contents, self.descriptions, self.seen, self.whole, self.failure = {}, {}, [], [], None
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

    def fail(self, status):
        """Answers every request with it from now on."""
        self.failure = status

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
        name, query = unquote(url.path.partition("/o/")[2]), parse_qs(url.query)
        if store.failure:
            self._answer(store.failure, b"")
        elif url.path.endswith("/o"):
            found = [entry for name, entry in store.descriptions.items() if name.startswith(query["prefix"][0])]
            self._answer(200, json.dumps({"items": found}).encode())
        elif name not in store.contents:
            self._answer(404, b"")
        elif query.get("alt") == ["media"]:
            content = store.contents[name]
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            part = content[int(first) : int(last or len(content)) + 1]
            with suppress(ConnectionError):
                self._answer(200, part)
                if len(part) == len(content):
                    store.whole.append(name)
        else:
            self._answer(200, json.dumps(store.descriptions[name]).encode())

    do_HEAD = do_GET

    def _answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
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
