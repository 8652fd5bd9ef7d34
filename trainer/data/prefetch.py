"""Runs work ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


def prefetch(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """Keeps `depth` items coming from a background thread. Its errors are raised here, in their turn."""
    worker = ThreadPoolExecutor(1, "prefetch")
    try:
        coming = deque(worker.submit(next, items, _END) for _ in range(depth))
        while (item := coming.popleft().result()) is not _END:
            coming.append(worker.submit(next, items, _END))
            yield item
    finally:
        worker.shutdown(wait=False, cancel_futures=True)


@contextmanager
def workers(threads: int, background: bool = False) -> Iterator[Executor]:
    """Threads whose waiting tasks are dropped at the end. One is the caller's own, unless `background`."""
    pool = ThreadPoolExecutor(threads, "reader") if threads > 1 or background else _AtOnce()
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _AtOnce(Executor):
    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*args, **kwargs))
        return future
