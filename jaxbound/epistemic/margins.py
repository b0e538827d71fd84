"""Margins and tail probabilities from per-task numbers. A margin m has Pr(e > m) ≤ δ.

These are plain functions of one problem, meant for float64, with weights that sum to one.
"""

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
    scores, weights = _descending(scores, weights)
    above = jnp.cumsum(weights) - weights
    allowed = ((above + unseen) / (1 + unseen) <= delta * ROUNDING) & (weights > 0)
    index = jnp.where(allowed, jnp.arange(len(scores)), -1).max()
    return jnp.where(index >= 0, scores[index], 1.0)


def quantile_tail(
    scores: jax.Array, weights: jax.Array, unseen: jax.Array, margin: jax.Array
) -> jax.Array:
    """The least δ whose `quantile` is at most `margin`."""
    return jnp.where(margin >= 1, 0, (weights @ (scores > margin) + unseen) / (1 + unseen))


def cvar(errors: jax.Array, weights: jax.Array, delta: jax.Array) -> jax.Array:
    """The mean of the worst δ share of the errors."""
    errors, weights = _descending(errors, weights)
    filled = jnp.minimum(jnp.cumsum(weights), delta)
    return jnp.diff(filled, prepend=0) @ errors / delta


def cvar_tail(errors: jax.Array, weights: jax.Array, margin: jax.Array) -> jax.Array:
    """The least δ whose `cvar` is at most `margin`: the least E(e - a)₊/(margin - a)."""
    errors, weights = _descending(errors, weights)
    excess = jnp.cumsum(weights * errors) - jnp.cumsum(weights) * errors
    below = errors < margin
    ratios = jnp.where(below, excess / jnp.where(below, margin - errors, 1), 1)
    return jnp.where(weights @ (errors > margin) > 0, jnp.clip(ratios.min(), 0, 1), 0)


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


def _descending(scores: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    order = jnp.argsort(-jax.lax.stop_gradient(scores))
    return scores[order], weights[order]
