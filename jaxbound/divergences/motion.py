"""Derivatives when the ends of a support depend on the parameters.

With fixed points, a derivative misses the mass that crosses a moving end. So we change variables:
each coordinate is stretched, linearly between the ends, so that the points travel with them. The
map is the identity at the current parameters, and only its derivatives matter.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbound.distributions.law import CONTINUOUS, Law

_FAR = 1e200


class Motion(NamedTuple):
    """The sorted ends along each coordinate, D × M, and shifts of zero that move as they do."""

    ends: jax.Array
    shifts: jax.Array


def motion_of(laws: Sequence[Law], breaks: Any = ()) -> Motion | None:
    """How the ends of the laws' supports move, or None if they cannot. `breaks` stay fixed."""
    if not any(law.traits.moving for law in laws):
        return None
    lows, highs = zip(*(law.edges() for law in laws), strict=True)
    # Where ends coincide, the first law's count as the inner ones: the side where KL is finite.
    rows = jnp.concatenate([*reversed(lows), *highs])
    rows = jnp.append(rows, jnp.asarray(breaks, float)) if len(breaks) else rows
    rows = jnp.clip(rows.reshape(len(rows), -1).T, -_FAR, _FAR)
    rows = jnp.pad(rows, ((0, 0), (1, 1)), constant_values=((0, 0), (-2 * _FAR, 2 * _FAR)))
    fixed = jax.lax.stop_gradient(rows)
    rows = jnp.take_along_axis(rows, jnp.argsort(fixed, axis=1, stable=True), 1)
    return Motion(jax.lax.stop_gradient(rows), rows - jax.lax.stop_gradient(rows))


def carry(motion: Motion | None, x: jax.Array, kind: Any) -> tuple[jax.Array, jax.Array]:
    """The rows of `x` as they travel with the ends, and the log Jacobian of each. Atoms stay."""
    if motion is None:
        return x, jnp.zeros(len(x))

    def along(ends: jax.Array, shifts: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        method = "compare_all" if len(ends) <= 16 else "scan"
        right = jnp.clip(jnp.searchsorted(ends, x, method=method), 1, len(ends) - 1)
        width = jnp.maximum(ends[right] - ends[right - 1], 1e-300)
        slope = (shifts[right] - shifts[right - 1]) / width
        nearer = jnp.where(x - ends[right - 1] < ends[right] - x, right - 1, right)
        return shifts[nearer] + slope * (x - ends[nearer]), jnp.log1p(slope)

    shift, log_slope = jax.vmap(along, (0, 0, 1), 1)(*motion, x.reshape(len(x), -1))
    moves = jnp.broadcast_to(kind == CONTINUOUS, x.shape).reshape(shift.shape)
    return x + (moves * shift).reshape(x.shape), (moves * log_slope).sum(1)
