"""Margins and tail probabilities from per-task numbers. A margin m has Pr(e > m) ≤ δ.

These are plain functions of one problem, meant for float64, with weights that sum to one.
Scores and errors are not negative.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import betainc

from jaxbound.core.gradients import safe_sqrt

# δ arrives in float32, where 0.7 is 0.69999999. Without this, a rank could be off by one.
ROUNDING = 1 + 3e-7


def new_task_weight(weights: jax.Array, population: bool) -> jax.Array:
    """The weight of a task not yet seen: 1/n among n equal draws, and none in a population."""
    return jnp.zeros(()) if population else (weights**2).sum()


def quantile(
    scores: jax.Array, weights: jax.Array, unseen: jax.Array, delta: jax.Array
) -> jax.Array:
    """The least score that is exceeded with probability at most δ, or 1 if there is none.

    The unseen task counts as exceeding. For n equal draws that gives the k-th smallest score, with
    k = ⌈(n + 1)(1 - δ)⌉.
    """
    most = delta * ROUNDING * (1 + unseen) - unseen
    return jnp.where(most >= 0, _cut(scores, weights, weights > 0, most), 1.0)


def quantile_tail(
    scores: jax.Array, weights: jax.Array, unseen: jax.Array, margin: jax.Array
) -> jax.Array:
    """The least δ whose `quantile` is at most `margin`."""
    return jnp.where(margin >= 1, 0, (weights @ (scores > margin) + unseen) / (1 + unseen))


def cvar(errors: jax.Array, weights: jax.Array, delta: jax.Array) -> jax.Array:
    """The mean of the worst δ share of the errors."""
    edge = _cut(errors, weights, weights > 0, delta)
    return edge + _excess(errors, weights, edge) / delta


def cvar_tail(errors: jax.Array, weights: jax.Array, margin: jax.Array) -> jax.Array:
    """The least δ whose `cvar` is at most `margin`: the least E(e - a)₊/(margin - a)."""
    # The best a is the greatest error from which on the errors average less than the margin.
    edge = _cut(errors, weights * (margin - errors), weights > 0, 0)
    below = edge < margin
    ratio = jnp.where(below, _excess(errors, weights, edge) / jnp.where(below, margin - edge, 1), 1)
    return jnp.where(weights @ (errors > margin) > 0, jnp.minimum(ratio, 1), 0)


def moment_margin(
    centre: jax.Array, spread: jax.Array, delta: jax.Array, one_sided: bool
) -> jax.Array:
    """centre + α, where δ = spread/α² (Markov), or spread/(spread + α²) if one-sided (Cantelli)."""
    return centre + safe_sqrt(spread) * jnp.sqrt(1 / delta - one_sided)


def moment_tail(
    centre: jax.Array, spread: jax.Array, margin: jax.Array, one_sided: bool
) -> jax.Array:
    """The inverse of `moment_margin`."""
    beyond = margin > centre
    alpha = jnp.where(beyond, margin - centre, 1)
    return jnp.where(beyond, jnp.minimum(spread / (alpha**2 + one_sided * spread), 1), 1)


def confident_count(n: jax.Array, most: int, delta: jax.Array, risk: jax.Array) -> jax.Array:
    """The most of n draws that may exceed a margin at level δ, or -1 if there is no such margin.

    It is the greatest a below `most` with BinomCDF(a; n, δ) ≤ risk.
    """
    return (_binomial_cdf(jnp.arange(most, dtype=float), n, delta) <= risk).sum() - 1


def confident_level(n: jax.Array, count: jax.Array, risk: jax.Array) -> jax.Array:
    """The least δ whose `confident_count` is `count`: the upper limit of Clopper and Pearson."""

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        enough = _binomial_cdf(count, n, middle) <= risk
        return jnp.where(enough, ends[0], middle), jnp.where(enough, middle, ends[1])

    return jax.lax.fori_loop(0, 40, halve, (jnp.zeros(()), jnp.ones(())))[1]


def _binomial_cdf(count: jax.Array, n: jax.Array, p: jax.Array) -> jax.Array:
    count, n, p = jax.lax.stop_gradient((count, n, p))
    inside = count < n - 1e-6
    return jnp.where(inside, betainc(jnp.where(inside, n - count, 1), count + 1, 1 - p), 1)


def _excess(errors: jax.Array, weights: jax.Array, edge: jax.Array) -> jax.Array:
    return weights @ jnp.where(errors > edge, errors - edge, 0)


def _cut(scores: jax.Array, weights: jax.Array, alive: jax.Array, most: Any) -> jax.Array:
    """The greatest living score from which on the weights add up to over `most`, or the least.

    Non-negative floats are ordered as their bits are. Finding the bits one at a time is several
    times faster than XLA's sort, and half as many are needed for scores in float32.
    """
    width = jnp.finfo(scores.dtype).bits
    integer = jnp.dtype(f"int{width}")
    ranks = jnp.maximum(jax.lax.bitcast_convert_type(scores, integer), 0)
    weights, most = jax.lax.stop_gradient((weights, most))

    def refine(state: Any, _: None) -> Any:
        known, bit = state
        heavy = jnp.where(ranks >= known + bit, weights, 0).sum() > most
        return (known + heavy * bit, bit >> 1), None

    start = integer.type(0), integer.type(2 ** (width - 2))
    (rank, _), _ = jax.lax.scan(refine, start, length=width - 1)
    return jnp.where(alive & (ranks >= rank), scores, jnp.inf).min().astype(weights.dtype)
