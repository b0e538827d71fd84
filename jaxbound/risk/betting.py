"""Betting ends, for losses in [0, 1] and weights that need no upper limit.

Without a loss model, w̃ ℓ is non-negative with mean at most R + ρ, so it is bet on directly.

With one, take any g(x) in [0, 1] and r = w̃/ŵ. The target values T = g(X′) and the source values
S = ŵ (r ℓ − g) have E[T] + E[S] ≤ R + ρ ‖r ℓ − g‖. A stake γ on each source row and λ = γ n/M on
each target row give independent wealths, each with expectation at most 1:

    ∏ (1 + γ Sᵢ) exp(−n γ E[S])    and    ∏ (1 + λ (Tⱼ − E[T])).

Their product depends on the two means essentially through their sum. So the samples' variances
add, as if rows were paired, yet no row is paired or dropped and order is irrelevant. Each bet
uses for g the prediction r m̂, capped so that no row can lose more than part of the wealth.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.risk.concentration import Terms, norm_bound, split_delta
from jaxbound.risk.inputs import Rows
from jaxbound.risk.wealth import BETS, break_even, each_bet, mean_lower_bound, stakes

_RISKED = 0.6  # The most that one row can lose, as a share of the wealth.
_DRIFT_SHARE = 0.01  # The share of δ that confines E[T] near the target rows' mean.


def betting_end(
    rows: Rows, end: str, *, estimate: jax.Array, tau: Any, ratio_error: Any, delta: Any
) -> tuple[jax.Array, Terms]:
    """One end, which fails with probability `delta`, and the terms between `estimate` and it.

    The end is not formed from the terms: one huge weight would make that cancel.
    """
    rows = rows.facing(end)
    if rows.source_predictions is None or rows.target_weights is None:
        truncated = jnp.minimum(rows.weights, tau)
        exact = mean_lower_bound(truncated * rows.losses, delta)
        truncation = 1 - jnp.mean(truncated) if end == "upper" else jnp.zeros_like(exact)
        allowance = ratio_error
    else:
        exact, widened = _augmented_bounds(rows, tau, ratio_error, delta)
        truncation = jnp.mean((1 - _kept(rows.target_weights, tau)) * rows.target_predictions)
        allowance = jnp.maximum(exact - widened, 0)
    centre = estimate if end == "lower" else 1 - estimate
    sampling = jnp.maximum(centre - exact, 0) - truncation
    terms = {"sampling": sampling, "truncation": truncation, "ratio_error": allowance}
    return exact - allowance if end == "lower" else 1 - exact + allowance, terms


def _kept(weights: jax.Array, tau: Any) -> jax.Array:
    """r = min(ŵ, τ) / ŵ."""
    return jnp.where(weights > tau, 1 / jnp.maximum(weights / tau, 1), 1)


def _augmented_bounds(rows: Rows, tau: Any, ratio_error: Any, delta: Any) -> jax.Array:
    """The lower bound on the risk, before and after the allowance for `ratio_error`."""
    n, m = len(rows.losses), len(rows.target_predictions)
    delta, delta_norm = split_delta(delta, ratio_error)
    # By Hoeffding, every bet's (mean T − E[T])² is below this, in units of T's range.
    drift = jnp.minimum((jnp.log(2 * BETS / _DRIFT_SHARE) - jnp.log(delta)) / (2 * m), 1)
    source_kept, target_kept = _kept(rows.weights, tau), _kept(rows.target_weights, tau)

    def play(stake: jax.Array) -> tuple[jax.Array, jax.Array]:
        def capped(predictions: jax.Array, weights: jax.Array) -> jax.Array:
            return jnp.minimum(predictions, _RISKED / stake / jnp.maximum(weights, n / m))

        source = capped(source_kept * rows.source_predictions, rows.weights)
        residuals = source_kept * rows.losses - source
        growth = jnp.mean(jnp.log1p(stake * rows.weights * residuals))

        # Fan, Grama and Liu: log(1 + λx) ≥ λx + (λ + log(1 − λ)) x² for x ≥ −1 and λ in [0, 1).
        target = capped(target_kept * rows.target_predictions, rows.target_weights)
        span = jnp.minimum(1, _RISKED * m / (stake * n))
        risked = stake * n / m * span
        cost = -(risked + jnp.log1p(-risked)) * (jnp.var(target) / span**2 + drift)
        anchor = jnp.mean(target) + (growth - cost * m / n) / stake
        return anchor, norm_bound(residuals, n, delta_norm / BETS)

    stake = stakes(n, delta)
    anchor, norm = each_bet(play, stake)
    anchors = jnp.stack([anchor, anchor - ratio_error * norm])
    return jax.vmap(break_even, (0, None, None))(anchors, n * stake, (1 - _DRIFT_SHARE) * delta)
