"""Keeps the devices busy: chunks are launched ahead, and on a CPU several run at once.

A chunk that fits the cache is too small for XLA to spread over the cores, and a loop never is.
"""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from jax.sharding import Mesh

T = TypeVar("T")

MOST_BYTES = 2**28  # For the chunks that share one device.


def count_lanes(step: Any, mesh: Mesh, budget: int) -> int:
    """How many calls of a compiled `step`, each within `budget` bytes a device, may overlap."""
    # Hosts must launch in one order. Calls out to Python or LAPACK may not be safe to overlap.
    is_local_cpu = mesh.devices.flat[0].platform == "cpu" and not mesh.is_multi_process
    if not is_local_cpu or "custom-call(" in step.as_text():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min((cores or 1) // mesh.size, MOST_BYTES // budget), 1)


def in_order(
    launch: Callable[[int], Callable[[], T]], jobs: Iterable[int], lanes: int
) -> Iterator[T]:
    """The result of each job. `launch` starts one, and returns the function that waits for it."""
    with ThreadPoolExecutor(lanes) as pool:
        running: collections.deque[Callable[[], T]] = collections.deque()
        for job in jobs:
            try:
                if lanes == 1:
                    running.append(launch(job))
                else:  # JAX runs one thread's calls in turn.
                    running.append(pool.submit(lambda job: launch(job)(), job).result)
            except Exception:
                yield from (wait() for wait in running)  # Keeps what came before a failure.
                raise
            if len(running) > lanes:
                yield running.popleft()()
        yield from (wait() for wait in running)
