"""What jb.sweep costs beside a bare jit(vmap), and its peak memory as the cells multiply."""

import argparse
import functools
import resource
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jaxbound as jb
from benchmarks.timing import header, once, race, row


def sample_mean(key, mu, n):
    x = mu + jax.random.normal(key, (n,))
    return {"mean": x.mean(), "sd": x.std()}


def distance(key, mu):
    """TV between a fitted and a true normal, on 512 points."""
    fitted = mu + jax.random.normal(key, (20,)).mean()
    x, pdf = jnp.linspace(-8, 8, 512), jax.scipy.stats.norm.pdf
    return {"tv": abs(pdf(x, fitted) - pdf(x, mu)).sum() * 8 / 511}


def random_walk(key, mu):
    def step(x, key):
        return 0.9 * x + mu + jax.random.normal(key), None

    return {"end": jax.lax.scan(step, 0.0, jax.random.split(key, 1000))[0]}


def widest_gap(key, mu):
    """A table of 512 by 64 that XLA never holds, so that memory is no burden on the bare call."""
    points = mu + jax.random.uniform(key, (64,))
    return {"gap": abs(jnp.linspace(0, 1, 512)[:, None] - points).max()}


def one_draw(key, mu):
    return {"x": mu + jax.random.normal(key)}


WORK = {
    "Mean of 100 draws": (functools.partial(sample_mean, n=100), 1_000_000),
    "Mean of 1,000 draws": (functools.partial(sample_mean, n=1000), 50_000),
    "TV on 512 points": (distance, 500_000),
    "Scan of 1,000 steps": (random_walk, 20_000),
    "Fused reduction": (widest_gap, 200_000),
    "One draw": (one_draw, 1_000_000),
}


def run(fn, cells, **options):
    grid = {"mu": np.linspace(0, 1, 100)}
    key = jax.random.key(0)
    return jb.sweep(fn, grid, key=key, replicates=cells // 100, progress=False, **options)


def run_stored(fn, cells):
    with tempfile.TemporaryDirectory() as folder:
        run(fn, cells, path=folder)


def overhead():
    header(
        "Time in ms. The bare call is given its keys and values ready made",
        *("Work per cell", "Cells", "jit(vmap)", "sweep", "Ratio", "With path", "Ratio"),
        *("First jit(vmap)", "First sweep"),
    )
    run(lambda key, mu: {"x": mu}, 100)  # Imports xarray.
    for name, (fn, cells) in WORK.items():
        keys = jax.random.split(jax.random.key(0), cells)
        mu = jnp.repeat(jnp.linspace(0, 1, 100), cells // 100)
        calls = {
            "bare": functools.partial(jax.jit(jax.vmap(fn)), keys, mu),
            "sweep": functools.partial(run, fn, cells),
            "stored": functools.partial(run_stored, fn, cells),
        }
        first = [1e3 * once(calls[which]) for which in ("bare", "sweep")]
        bare, swept, stored = (1e3 * seconds for seconds in race(calls, rounds=5).values())
        row(name, f"{cells:,}", bare, swept, swept / bare, stored, stored / bare, *first)


def memory():
    header("Memory in MiB, for the mean of 100 draws", "Cells", "Results", "Peak", "Peak - results")
    for cells in (100_000, 1_000_000, 10_000_000):
        command = [sys.executable, "-m", "benchmarks.sweeps", "--peak", str(cells)]
        results, peak = map(float, subprocess.check_output(command).split())
        row(f"{cells:,}", results, peak, peak - results)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "overhead"])
    parser.add_argument("--peak", type=int, help="print the MiB used by one sweep of this size")
    options = parser.parse_args(argv)
    if options.peak:
        results = run(WORK["Mean of 100 draws"][0], options.peak)
        unit = 2**20 if sys.platform == "darwin" else 2**10
        print(results.nbytes / 2**20, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit)
        return
    for table in (memory, overhead):  # Memory first: a child inherits its parent's peak.
        if options.only in (None, table.__name__):
            table()


if __name__ == "__main__":
    main()
