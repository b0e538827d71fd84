"""The target risk with a finite-sample interval."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import Result, Status, choose, flag, poison, result, static, table
from jaxbound.risk.betting import betting_end
from jaxbound.risk.concentration import DEVIATIONS, Terms, concentration_end
from jaxbound.risk.diagnostics import Diagnostics, diagnose, status_note, visible_ratio_error
from jaxbound.risk.estimators import estimate_from
from jaxbound.risk.inputs import (
    SIDES,
    UNIT_RANGE,
    Rows,
    Scale,
    aligned,
    read_rows,
    read_scale,
    read_settings,
)
from jaxbound.risk.threshold import best_on_grid

_THRESHOLDS = 12
_ASSUMPTIONS = (
    "Assumes covariate shift, independent rows, weights within ratio_error of the true ratio, and\n"
    "that no model or threshold passed in was tuned on these rows."
)
_UNUSED_PREDICTIONS = "The interval ignores the predictions: betting needs target_weights for them."


@result
class TargetRisk(Result):
    """An estimate of the target risk, and an interval that holds with probability 1 − δ.

    Attributes:
        estimate: The augmented estimate if there are predictions, else the importance-weighted.
        lower: The lower end, within the loss range.
        upper: The upper end, within the loss range.
        unclipped_lower: `estimate` less the lower terms. It keeps its gradient outside the range.
        unclipped_upper: `estimate` plus the upper terms. Train on this one.
        terms: For "lower" and "upper", the named terms between the estimate and that end.
        tau: The threshold that was used; infinite for none.
        ratio_error: The budget that was used. If the weights are visibly further off than the one
            given, the status has `RATIO_ERROR_REFUTED`, and this is raised to what is visible or
            the interval is the whole range. The true error may be larger still.
        delta: The probability that the interval misses.
        diagnostics: The effective sample size and other checks.
        status: See `Status`.
        method: "betting", "bernstein" or "hoeffding".
        notes: The assumptions.
    """

    estimate: jax.Array
    lower: jax.Array
    upper: jax.Array
    unclipped_lower: jax.Array
    unclipped_upper: jax.Array
    terms: dict[str, Terms]
    tau: jax.Array
    ratio_error: jax.Array
    delta: jax.Array
    diagnostics: Diagnostics
    status: jax.Array
    method: str = static()
    notes: tuple[str, ...] = static()

    def __str__(self) -> str:
        ends = list(self.terms)
        rows: list[tuple[Any, ...]] = [
            ("estimate", self.estimate),
            ("", *ends),
            ("interval", *(getattr(self, end) for end in ends)),
            *(
                (f"  {name.replace('_', ' ')}", *(self.terms[end][name] for end in ends))
                for name in self.terms[ends[0]]
            ),
            ("delta", self.delta),
            ("tau", self.tau),
            ("ratio_error", self.ratio_error),
            *self.diagnostics.rows(),
        ]
        notes = [*self.notes, *status_note(self)]
        return table(f"Target risk, with a finite-sample {self.method} interval", rows, notes)


def target_risk(
    losses: Any,
    weights: Any,
    *,
    ratio_error: Any,
    delta: Any = 0.05,
    tau: Any = None,
    method: str = "betting",
    source_predictions: Any = None,
    target_predictions: Any = None,
    target_weights: Any = None,
    key: Any = None,
    side: str = "both",
    loss_range: Any = UNIT_RANGE,
    target_losses: Any = None,
) -> TargetRisk:
    """The target risk R = E[w ℓ] under covariate shift, with a finite-sample interval.

    The interval holds with probability at least 1 − δ if the rows are independent draws, the
    outcome given the features is the same in both populations, ‖ŵ − w‖ ≤ `ratio_error`, and the
    predictor, the weight function, the loss model and `tau` were all fixed without these rows.
    Truncation bias is always included, and row order is irrelevant. The ends are differentiable in
    the losses, the weights, the predictions and `tau`.

    Args:
        losses: The loss on each source row, shape (n,).
        weights: The ratio ŵ of target to source density on each source row, shape (n,), from
            `density_ratio` or any other tool. Do not normalise or clip it.
        ratio_error: Your bound on ‖ŵ − w‖, the root-mean-square error of the weights over the
            source population; 0 for known weights. Data cannot certify it, so it has no default.
        delta: The probability that the interval misses.
        tau: Weights are truncated to min(ŵ, τ). `None` means no truncation for betting. For the
            other methods it means the best of 12 fixed thresholds, paid for with δ/12.
        method: "betting" (the narrowest), "bernstein" or "hoeffding".
        source_predictions: A model's predicted loss m̂ on each source row, shape (n,). With
            `target_predictions` it gives the augmented estimator.
        target_predictions: m̂ on each target row, shape (M,).
        target_weights: ŵ on each target row, shape (M,). Betting needs them to use predictions in
            its interval. They also sharpen the diagnostics.
        key: Optional and without effect, since no method draws random numbers.
        side: "both", or "upper" or "lower" to spend all of δ on one end.
        loss_range: The least and the greatest loss that is possible, not merely observed.
        target_losses: The losses of any number of randomly chosen target rows. They are used only
            to test covariate shift.

    Returns:
        A `TargetRisk`.
    """
    choose("method", method, ("betting", *DEVIATIONS))
    choose("side", side, SIDES)
    if (source_predictions is None) != (target_predictions is None):
        raise ValueError("Pass both source_predictions and target_predictions, or neither.")
    scale, scale_status = read_scale(loss_range)
    given = Rows(losses, weights, source_predictions, target_predictions, target_weights)
    rows, rows_status = read_rows(given, scale)
    if method == "bernstein" and any(len(column) < 2 for column in jax.tree.leaves(rows)):
        raise ValueError("method='bernstein' needs at least 2 rows in each sample, for a variance.")
    (target_losses,) = aligned(target_losses=target_losses)
    (ratio_error, delta), status = read_settings(ratio_error=ratio_error, delta=delta)
    status |= scale_status | rows_status | scale.check(target_losses=target_losses)
    if tau is not None:
        (tau,), tau_status = read_settings(tau=tau)
        status |= tau_status
    return certify(rows, scale, ratio_error, delta, tau, target_losses, status, method, side)


@partial(jax.jit, static_argnames=("method", "side"))
def certify(
    rows: Rows,
    scale: Scale,
    ratio_error: Any,
    delta: Any,
    tau: Any,
    target_losses: Any,
    status: Any,
    method: str,
    side: str,
) -> TargetRisk:
    """`target_risk` on input that has been checked."""
    # On the way in as well as out, so that a clipped end cannot hide the NaN from the gradient.
    rows, ratio_error, tau = poison((rows, ratio_error, tau), status)
    rows = rows.map_losses(scale.to_unit)
    visible = visible_ratio_error(rows)
    refuted = visible > ratio_error
    ratio_error = jnp.where(refuted, visible, ratio_error)
    tau, estimate, ends = _bound(rows, tau, ratio_error, delta, method, side)
    terms = {name: end[1] for name, end in ends.items()}

    lower = ends["lower"][0] if "lower" in ends else 0.0
    upper = ends["upper"][0] if "upper" in ends else 1.0
    # Ends that cross, or weights that are off by more than their own mean, say nothing.
    lost = (refuted & (visible > 1)) | ((lower > upper) & (side == "both"))
    refuted |= lost
    # An end never passes the estimate, which a run of large weights can push beyond a bet.
    if "lower" in ends:
        lower = jnp.minimum(lower, estimate - terms["lower"]["ratio_error"])
    if "upper" in ends:
        upper = jnp.maximum(upper, estimate + terms["upper"]["ratio_error"])

    def bias(end: str) -> Any:
        return terms[end]["truncation"] + terms[end]["ratio_error"] if end in terms else 1

    diagnostics, warnings = diagnose(
        rows,
        scale,
        tau=tau,
        delta=delta,
        target_losses=target_losses,
        believed=(estimate - bias("lower"), estimate + bias("upper")),
        stderr=_standard_error(rows, tau),
    )
    lower, upper = (
        scale.from_unit(jnp.where(lost, 0, lower)),
        scale.from_unit(jnp.where(lost, 1, upper)),
    )
    ignored = rows.source_predictions is not None and rows.target_weights is None
    report = TargetRisk(
        estimate=scale.from_unit(estimate),
        lower=jnp.clip(lower, *scale),
        upper=jnp.clip(upper, *scale),
        unclipped_lower=lower,
        unclipped_upper=upper,
        terms=jax.tree.map(lambda term: term * scale.span, terms),
        tau=tau,
        ratio_error=ratio_error,
        delta=delta,
        diagnostics=diagnostics,
        status=status | warnings | flag(refuted, Status.RATIO_ERROR_REFUTED),
        method=method,
        notes=(_ASSUMPTIONS, *[_UNUSED_PREDICTIONS] * (ignored and method == "betting")),
    )
    return poison(report, status)


def _bound(
    rows: Rows, tau: Any, ratio_error: Any, delta: Any, method: str, side: str
) -> tuple[jax.Array, jax.Array, dict[str, tuple[jax.Array, Terms]]]:
    """The threshold, the estimate, and each end with its terms, for losses in [0, 1]."""
    ends = SIDES[side]
    budget = {"ratio_error": ratio_error, "delta": delta / len(ends)}
    if method == "betting":
        tau = jnp.asarray(jnp.inf, float) if tau is None else tau
        budget |= {"estimate": estimate_from(rows, tau), "tau": tau}
        return tau, budget["estimate"], {end: betting_end(rows, end, **budget) for end in ends}

    n = len(rows.losses)
    budget |= {"method": method, "n": n, "thresholds": _THRESHOLDS if tau is None else 1}
    if tau is None:
        tau = best_on_grid(rows, jnp.geomspace(1, 2 * n**0.5, _THRESHOLDS), side, budget)[0]
    budget |= {"estimate": estimate_from(rows, tau), "tau": tau}
    return tau, budget["estimate"], {end: concentration_end(rows, end, **budget) for end in ends}


def _standard_error(rows: Rows, tau: Any) -> jax.Array:
    truncated = jnp.minimum(rows.weights, tau)
    if rows.source_predictions is None:
        parts = [truncated * rows.losses]
    else:
        parts = [truncated * (rows.losses - rows.source_predictions), rows.target_predictions]
    return jnp.sqrt(sum(jnp.var(part) / len(part) for part in parts))
