"""How every benchmark takes its times and prints its table."""

import time

import jax
import numpy as np


def on_gpu():
    return jax.default_backend() == "gpu"


def once(call):
    """Seconds for one call, waiting for its arrays."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def race(calls, *, seconds=1.0, rounds=3):
    """Median seconds for each named call after a warm-up. Rounds take turns, to share any drift."""
    times = {name: [] for name in calls}
    for call in calls.values():
        once(call)
    for _ in range(rounds):
        for name, call in calls.items():
            deadline = time.perf_counter() + seconds / rounds
            times[name].append(once(call))
            while time.perf_counter() < deadline:
                times[name].append(once(call))
    return {name: float(np.median(values)) for name, values in times.items()}


def scratch_mib(function, *args):
    """The working memory that XLA reserves for `function`, beyond its inputs and outputs."""
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes / 2**20


def row(*cells):
    """Prints one row of a Markdown table."""
    texts = (f"{float(f'{c:.3g}'):,g}" if isinstance(c, float) else str(c) for c in cells)
    print("| " + " | ".join(texts) + " |", flush=True)


def header(title, *columns):
    """Starts a Markdown table."""
    print(f"\n{title} (jax {jax.__version__}, {jax.devices()[0].device_kind})\n")
    row(*columns)
    row(*["---"] * len(columns))
