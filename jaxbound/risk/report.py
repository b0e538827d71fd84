"""What `estimate_risk` returns."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import Result, Status, choose, is_concrete, poison, result, static, table
from jaxbound.core.status import INVALID
from jaxbound.risk.concentration import DEVIATIONS
from jaxbound.risk.diagnostics import Diagnostics, status_note
from jaxbound.risk.inputs import SIDES, Rows, Scale, read_settings
from jaxbound.risk.interval import TargetRisk, certify

_SHOWN_BUDGETS = (0.0, 0.05, 0.2)


@result
class RiskReport(Result):
    """Estimates of the target risk from fitted weights and a fitted loss model.

    `lower` and `upper` are asymptotic: they suppose that the product of the two models' errors is
    small beside the standard error. For a guarantee, call `interval`.

    Attributes:
        estimate: The augmented (doubly robust) estimate, within the loss range.
        stderr: Its standard error, which allows for groups.
        lower: The lower end of the asymptotic interval.
        upper: Its upper end.
        unweighted: The mean loss on the source.
        importance_weighted: The mean of ŵ ℓ.
        self_normalized: Σ ŵ ℓ / Σ ŵ.
        weights: ŵ on each source row, from the model that did not see it. With `cross_fit=False`
            that holds only for the half that was held out.
        target_weights: Likewise on each target row.
        held_out: The rows, weights and predictions behind `interval`.
        loss_range: The least and the greatest possible loss.
        delta: The probability that an interval misses.
        nonlinear: Whether the models behind the estimates have nonlinear terms.
        diagnostics: The effective sample size and other checks.
        status: See `Status`. `SHIFT_MISSED`, which comes with `RATIO_ERROR_REFUTED`, means that
            `weights` plainly miss part of the shift. That biases the two weighted estimates, and
            leaves `estimate` right only if the loss model is.
        notes: How the rows were used.
    """

    estimate: jax.Array
    stderr: jax.Array
    lower: jax.Array
    upper: jax.Array
    unweighted: jax.Array
    importance_weighted: jax.Array
    self_normalized: jax.Array
    weights: jax.Array
    target_weights: jax.Array
    held_out: Rows
    loss_range: Scale
    delta: jax.Array
    nonlinear: jax.Array
    diagnostics: Diagnostics
    status: jax.Array
    notes: tuple[str, ...] = static()

    def interval(
        self, ratio_error: Any, *, method: str = "betting", side: str = "both"
    ) -> TargetRisk:
        """The finite-sample interval, if the fitted ratio is within `ratio_error` of the truth.

        It is `target_risk` on half of each sample, with models fitted to the other half. With
        groups it takes one random row from each held-out group, so that rows are independent; the
        risk and the ratio are then those of a random row from a random group.

        Args:
            ratio_error: A bound on ‖ŵ − w‖. Use `jax.vmap` for several.
            method: As in `target_risk`.
            side: As in `target_risk`.
        """
        choose("method", method, ("betting", *DEVIATIONS))
        choose("side", side, SIDES)
        (ratio_error,), status = read_settings(ratio_error=ratio_error)
        kept = INVALID | Status.SHIFT_VIOLATED | Status.SHIFT_MISSED | Status.POOR_OVERLAP
        status |= self.status & kept
        settings = (ratio_error, self.delta, None, None, status, method, side)
        return certify(self.held_out, self.loss_range, *settings)

    def max_ratio_error(
        self, level: Any, *, method: str = "betting", side: str = "both"
    ) -> jax.Array:
        """The largest `ratio_error` at which `interval` keeps the risk at or below `level`.

        It is −inf if even exact weights do not, and inf if no loss can exceed `level`. It is found
        by bisection, and has no gradient.

        Args:
            level: The highest acceptable risk.
            method: As in `interval`.
            side: As in `interval`. "upper" spends all of δ on this question, and allows more.
        """
        choose("side", side, ("both", "upper"))
        (level,), status = read_settings(level=level)
        return _largest_budget(dataclasses.replace(self, notes=()), level, status, method, side)

    def __str__(self) -> str:
        rows: list[tuple[Any, ...]] = [
            ("estimate (augmented)", self.estimate),
            ("standard error", self.stderr),
            ("importance-weighted", self.importance_weighted),
            ("self-normalised", self.self_normalized),
            ("unweighted", self.unweighted),
            ("delta", self.delta),
            ("asymptotic interval", self.lower, self.upper),
        ]
        for budget in _SHOWN_BUDGETS if jnp.ndim(self.estimate) == 0 else ():
            ends = self.interval(budget)
            label = f"finite-sample, if ratio_error ≤ {budget:g}"
            refuted = is_concrete(ends.status) and ends.status & Status.RATIO_ERROR_REFUTED
            rows.append((label, "refuted") if refuted else (label, ends.lower, ends.upper))
        rows += [("nonlinear models", self.nonlinear), *self.diagnostics.rows()]
        return table("Target risk under covariate shift", rows, [*self.notes, *status_note(self)])


@partial(jax.jit, static_argnames=("method", "side"))
def _largest_budget(
    report: RiskReport, level: Any, status: Any, method: str, side: str
) -> jax.Array:
    def halve(bracket: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Tries zero first, then the middle of a bracket on ρ / (1 + ρ)."""
        middle = jnp.where(first, 0, jnp.mean(bracket))
        holds = report.interval(middle / (1 - middle), method=method, side=side).upper <= level
        return bracket.at[jnp.where(holds, 0, 1)].set(middle), holds

    (low, _), held = jax.lax.scan(halve, jnp.array([0.0, 1.0]), jnp.arange(23) == 0)
    budget = jnp.select(
        [level >= report.loss_range.high, held[0]], [jnp.inf, low / (1 - low)], -jnp.inf
    )
    return poison(budget, status | report.status)
