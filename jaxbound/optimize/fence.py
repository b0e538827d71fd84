"""Draws far values in towards the bulk of their column, so that they do not set its scale."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_ROUNDS = 4
_FAR = 300  # Within this many widths of the bulk, other values keep their detail, and do no harm.


class Fence(NamedTuple):
    """The ends of each column's bulk."""

    low: jax.Array
    high: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """`x` in widths of the bulk. From an eighth outside it, distances are logarithmic."""
        varies = self.high > self.low
        origin = jnp.clip(0, self.low, self.high)
        width = jnp.where(varies, self.high - self.low, 1)
        near = jnp.where(varies, jnp.clip(x, self.low - width / 8, self.high + width / 8), x)
        beyond = jnp.log(1 + 32 * jnp.minimum(abs(x - near) / width, 1e9)) / 32
        return (near - origin) / width + jnp.sign(x - near) * beyond


def fit_fence(x: jax.Array, seen: Any) -> Fence:
    """The fence round the rows `seen`, less any that a vast gap parts from the rest.

    Each round keeps the values within a standard deviation of the mean, or the others if those are
    all equal. Without a gap they fill that window. If they fill under a third, they are the bulk.
    """
    x = x.T

    def trim(state: Any, _: None) -> tuple[Any, Any]:
        before, kept, window, bulk = state
        low = jnp.min(x, 1, where=kept, initial=jnp.inf, keepdims=True)
        high = jnp.max(x, 1, where=kept, initial=-jnp.inf, keepdims=True)
        varies = high > low
        low, high = jnp.where(varies, low, 0), jnp.where(varies, high, 0)
        width = high - low
        z = jnp.where(kept, x - low, 0) / jnp.where(varies, width, 1)
        z, count = jax.lax.stop_gradient(z), jnp.sum(kept, 1, x.dtype, keepdims=True)
        mean = jnp.sum(z, 1, keepdims=True) / count
        variance = jnp.sum(z * z, 1, keepdims=True) / count - mean**2
        # A sparse column's last few values are no bulk, nor are two that differ by rounding.
        rounding = (variance > 0.99 * mean * (1 - mean)) & (width < 1e-6 * window)
        found = (3 * width < window) & (count * variance > 2) & ~rounding
        found |= jnp.isinf(window)
        bulk = jnp.where(found, jnp.stack([low, high]), bulk)
        near = kept & ((z - mean) ** 2 <= variance)
        window = jnp.where(varies, 2 * jax.lax.stop_gradient(jnp.sqrt(variance) * width), window)
        return (kept, jnp.where(varies, near, before & ~kept), window, bulk), bulk

    kept, ends = jnp.broadcast_to(seen, x.shape), jnp.zeros((2, len(x), 1), x.dtype)
    start: Any = kept, kept, ends[0] + jnp.inf, ends
    whole, *_, bulk = jax.lax.scan(trim, start, length=_ROUNDS)[1][..., 0]
    return Fence(*jnp.where(whole[1] - whole[0] > _FAR * (bulk[1] - bulk[0]), bulk, whole))
