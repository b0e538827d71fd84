"""Choosing rows inside a compiled program, where shapes are fixed."""

import jax
import jax.numpy as jnp

from jaxbound.core.staging import in_float64


def shuffled(key: jax.Array, n: int) -> jax.Array:
    """The numbers below n in random order.

    Each rides in the low bits of a random 64-bit integer. On a CPU, one such sort is several times
    as fast as the sorts of pairs in `jax.random.permutation`.
    """

    def order(key: jax.Array) -> jax.Array:
        low = n.bit_length()
        tagged = jax.random.bits(key, (n,), jnp.uint64) << low | jnp.arange(n, dtype=jnp.uint64)
        return (jnp.sort(tagged, stable=False) & 2**low - 1).astype(jnp.int32)

    return in_float64(order, key)


def at_most(count: int, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`count` indices, and which of them to use: the `chosen` rows, or an even spread of them."""
    ranks = jnp.cumsum(chosen)
    wanted = (jnp.arange(count) * jnp.maximum(ranks[-1] / count, 1)).astype(ranks.dtype) + 1
    return jnp.searchsorted(ranks, jnp.minimum(wanted, ranks[-1])), wanted <= ranks[-1]
