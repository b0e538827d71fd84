"""From the numbers in a decomposition to a margin or a tail probability, by each method."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import FINITE, OPEN_UNIT, result, static
from jaxbound.core.gradients import spoil
from jaxbound.core.staging import in_float64
from jaxbound.epistemic import margins

METHODS = ("quantile", "cvar", "cantelli", "markov", "published")


@result
class Evidence:
    """All that a margin depends on, whatever the tasks' family.

    `weights` need not sum to one, and `terms` add up to Δ. `variability` is None unless the method
    is "published". `seen` says that the tasks are a sample which the predictor may have seen.
    """

    errors: jax.Array
    deviations: jax.Array
    weights: jax.Array
    terms: tuple[jax.Array, ...]
    predictor_to_source: jax.Array
    variability: Any
    population: bool = static()
    seen: bool = static()


def read_confidence(confidence: Any, method: str) -> Any:
    """A checked confidence for a margin by this method, or None."""
    if confidence is None:
        return None
    if method == "published":
        raise ValueError('The "published" margin is no guarantee, so it has no confidence.')
    return OPEN_UNIT.read("confidence", confidence, ndim=0)


@functools.partial(jax.jit, static_argnums=(3, 4))
def evaluate(e: Evidence, at: jax.Array, confidence: Any, method: str, tail: bool) -> jax.Array:
    """The margin at each level in `at`, or if `tail` the level of each margin."""
    dtype = e.errors.dtype

    def one(e: Evidence, confidence: Any, at: jax.Array) -> jax.Array:
        bad = ~(FINITE if tail else OPEN_UNIT).holds(at) | jnp.isnan(e.errors.sum() + sum(e.terms))
        if confidence is not None:
            bad |= ~OPEN_UNIT.holds(confidence)
        if confidence is not None and not e.population:
            value = _with_confidence(e, at, 1 - confidence, method, tail, dtype)
        elif method == "quantile":
            weights = e.weights / e.weights.sum()
            unseen = margins.new_task_weight(weights, e.population)
            rule = margins.quantile_tail if tail else margins.quantile
            value = rule(_rounded(_scores(e, unseen), dtype), weights, unseen, at)
        else:
            value = _among_these(e, at, method, tail, dtype)
        return spoil(value, bad, (e.terms, e.errors, e.deviations, at))

    def many(e: Evidence, confidence: Any, at: jax.Array) -> jax.Array:
        return jnp.vectorize(functools.partial(one, e, confidence))(at)

    return in_float64(many, e, confidence, at)


def _among_these(e: Evidence, at: jax.Array, method: str, tail: bool, dtype: Any) -> jax.Array:
    """The margin or tail for a task drawn from these tasks, as if they were the population."""
    weights = e.weights / e.weights.sum()
    if method == "cvar":
        return (margins.cvar_tail if tail else margins.cvar)(e.errors.astype(dtype), weights, at)
    mean = weights @ e.deviations * (method == "cantelli")
    spread = e.variability if method == "published" else weights @ (e.deviations - mean) ** 2
    moment = margins.moment_tail if tail else margins.moment_margin
    return moment(sum(e.terms) + mean, spread, at, method == "cantelli")


def _scores(e: Evidence, unseen: jax.Array) -> jax.Array:
    """What the quantile is taken of: the errors, unless the predictor may have seen these tasks.

    Then it is TV(predictor, barycenter) + T (n + 1)/(n - 1), which bounds e for any predictor.
    """
    if not e.seen:
        return e.errors
    several = unseen < 1 - 1e-9
    growth = (1 + unseen) / jnp.where(several, 1 - unseen, 1)
    return jnp.where(several, e.predictor_to_source + growth * e.deviations, 1.0)


def _with_confidence(
    e: Evidence, at: jax.Array, risk: jax.Array, method: str, tail: bool, dtype: Any
) -> jax.Array:
    """A tolerance limit: a number that few enough of the n errors exceed, by the binomial law.

    Every sound method gives such a number when it is applied to the sample at a lower level.

    If the predictor has seen the tasks, their errors are not independent. But the distances from
    any one task j to the other n - 1 are, and TV(Qⱼ, Qᵢ) ≤ min(eⱼ + eᵢ, Tⱼ + Tᵢ). With the risk
    shared among the n choices of j, a new error is at most eⱼ above the limit of those distances.
    """
    weights = e.weights / e.weights.sum()
    size = 1 / (weights**2).sum()
    n = jax.lax.stop_gradient(size)
    draws, risk = (n - 1, risk / n) if e.seen else (n, risk)
    scores, extra, none = e.errors, jnp.zeros(()), jnp.zeros(())
    if e.seen:
        j = jnp.where(weights > 0, e.errors + e.deviations, jnp.inf).argmin()
        scores = e.errors[j] + jnp.minimum(e.errors[j] + e.errors, e.deviations[j] + e.deviations)
        extra = 2 * (e.errors if method == "cvar" else e.deviations)[j]
    scores = _rounded(scores, dtype)
    if tail:
        if method == "quantile":
            share = margins.quantile_tail(scores, weights, none, at)
        else:
            share = _among_these(e, at - extra, method, True, dtype)
        count = jnp.floor(n * share + 1e-6)
        return jnp.where(at >= 1, 0, margins.confident_level(draws, count, risk))
    count = margins.confident_count(draws, len(weights), at, risk)
    if method == "quantile":
        value = margins.quantile(scores, weights, none, jnp.maximum(count, 0) / n)
    else:  # These leave strictly less than their level above the margin.
        level = jnp.clip((jnp.maximum(count, 0) + 1) / size, max=1 - 1e-12)
        value = extra + _among_these(e, level, method, False, dtype)
    return jnp.where(count >= 0, value, 1.0)


def _rounded(scores: jax.Array, dtype: Any) -> jax.Array:
    """Scores as the caller will see them, so that one does not exceed itself as a margin."""
    info = jnp.finfo(dtype)
    return jax.lax.reduce_precision(scores, info.nexp, info.nmant).astype(dtype)
