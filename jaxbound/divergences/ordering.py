"""A fast `argsort`, for uses that do not mind the order of values that all but agree."""

import jax
import jax.numpy as jnp


def rough_order(values: jax.Array) -> jax.Array:
    """The indices that sort float64 `values`, if their last ten bits are ignored.

    XLA sorts one integer array far faster than it sorts pairs. So a short list carries its index
    in those bits.
    """
    if len(values) > 1024:
        return jnp.argsort(values)
    bits = jax.lax.bitcast_convert_type(values, jnp.int64)
    ranks = jnp.where(bits < 0, bits ^ (2**63 - 1), bits)
    return jax.lax.sort(ranks & ~1023 | jnp.arange(len(values)), is_stable=False) & 1023
