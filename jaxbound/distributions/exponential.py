"""Exponential families, whose K × N log densities are one float64 product: η(θₖ) · T(xₙ)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core.gradients import graft, safe_log
from jaxbound.core.log_gamma import log_gamma
from jaxbound.distributions import supports
from jaxbound.distributions.draws import builtin_name
from jaxbound.distributions.family import Family
from jaxbound.distributions.law import ATOM, VANISHING, all_of_row
from jaxbound.distributions.mixing import Form, held_if_vast, product

# An infinite η or T is held at the first size, so that a zero cancels it. A sum past the second
# is taken to be infinite.
_HELD, _INFINITE = 1e290, 1e270


def _gamma(a: Any, rate: Any) -> list[Any]:
    return [a * jnp.log(rate) - log_gamma(a), a - 1, -rate]


def _beta(a: Any, b: Any) -> list[Any]:
    return [log_gamma(a + b) - log_gamma(a) - log_gamma(b), a - 1, b - 1]


# For each family: the constant and then η, and T.
_FAMILIES: dict[str, tuple[Callable[[Any], list[Any]], Callable[[Any], list[Any]]]] = {
    "Exponential": (lambda d: [jnp.log(d.rate), -d.rate], lambda x: [x]),
    "Gamma": (lambda d: _gamma(d.concentration, d.rate), lambda x: [jnp.log(x), x]),
    "Beta": (
        lambda d: _beta(d.concentration1, d.concentration0),
        lambda x: [jnp.log(x), jnp.log1p(-x)],
    ),
    "Poisson": (
        lambda d: [-d.rate, safe_log(d.rate), -jnp.ones_like(d.rate)],
        lambda x: [x, log_gamma(x + 1)],
    ),
}


def exponential_form(leaf: Family, offsets: jax.Array) -> Form | None:
    """The form of components whose coordinates are all from `leaf`'s family, if that has one."""
    if (name := builtin_name(leaf.dist)) not in _FAMILIES:
        return None
    natural, statistics = _FAMILIES[name]
    constant, *rest = (jnp.reshape(a, (len(offsets), -1)) for a in natural(leaf.dist))
    columns = [constant.sum(1) + offsets, jnp.ones_like(offsets)]
    coefficients = _held(jnp.column_stack([*rest, *columns]).T)
    (low, high), discrete = supports.ends(leaf.dist.support), ATOM in leaf.traits.kinds

    def inside(x: jax.Array) -> jax.Array:
        return (x >= low) & (x <= high) & ((x % 1 == 0) if discrete else jnp.isfinite(x))

    def factorise(coefficients: jax.Array, points: Any) -> tuple[jax.Array, jax.Array]:
        x = points[0].reshape(len(points[0]), -1).T
        x = jax.lax.stop_gradient(x) if discrete else x
        kept = inside(x).all(0)
        exact = statistics(jnp.where(kept, x, 0.5))
        regular = functools.reduce(jnp.logical_and, map(jnp.isfinite, exact), kept)
        smooth = statistics(jnp.where(regular, x, 0.5))
        features = graft(_held(jnp.vstack(exact)), jnp.vstack(smooth))
        # These ones are batched when the coefficients are, which saves `vmap` two transposes.
        ones = jnp.full(len(kept), jax.lax.stop_gradient(coefficients[-1, 0]))
        return coefficients, jnp.vstack([features, ones, jnp.where(kept, 0, -_HELD)])

    def terms(coefficients: jax.Array, points: Any) -> jax.Array:
        return held_if_vast(product(*factorise(coefficients, points)))

    def finish(out: jax.Array, points: Any) -> jax.Array:
        least = jnp.where(all_of_row(inside(points[0])) & (not discrete), VANISHING, -jnp.inf)
        return jnp.where(jnp.abs(out) > _INFINITE, jnp.where(out > 0, jnp.inf, least), out)

    cost = 2 * sum(coefficients.shape)
    return Form(coefficients, None, terms, cost, factorise=factorise, finish=finish)


def _held(array: jax.Array) -> jax.Array:
    return jnp.clip(array, -_HELD, _HELD)
