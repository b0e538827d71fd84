"""Draws of Poisson counts and their mixtures, which stay right and quick at any rate."""

from typing import Any

import jax
import jax.numpy as jnp


def poisson(key: jax.Array, rate: jax.Array) -> jax.Array:
    """JAX's sampler works in float32, so large rates take the Cornish-Fisher series instead."""
    large, z, root = rate > 1000, jax.random.normal(key, rate.shape), jnp.sqrt(rate)
    series = jnp.round(rate + root * z + (z**2 - 1) / 6 - z * (z**2 + 2) / (72 * root))
    return jnp.where(large, series.astype(int), jax.random.poisson(key, jnp.where(large, 0, rate)))


def gamma_poisson(key: jax.Array, concentration: Any, rate: jax.Array) -> jax.Array:
    """A negative binomial count for each `rate`."""
    gamma = jax.random.gamma(key, 1.0 * concentration, rate.shape)
    return poisson(jax.random.fold_in(key, 1), gamma / rate)


def beta_negative_binomial(key: jax.Array, d: Any, size: tuple[int, ...]) -> jax.Array:
    """The odds of a beta draw are a ratio of gamma draws, which does not round to 0 or ∞."""
    keys = jax.random.split(key, 3)
    ones = jax.random.loggamma(keys[0], 1.0 * d.concentration1, size)
    zeros = jax.random.loggamma(keys[1], 1.0 * d.concentration0, size)
    return gamma_poisson(keys[2], d.n, jnp.exp(zeros - ones))


def hurdle(key: jax.Array, gate: Any, base: Any, size: tuple[int, ...]) -> jax.Array:
    """Zero with probability `gate`, or else a positive Poisson or negative binomial count.

    Rejecting zeros would take 1 / P(count > 0) tries. But either count is the sum of the jumps of a
    process over a unit of time. So we draw its first jump, and then what the time left adds. A
    negative binomial's jumps are logarithmic: geometric, with a ratio that is itself random.
    """
    key, rest_key = jax.random.split(key)
    u, rate = 1 - jax.random.uniform(key, (4, *size)), jnp.full(size, base.rate, float)
    mixed = hasattr(base, "concentration")
    jumps = base.concentration * jnp.log1p(1 / rate) if mixed else rate
    left = jnp.maximum(1 + jnp.log1p(u[0] * jnp.expm1(-jumps)) / jumps, 0)
    if mixed:
        first = 1 + jnp.log(u[1]) / jnp.log1p(-((1 + 1 / rate) ** -u[2]))
        count = first.astype(int) + gamma_poisson(rest_key, base.concentration * left, rate)
    else:
        count = 1 + poisson(rest_key, rate * left)
    return jnp.where(u[3] <= gate, 0, count)
