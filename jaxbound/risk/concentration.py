"""Hoeffding and empirical Bernstein ends, for losses in [0, 1] and truncated weights.

With w̃ = min(ŵ, τ) and ρ ≥ ‖ŵ − w‖, the risk R obeys

    R ≥ E[w̃ ℓ] − ρ                                          without a loss model,
    R ≥ E_Q[m̂] + E[w̃ (ℓ − m̂ + 1)] − 1 − ρ (1 + ‖ℓ − m̂‖)    with one.

Both follow from E[(w̃ − w) u] ≤ ρ ‖u‖ for u ≥ 0, and E[w] = 1. The second is the augmented
estimator less the truncation bias 1 − E[w̃]. Its source variable spans 2τ, as w̃ (ℓ − m̂) alone
does, so the truncation bias is certified without a share of δ. Upper ends apply these to 1 − ℓ.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.risk.inputs import Rows

Terms = dict[str, jax.Array]


def hoeffding(values: jax.Array, span: Any, n: Any, delta: Any) -> jax.Array:
    """A one-sided deviation of the mean of n draws: span √(log(1/δ) / 2n)."""
    return span * jnp.sqrt(-jnp.log(delta) / (2 * n))


def bernstein(values: jax.Array, span: Any, n: Any, delta: Any) -> jax.Array:
    """Maurer and Pontil's deviation: √(2 V L / n) + 7 span L / 3(n − 1), with L = log(2/δ)."""
    level = jnp.log(2) - jnp.log(delta)
    variance = jnp.var(values, ddof=1) + 1e-12  # Keeps the gradient finite for constant values.
    return jnp.sqrt(2 * variance * level / n) + 7 * span * level / (3 * (n - 1))


DEVIATIONS = {"hoeffding": hoeffding, "bernstein": bernstein}


def norm_bound(residuals: jax.Array, n: Any, delta: Any) -> jax.Array:
    """An upper confidence bound on √E[r²], for residuals r in [−1, 1].

    A mean of n values in [0, 1] falls below μ − √(2 μ log(1/δ) / n) with probability at most δ.
    Solving for √μ gives the bound.
    """
    slack = -jnp.log(delta) / (2 * n)
    return jnp.minimum(jnp.sqrt(slack) + jnp.sqrt(slack + jnp.mean(residuals**2)), 1)


def split_delta(delta: Any, ratio_error: Any) -> tuple[Any, Any]:
    """δ for sampling, and δ for `norm_bound`, which exact weights multiply by zero."""
    return jnp.where(ratio_error > 0, 0.9, 1.0) * delta, 0.1 * delta


def concentration_terms(
    rows: Rows,
    end: str,
    *,
    method: str,
    tau: Any,
    ratio_error: Any,
    delta: Any,
    n: Any,
    thresholds: int = 1,
) -> Terms:
    """What lies between the estimate and one end, except with probability `delta`.

    Args:
        rows: With losses in [0, 1]. Without target predictions the target term is left out.
        end: "lower" or "upper".
        method: A key of `DEVIATIONS`.
        tau: The truncation threshold.
        ratio_error: ρ.
        delta: The probability that this end fails.
        n: The number of source rows that the bound is for.
        thresholds: How many values of `tau` the bound must hold for at once.
    """
    deviation = DEVIATIONS[method]
    rows = rows.facing(end)
    truncated = jnp.minimum(rows.weights, tau)
    missing = 1 - jnp.mean(truncated)
    if rows.source_predictions is None:
        return {
            "source_sampling": deviation(truncated * rows.losses, tau, n, delta / thresholds),
            "truncation": missing if end == "upper" else jnp.zeros_like(missing),
            "ratio_error": ratio_error,
        }
    delta, delta_norm = split_delta(delta, ratio_error)
    residuals = rows.losses - rows.source_predictions
    source = truncated * (residuals + 1)
    terms = {
        "source_sampling": deviation(source, 2 * tau, n, delta / 2 / thresholds),
        "truncation": missing,
        "ratio_error": ratio_error * (1 + norm_bound(residuals, n, delta_norm)),
    }
    if (target := rows.target_predictions) is not None:
        terms["target_sampling"] = deviation(target, 1, len(target), delta / 2)
    return terms


def concentration_end(
    rows: Rows, end: str, *, estimate: jax.Array, **budget: Any
) -> tuple[jax.Array, Terms]:
    """One end, and the terms between `estimate` and it. `budget` goes to `concentration_terms`."""
    terms = concentration_terms(rows, end, **budget)
    terms["truncation"] = jnp.maximum(terms["truncation"], 0)
    return estimate + (1 if end == "upper" else -1) * sum(terms.values()), terms
