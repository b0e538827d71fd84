"""Uniforms for the sampling methods: scrambled Sobol points, or independent ones."""

import functools

import jax
import numpy as np

from jaxbound.distributions.draws import as_uniforms, uniform
from jaxbound.distributions.kernels import settled

_MOST_DIMENSIONS = 21_201  # The length of the table of direction numbers.


def uniforms(key: jax.Array, replicates: int, count: int, dims: int, quasi: bool) -> jax.Array:
    """`replicates` independent sets of `count` points in (0, 1)^dims. Each point is uniform."""
    if not (quasi and 0 < dims <= _MOST_DIMENSIONS):
        return uniform(key, (replicates, count, dims))
    seeds = jax.random.bits(key, (2, replicates, 1, dims), np.uint32)
    words = _reverse(_scramble(_reversed_sobol(count, dims), seeds[0], seeds[1]))
    return settled(as_uniforms(words))


@functools.lru_cache(maxsize=32)
def _reversed_sobol(count: int, dims: int) -> np.ndarray:
    from scipy.stats import qmc  # scipy.stats is slow to import.

    points = qmc.Sobol(dims, scramble=False, bits=32).random(count)
    return _reverse((points * 2**32).astype(np.uint32))


def _scramble(bits: np.ndarray, offset: jax.Array, factor: jax.Array) -> jax.Array:
    """Owen's nested scrambling as a hash, after Laine and Karras.

    Sums and products carry only upward, so each bit is flipped by a function of the bits below it.
    On reversed digits that keeps the net's balance. The random offset makes each point uniform.
    """
    x = (bits + offset) * (factor | 1)
    for even in (0x9E3779BA, 0x85EBCA6C, 0xC2B2AE36):
        x ^= x * np.uint32(even)
    return x


def _reverse(x):  # type: ignore[no-untyped-def]
    """Reverses the 32 bits of each entry of a NumPy or JAX array."""
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF)):
        x = ((x >> shift) & mask) | ((x & mask) << shift)
    return (x >> 16) | (x << 16)
