"""Point estimates of the target risk, and their exact errors where the truth is known.

Notation: ℓ is the loss, w the density ratio of target to source, ŵ the weights in use,
w̃ = min(ŵ, τ), m(x) = E[ℓ | x] and m̂ its prediction. These are plain formulas: they check
shapes and leave values alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import as_floats, is_concrete
from jaxbound.core.gradients import safe_sqrt
from jaxbound.risk.inputs import Rows, aligned


def importance_weighted(losses: Any, weights: Any, *, tau: Any = jnp.inf) -> jax.Array:
    """The mean of w̃ ℓ over source rows. It is unbiased for exact, untruncated weights.

    Args:
        losses: Shape (n,).
        weights: Shape (n,).
        tau: The weights are truncated here.
    """
    return _weighted(*aligned(losses=losses, weights=weights), _threshold(tau))


def _threshold(tau: Any) -> Any:
    return as_floats("tau", tau, ndim=0)


@jax.jit
def _weighted(losses: jax.Array, weights: jax.Array, tau: Any) -> jax.Array:
    return jnp.mean(jnp.minimum(weights, tau) * losses)


def self_normalized(losses: Any, weights: Any, *, tau: Any = jnp.inf) -> jax.Array:
    """Σ w̃ ℓ / Σ w̃. It ignores the scale of the weights, and has a bias of order 1/n.

    Args:
        losses: Shape (n,).
        weights: Shape (n,).
        tau: The weights are truncated here.
    """
    with np.errstate(all="ignore"):
        rows, limit = aligned(losses=losses, weights=weights), _threshold(tau)
        if isinstance(rows[1], np.ndarray) and is_concrete(tau):  # Their scale may not fit float32.
            wide = np.minimum(np.asarray(weights, float), tau)
            wide = np.where(np.isnan(rows[1]), np.nan, wide / wide.max())
            return _normalized(rows[0], wide, np.inf)
    return _normalized(*rows, limit)


@jax.jit
def _normalized(losses: jax.Array, weights: jax.Array, tau: Any) -> jax.Array:
    return _weighted(losses, weights, tau) / jnp.mean(jnp.minimum(weights, tau))


def augmented(
    losses: Any,
    weights: Any,
    source_predictions: Any,
    target_predictions: Any,
    *,
    tau: Any = jnp.inf,
) -> jax.Array:
    """The doubly robust estimate: mean m̂ on the target, plus mean w̃ (ℓ − m̂) on the source.

    It is unbiased if either the truncated weights or the predictions are exact.

    Args:
        losses: Shape (n,).
        weights: Shape (n,).
        source_predictions: m̂ on the source rows, shape (n,).
        target_predictions: m̂ on the target rows, shape (M,).
        tau: The weights are truncated here.
    """
    source = aligned(losses=losses, weights=weights, source_predictions=source_predictions)
    rows = Rows(*source, *aligned(target_predictions=target_predictions))
    return _augmented(rows, _threshold(tau))


@jax.jit
def _augmented(rows: Rows, tau: Any) -> jax.Array:
    residuals = rows.losses - rows.source_predictions
    return jnp.mean(rows.target_predictions) + _weighted(residuals, rows.weights, tau)


def estimate_from(rows: Rows, tau: Any) -> jax.Array:
    """The augmented estimate if `rows` has predictions, else the importance-weighted one."""
    if rows.source_predictions is None:
        return importance_weighted(rows.losses, rows.weights, tau=tau)
    return augmented(*rows[:4], tau=tau)


class Population(NamedTuple):
    """A simulation's source population, as N points that stand for it.

    Attributes:
        ratio: The true ratio w at each point.
        conditional_loss: The true m at each point.
        weights: The weight function in use, ŵ, at each point.
        predictions: The loss model m̂ at each point, if there is one.
        mass: The source probability of each point, as from a quadrature rule. Equal by default,
            for a large sample.
    """

    ratio: Any
    conditional_loss: Any
    weights: Any
    predictions: Any = None
    mass: Any = None


class ErrorTerms(NamedTuple):
    """Why an estimate misses the target risk. Expectations are over the source.

    estimate − risk = fluctuation + product_remainder, and
    product_remainder = ratio_error + clipping_bias. Without a loss model, m̂ = 0.

    Attributes:
        risk: E[w m].
        fluctuation: The estimate less its expectation.
        ratio_error: E[(ŵ − w)(m − m̂)].
        clipping_bias: −E[(ŵ − τ)₊ (m − m̂)].
        product_remainder: E[(w̃ − w)(m − m̂)].
        remainder_bound: ‖w̃ − w‖ ‖m̂ − m‖, which bounds the remainder by Cauchy–Schwarz.
    """

    risk: jax.Array
    fluctuation: jax.Array
    ratio_error: jax.Array
    clipping_bias: jax.Array
    product_remainder: jax.Array
    remainder_bound: jax.Array


def error_terms(estimate: Any, population: Population, *, tau: Any = jnp.inf) -> ErrorTerms:
    """Splits the error of an estimate exactly, given the true ratio and conditional loss.

    Args:
        estimate: From `augmented` if `population` has predictions, else `importance_weighted`.
        population: The true and the fitted functions on the source population.
        tau: The threshold that the estimate used.
    """
    points = Population(*aligned(**population._asdict()))
    return _error_terms(as_floats("estimate", estimate, ndim=0), points, tau)


@jax.jit
def _error_terms(estimate: jax.Array, points: Population, tau: Any) -> ErrorTerms:
    def expect(values: Any) -> jax.Array:
        return jnp.average(values, weights=points.mass)

    truncated = jnp.minimum(points.weights, tau)
    model_error = points.conditional_loss - (
        0 if points.predictions is None else points.predictions
    )
    risk = expect(points.ratio * points.conditional_loss)
    remainder = expect((truncated - points.ratio) * model_error)
    squared_bound = expect((truncated - points.ratio) ** 2) * expect(model_error**2)
    return ErrorTerms(
        risk=risk,
        fluctuation=estimate - risk - remainder,
        ratio_error=expect((points.weights - points.ratio) * model_error),
        clipping_bias=expect((truncated - points.weights) * model_error),
        product_remainder=remainder,
        remainder_bound=safe_sqrt(squared_bound),
    )


def oracle_radius(
    population: Population, *, tau: Any, n: int, target_n: int, delta: Any = 0.05
) -> jax.Array:
    """The tutorial's bound on the augmented estimate's error, given the true norms.

    With probability 1 − δ the error is at most ‖w̃ − w‖ ‖m̂ − m‖ + √(L/2M) + τ √(2L/n), where
    L = log(4/δ). Real data do not reveal the norms; `target_risk` bounds them instead.

    Args:
        population: The true and the fitted functions, with losses in [0, 1].
        tau: The truncation threshold.
        n: The number of source rows.
        target_n: The number of target rows, M.
        delta: The probability that the bound fails.
    """
    points = Population(*aligned(**population._asdict()))
    return _radius(points, tau, as_floats("n", n), as_floats("target_n", target_n), delta)


@jax.jit
def _radius(points: Population, tau: Any, n: Any, target_n: Any, delta: Any) -> jax.Array:
    level = jnp.log(4 / delta)
    remainder = _error_terms(0.0, points, tau).remainder_bound
    return remainder + jnp.sqrt(level / (2 * target_n)) + tau * jnp.sqrt(2 * level / n)
