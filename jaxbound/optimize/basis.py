"""Nonlinear features, on which a logistic model sees spread, shape and dependence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core.jaxlib_faults import unfused
from jaxbound.optimize.fence import Fence
from jaxbound.optimize.logistic import dot

_RANDOM_FEATURES = 64
_MOST_PAIRED = 16  # Products of all pairs of columns, up to this many columns.


class Basis(NamedTuple):
    """A map from d columns to three blocks of bounded features.

    Each column is fenced, then standardised and squashed into (−3, 3) three times over, so that
    outliers and heavy tails do not flatten the bulk. The blocks are the squashed columns with their
    products, a Fourier series in each (up to 64 columns), and cosines of random projections.
    """

    fence: Fence
    centres: jax.Array
    scalings: jax.Array
    frequencies: jax.Array
    phases: jax.Array

    def blocks(self, x: jax.Array) -> list[jax.Array]:
        """The quadratic, Fourier and random features of rows `x`, which are already fenced."""
        for centre, scaling in zip(self.centres, self.scalings, strict=True):
            x = _squash(x, centre, scaling)
        d = x.shape[-1]
        if d <= _MOST_PAIRED:
            i, j = np.hstack([[np.arange(d), np.full(d, -1)], np.triu_indices(d)])
            quadratic = _columns(x, i) * (_columns(x, j) + (j < 0).astype(x.dtype))
        else:
            quadratic = jnp.concatenate([x, x * x], axis=-1)
        sine, column, harmonic = np.mgrid[:2, :d, 1 : min(64 // d, 16) + 1].reshape(3, -1)
        rate, lag, damping = np.array(
            [harmonic * (1 + (d > 32)), sine * np.pi / 2, 1 / harmonic], x.dtype
        )
        return [
            quadratic,
            _cos(_columns(x, column) * rate - lag) * damping,
            _cos(unfused(dot(x, self.frequencies)) + self.phases),
        ]

    def __call__(self, x: jax.Array) -> jax.Array:
        """`x` within the fence, followed by the blocks."""
        x = self.fence(x)
        # Without the barrier, XLA takes the cosines again for each use.
        return jnp.concatenate([x, *jax.lax.optimization_barrier(self.blocks(x))], axis=-1)

    def spread_over_blocks(self, values: jax.Array) -> jax.Array:
        """Values for the blocks, along the last axis, repeated for their features."""
        shapes = jax.eval_shape(self.blocks, self.centres[0])
        return values[..., np.repeat(np.arange(3), [len(shape) for shape in shapes])]


def fit_basis(x: jax.Array, weights: jax.Array, fence: Fence, key: jax.Array) -> Basis:
    """The basis for rows `x`, which depends only on the rows of positive weight."""
    share = weights / jnp.maximum(jnp.sum(weights), 1e-30)

    def standardise(x: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        centre = dot(share, x)
        variance = dot(share, (x - centre) ** 2)
        varies = variance > 1e-8 * centre**2 + 1e-30
        scaling = varies * jax.lax.rsqrt(jnp.where(varies, variance, 1))
        return _squash(x, centre, scaling), (centre, scaling)

    _, (centres, scalings) = jax.lax.scan(standardise, fence(x), length=3)
    d = x.shape[1]
    count = _RANDOM_FEATURES * (d > 1)
    directions = jax.random.normal(key, (d, count), x.dtype) / d**0.5
    phases = np.arange(count, dtype=x.dtype) * 2.4  # The golden angle spreads them evenly.
    bandwidths = np.geomspace(1, 4, count, dtype=x.dtype)
    return Basis(fence, centres, scalings, directions * bandwidths, jnp.asarray(phases))


def _columns(x: jax.Array, index: np.ndarray) -> jax.Array:
    """`x[..., index]`, or zero at -1. As a matrix product it is ten times as fast on a CPU."""
    chosen = np.arange(x.shape[-1])[:, None] == index
    return unfused(dot(unfused(x), chosen.astype(x.dtype)))  # Its transpose is narrow too.


def _cos(angle: jax.Array) -> jax.Array:
    """A smooth wave within 4e-4 of the cosine. It serves as well, and a CPU can vectorise it."""
    turns = angle / (2 * np.pi)
    zigzag = 1 - 4 * jnp.abs(turns - jnp.floor(turns + 0.5))
    return zigzag * (np.pi / 2 - zigzag**2 * (np.pi - 2.5 - zigzag**2 * (np.pi - 3) / 2))


def _squash(x: jax.Array, centre: jax.Array, scaling: jax.Array) -> jax.Array:
    return 3 * jnp.tanh((x - centre) * scaling / 3)
