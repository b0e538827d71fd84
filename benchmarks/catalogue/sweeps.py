"""Sweeps, beside a bare `jit(vmap)` and a bare NumPy file."""

import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxbound as jb
from benchmarks.catalogue.cases import HOST, KEY, Job, case, compiled

SCALES = np.linspace(1, 2, 20)


def greatest(key, scale):
    return {"greatest": scale * jax.random.exponential(key, (300,)).max()}


def swept(n, **options):
    grid = {"scale": SCALES}
    return jb.sweep(greatest, grid, key=KEY, replicates=n // 20, progress=False, **options)


@case("sweep", 200, 20_000, "cells", "jit(vmap)", HOST)
def sweep(n):
    bare = compiled(jax.vmap(greatest), jax.random.split(KEY, n), np.repeat(SCALES, n // 20))
    return Job(
        lambda: swept(n)["greatest"].values.mean(),
        (),
        lambda: np.asarray(bare()["greatest"]).mean(),
        1 / n**0.5,
    )


@case("load_sweep", 200, 20_000, "cells", "numpy.load", HOST)
def load_sweep(n):
    folder = tempfile.TemporaryDirectory()  # It is removed when the job is.

    def path(name):
        return Path(folder.name, name)

    np.savez(path("bare.npz"), greatest=swept(n, path=path("sweep"))["greatest"].values)
    return Job(
        lambda: jb.load_sweep(path("sweep"))["greatest"].values,
        (),
        lambda: np.load(path("bare.npz"))["greatest"],
    )
