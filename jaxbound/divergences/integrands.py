"""Each divergence as an integrand. Every method integrates these same functions.

An integrand takes log(weight × density) for each law, and the log weight. Since the divergences
scale with their two densities, a rule's weights pass straight through them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbound.distributions.law import VANISHING


class Integrand(NamedTuple):
    """A functional ∫ f, or ∫ |f| if `absolute`, of one or two laws.

    Adding ∫ `overlap` · densities, a constant, leaves an integrand that is zero outside the overlap
    of the supports. Derivatives use that form when the ends of the supports move.
    """

    name: str
    pointwise: Callable[[Any, jax.Array], jax.Array]
    overlap: tuple[float, ...]
    low: float = 0.0
    high: float = 1.0
    absolute: bool = False


def _half_difference(logs: jax.Array, log_weight: jax.Array) -> jax.Array:
    p, q = jnp.exp(logs)
    return (p - q) / 2


def _squared_root_difference(logs: jax.Array, log_weight: jax.Array) -> jax.Array:
    return (jnp.exp(logs[0] / 2) - jnp.exp(logs[1] / 2)) ** 2 / 2


def _relative_entropy(logs: jax.Array, log_weight: jax.Array) -> jax.Array:
    """p log(p/q) - p + q, which is never negative and is of second order near p = q."""
    a, b = logs
    finite = jnp.isfinite(a) & jnp.isfinite(b)
    log_ratio = jnp.where(finite, a, 0) - jnp.where(finite, b, 0)
    p, q = jnp.exp(logs)
    value = p * (log_ratio - 1) + q
    return jnp.where((b == -jnp.inf) & (a > VANISHING / 2), jnp.inf, value)


def _surprise(logs: jax.Array, log_weight: jax.Array) -> jax.Array:
    finite = jnp.isfinite(logs[0])
    return jnp.exp(logs[0]) * (jnp.where(finite, log_weight, 0) - jnp.where(finite, logs[0], 0))


TV = Integrand("tv", _half_difference, (-0.5, -0.5), absolute=True)
SQUARED_HELLINGER = Integrand("squared_hellinger", _squared_root_difference, (-0.5, -0.5))
KL = Integrand("kl", _relative_entropy, (1.0, -1.0), high=float("inf"))
ENTROPY = Integrand("entropy", _surprise, (0.0,), low=float("-inf"), high=float("inf"))
