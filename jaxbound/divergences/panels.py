"""Integrals over one panel, [-1, 1], from the values of a function at nine Lobatto nodes.

The nodes include both ends, so no jump and no monotone tail can hide between a node and an end.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import legendre

NODES = np.concatenate([[-1], np.sort(legendre.Legendre.basis(8).deriv().roots().real), [1]])
_COEFFICIENTS = np.linalg.inv(legendre.legvander(NODES, 8))  # Values -> Legendre series.


def interpolation(cuts: np.ndarray) -> np.ndarray:
    """The matrix that takes values at the nodes to values at `cuts`, which run from -1 to 1."""
    matrix = legendre.legval(cuts, _COEFFICIENTS)
    matrix[:, [0, -1]] = np.eye(9)[:, [0, -1]]  # Exactly, so that neighbours agree on the sign.
    return matrix


_SEGMENTS = 12
_CUTS = np.linspace(-1, 1, _SEGMENTS + 1)
_AT_CUTS = interpolation(_CUTS)
_MEANS = np.diff(legendre.legval(_CUTS, legendre.legint(_COEFFICIENTS))) * _SEGMENTS / 2
_THIRD_AT_ENDS = legendre.legval([-1, 1], legendre.legder(_COEFFICIENTS, 3))


def integral(values: jax.Array) -> jax.Array:
    """∫ f, exact up to degree 15."""
    return (values * (2 * _COEFFICIENTS[0])).sum(-1)


def roughness(values: jax.Array) -> jax.Array:
    """The size of the last two terms of the series: how far f may be from its interpolant."""
    return sum(jnp.abs((values * row).sum(-1)) for row in _COEFFICIENTS[-2:])  # type: ignore[return-value]


def kink_error(values: jax.Array) -> jax.Array:
    """What `absolute_integral` loses at a root: h⁴ |f‴| / 192, on a segment of length h."""
    third = jnp.abs(values @ _THIRD_AT_ENDS).max(-1)
    crosses = (values.min(-1) < 0) & (values.max(-1) > 0)
    return jnp.where(crosses, third * (2 / _SEGMENTS) ** 4 / 192, 0)


def absolute_integral(values: jax.Array) -> jax.Array:
    """∫ |f|, splitting the interpolant at its roots, so that a kink costs no more evaluations.

    On a segment where the sign changes, f is the parabola a + (b - a) t + c t (1 - t) with the
    interpolant's ends and mean. The root stays differentiable, which the Hessian needs.
    """
    a, b, mean = (values @ matrix for matrix in (_AT_CUTS[:, :-1], _AT_CUTS[:, 1:], _MEANS))
    size = jax.lax.stop_gradient(jnp.abs(a) + jnp.abs(b))
    crosses = ((a > 0) != (b > 0)) & (size > 1e-100)
    side = jnp.where(a > 0, 1.0, -1.0)
    # Turn each crossing so that it falls from a ≥ 0 to b ≤ 0, with a - b = 1.
    scale = side / jnp.where(crosses, size, 1)
    a, b = jnp.where(crosses, a * scale, 0.5), jnp.where(crosses, b * scale, -0.5)
    c = jnp.where(crosses, 6 * mean * scale - 3 * (a + b), 0)
    slope = b - a + c
    # Each sign of the slope has its own form of the root that does not cancel.
    total = jnp.sqrt(jnp.maximum(slope**2 + 4 * a * c, 1e-12)) + jnp.where(slope > 0, slope, -slope)
    root = jnp.where(slope > 0, total / jnp.where(slope > 0, 2 * c, 1), 2 * a / total)
    before = root * (a + root * (slope / 2 - root * c / 3))
    parts = jnp.where(crosses, 2 * before * size - side * mean, jnp.sign(mean) * mean)
    return parts.sum(-1) * (2 / _SEGMENTS)
