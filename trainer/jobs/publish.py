"""`shardrec publish`: puts vectors in Redis, and switches readers to them in one step.

`shardrec:{NAME}` is a hash that names the current version's keys. Each of those is a hash from an id, as text, to its
vector, as little-endian float32. The braces keep all of a name's keys in one slot of a cluster.
"""

import os
import re
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from shardrec.models.errors import UserError, import_extra
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.frames import Path
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.run.pretrained import VECTOR, VectorFile

FORMAT = 1
GRACE_SECONDS = 600

_SETS = ("items", "users")
_DRAFT_SECONDS = 3600
"""What a killed job leaves expires this long after its last write."""
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Published:
    key: str
    version: str
    counts: dict[str, int]


def publish(
    items: Path, url: str, users: Path | None = None, name: str = "vectors", grace_seconds: int = GRACE_SECONDS
) -> Published:
    """Publishes Parquet with the columns `id` and `vector`. The version before stays readable for `grace_seconds`."""
    redis = import_extra("redis", "redis")
    if not re.fullmatch(r"[\w.-]{1,100}", name):
        raise UserError('--name may hold letters, digits, "_", "." and "-", at most 100 of them.')
    if not 1 <= grace_seconds <= 10**9:
        raise UserError("--grace-seconds must lie between 1 and a billion.")
    sets = {kind: VectorFile(os.fspath(path), Ranks()) for kind, path in zip(_SETS, (items, users)) if path}
    width = sets["items"].width
    for file in sets.values():
        if file.width != width:
            raise UserError(f"{file.data.name}: its vectors hold {file.width} numbers, and those of the items {width}.")
    client = _client(redis, url)
    key, version = f"shardrec:{{{name}}}", uuid.uuid4().hex
    keys = {kind: f"{key}:{version}:{kind}" for kind in sets}
    counts = {kind: file.data.rows for kind, file in sets.items()}
    pointer = {"format": FORMAT, "version": version, "width": width} | keys
    try:
        with client:
            _current(client, key)
            with suppress(redis.exceptions.NoPermissionError):  # A restricted user may not ask about memory.
                _require_room(client.info("memory"), sum(counts.values()) * _stored_bytes(width))
            try:
                for kind, file in sets.items():
                    _upload(client, file, keys[kind], keys.values())
            except (UserError, KeyboardInterrupt, redis.ResponseError):
                client.unlink(*keys.values())
                raise
            client.transaction(lambda both: _switch(both, key, pointer, counts, grace_seconds), key, *keys.values())
    except redis.exceptions.MovedError as error:
        raise UserError(f'the Redis cluster keeps "{key}" on the node {error.host}:{error.port}. Give that.') from error
    except redis.RedisError as error:
        raise UserError(f"Redis: {error}") from error
    return Published(key, version, counts)


def _client(redis: Any, url: str) -> Any:
    """The library takes a database that is not a number for 0, and meets an unknown setting only when it connects."""
    with suppress(ValueError, TypeError, redis.RedisError):  # Their messages could repeat a password.
        client = redis.Redis.from_url(url, socket_connect_timeout=10, socket_timeout=120)
        client.connection_pool.make_connection()
        parts = urlsplit(url)
        numbered = parts.scheme == "unix" or re.fullmatch(r"/?\d*/?", parts.path)
        if numbered and not client.get_encoder().decode_responses:
            return client
    raise UserError("the Redis address must look like redis://HOST:PORT/0, rediss://... or unix://PATH.")


def _stored_bytes(width: int) -> int:
    """Of one vector in a hash, at most. Redis's allocator rounds a size up by as much as a quarter."""
    return 5 * width + 128


def _require_room(memory: dict[str, Any], size: int) -> None:
    """Under any other policy, a full server refuses or drops the new version, and keeps the one in use."""
    policy, limit = memory.get("maxmemory_policy", ""), memory.get("maxmemory")
    if limit and policy.startswith("allkeys") and size > (free := max(0, limit - memory["used_memory"])):
        raise UserError(
            f"the vectors need up to {size / 1e6:,.0f} MB, and Redis has {free / 1e6:,.0f} MB free. Under its policy "
            f"{policy} it could evict the version in use to make room. Raise its maxmemory."
        )


def _upload(client: Any, file: VectorFile, key: str, drafts: Collection[str]) -> None:
    """Commands are kept small, since Redis answers no reader while it runs one."""
    ids, step, done = file.space().ids(), max(1, _CHUNK_BYTES // _stored_bytes(file.width)), 0
    for rows in ParquetSource(file.data, [VECTOR], file.vectors).read([(0, file.data.rows)]):
        for start in range(0, len(rows), step):
            values = rows[VECTOR][start : start + step].astype("<f4")
            commands = client.pipeline()
            commands.hset(key, mapping=dict(zip(ids.slice(done, len(values)).to_pylist(), map(bytes, values))))
            for draft in drafts:
                commands.expire(draft, _DRAFT_SECONDS)
            commands.execute()
            done += len(values)


def _current(client: Any, key: str) -> dict[bytes, bytes]:
    kind = client.type(key)
    current = client.hgetall(key) if kind == b"hash" else {}
    if kind != b"none" and current.get(b"format") != b"%d" % FORMAT:
        raise UserError(
            f'the Redis key "{key}" holds something other than vectors of format {FORMAT}. Use another --name.'
        )
    return current


def _switch(commands: Any, key: str, pointer: dict[str, Any], counts: dict[str, int], grace_seconds: int) -> None:
    """It runs again if another job switches first, whose version then expires in its turn, or if a reply is lost."""
    before = _current(commands, key)
    if before.get(b"version") == pointer["version"].encode():
        return
    if any(commands.hlen(pointer[kind]) != count for kind, count in counts.items()):
        commands.unlink(*(pointer[kind] for kind in counts))
        raise UserError("Redis dropped the new vectors before the switch. Is it short of memory?")
    commands.multi()
    for kind in counts:
        commands.persist(pointer[kind])
    commands.delete(key)
    commands.hset(key, mapping=pointer)
    for kind in _SETS:
        if old := before.get(kind.encode()):
            commands.expire(old, grace_seconds)
