"""Work beside the thread that runs the model, or that writes to Redis.

Workers are threads. Nearly all of their time is in numpy and Arrow, which release the GIL; they share the known texts
and the population, hand over arrays with no copy, and cannot outlive a process that is killed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

GPU_WORKERS = 4
"""Each prepares well over a million tokens a second."""
CPU_WORKERS = 0
"""There the network needs every core itself."""


def workers_for(device: "torch.device") -> int:
    return CPU_WORKERS if device.type == "cpu" else GPU_WORKERS


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """`map`, with up to `workers` results made ahead. Items are drawn in the caller's thread, and keep their order."""
    if not workers:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(workers, "longhist-worker") as threads:
        coming = deque[Future[Result]]()
        for item in items:
            coming.append(threads.submit(work, item))
            if len(coming) > workers:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Another thread draws the next item while the caller works on this one."""
    with ThreadPoolExecutor(1, "longhist-reader") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
