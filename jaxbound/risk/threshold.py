"""Choosing where to truncate the weights."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxbound.core import Result, choose, poison, result, static, table
from jaxbound.optimize.loop import descend
from jaxbound.risk.concentration import DEVIATIONS, Terms, concentration_terms
from jaxbound.risk.estimators import importance_weighted
from jaxbound.risk.inputs import (
    SIDES,
    UNIT_RANGE,
    Rows,
    Scale,
    read_rows,
    read_scale,
    read_settings,
)

_CURVE_POINTS = 40
_STEPS = 18


@result
class Threshold(Result):
    """A truncation threshold, and the terms of the bound around it.

    Attributes:
        tau: The threshold. Pass it to `target_risk` on other rows.
        bound: The forecast sum of the terms at `tau`, which for two sides is the interval's width.
            It leaves out the target sample's term, which does not depend on `tau`.
        taus: A grid of thresholds.
        terms: Each term at each of `taus`.
        status: See `Status`.
        method: "bernstein" or "hoeffding".
    """

    tau: jax.Array
    bound: jax.Array
    taus: jax.Array
    terms: Terms
    status: jax.Array
    method: str = static()

    def __str__(self) -> str:
        return table(
            f"Truncation threshold for the {self.method} bound",
            [("tau", self.tau), ("forecast sum of terms", self.bound)],
            ["The guarantee holds when tau is used on rows other than these."],
        )


def select_threshold(
    losses: Any,
    weights: Any,
    *,
    ratio_error: Any,
    n: Any,
    delta: Any = 0.05,
    method: str = "bernstein",
    source_predictions: Any = None,
    side: str = "both",
    loss_range: Any = UNIT_RANGE,
) -> Threshold:
    """The τ that makes `target_risk` tightest on n other rows, by descent in log τ.

    A larger τ loses less weight, but widens the range of the weighted losses. For Hoeffding the
    width is E(ŵ − τ)₊ + cτ plus a constant, so τ is the (1 − c)-quantile of the weights.

    The guarantee survives only if these tuning rows are not the evaluation rows. With no rows to
    spare, call `target_risk` with `tau=None`, which pays for its choice out of δ.

    Args:
        losses: The loss on each tuning row from the source.
        weights: ŵ on each tuning row.
        ratio_error: As in `target_risk`.
        n: The number of evaluation rows.
        delta: As in `target_risk`.
        method: "bernstein" or "hoeffding". Betting needs no truncation.
        source_predictions: m̂ on each tuning row, for the augmented estimator.
        side: "both" minimises the width. "upper" or "lower" makes that end tightest.
        loss_range: The least and the greatest loss that is possible.

    Returns:
        A `Threshold`.
    """
    choose("method", method, DEVIATIONS)
    choose("side", side, SIDES)
    scale, scale_status = read_scale(loss_range)
    rows, rows_status = read_rows(Rows(losses, weights, source_predictions), scale)
    if len(rows.losses) < 2:
        raise ValueError("losses needs at least 2 tuning rows.")
    settings, status = read_settings(ratio_error=ratio_error, n=n, delta=delta)
    return _select(rows, scale, *settings, status | scale_status | rows_status, method, side)


@partial(jax.jit, static_argnames=("method", "side"))
def _select(
    rows: Rows,
    scale: Scale,
    ratio_error: Any,
    n: Any,
    delta: Any,
    status: Any,
    method: str,
    side: str,
) -> Threshold:
    rows = rows.map_losses(scale.to_unit)
    delta = delta / len(SIDES[side])
    budget = {"method": method, "ratio_error": ratio_error, "delta": delta, "n": n}
    taus = jnp.geomspace(0.25, 2 * jnp.sqrt(n), _CURVE_POINTS)
    start, curve = best_on_grid(rows, taus, side, budget)

    # The bound has a kink at every weight, so follow the gradient's sign in shrinking steps.
    # They begin at the grid's spacing, or longer if the minimum may lie beyond its end.
    first = jnp.where((taus[0] < start) & (start < taus[-1]), jnp.log(taus[1] / taus[0]), 1.25)
    optimizer = optax.sign_sgd(lambda step: first * 0.6**step)

    def loss(log_tau: jax.Array, _: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _looseness(rows, jnp.exp(log_tau), side, budget)[0], log_tau

    path = descend(loss, jnp.log(start), optimizer, _STEPS)
    tau = jax.lax.stop_gradient(jnp.exp(path.terms[jnp.argmin(path.losses)]))

    def shown(terms: Terms) -> Terms:
        terms = terms | {"truncation": jnp.maximum(terms["truncation"], 0)}
        return {name: term * scale.span for name, term in terms.items()}

    bound = jnp.asarray(sum(shown(_looseness(rows, tau, side, budget)[1]).values()))
    return poison(Threshold(tau, bound, taus, shown(curve), jnp.asarray(status), method), status)


def best_on_grid(
    rows: Rows, taus: jax.Array, side: str, budget: dict[str, Any]
) -> tuple[jax.Array, Terms]:
    """The best of `taus`, and the terms at each. `budget` goes to `concentration_terms`."""
    values, terms = jax.lax.map(lambda tau: _looseness(rows, tau, side, budget), taus)
    return taus[jnp.argmin(values)], terms


def _looseness(
    rows: Rows, tau: jax.Array, side: str, budget: dict[str, Any]
) -> tuple[jax.Array, Terms]:
    """The width, or how far out the one end lies up to a constant; and the ends' terms, summed."""
    ends = [concentration_terms(rows, end, tau=tau, **budget) for end in SIDES[side]]
    terms = jax.tree.map(lambda *parts: sum(parts), *ends)
    predicted = 0 if rows.source_predictions is None else rows.source_predictions
    estimate = importance_weighted(rows.losses - predicted, rows.weights, tau=tau)
    return sum(terms.values()) + {"both": 0, "upper": 1, "lower": -1}[side] * estimate, terms
