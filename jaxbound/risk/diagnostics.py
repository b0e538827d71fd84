"""Signs that the weights, the overlap or covariate shift itself cannot be trusted."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

from jaxbound.core import Result, Status, flag, is_concrete, result
from jaxbound.risk.inputs import Rows, Scale
from jaxbound.risk.reach import unreached_rows

_AUC_BINS, _BIN_WIDTH = 512, 0.05  # In log ŵ, centred on 0.
# Weights that miss a shift are refuted too. The second bit says how, and its message stands alone.
MISSED_SHIFT = Status.RATIO_ERROR_REFUTED | Status.SHIFT_MISSED


@result
class Diagnostics:
    """How far the weights can be trusted. These are warnings, not guarantees.

    Attributes:
        effective_sample_size: (Σ ŵ)² / Σ ŵ², before truncation.
        mean_weight: Near 1 for a true ratio whose tail the source rows reach.
        clipped_mass: The mean of (ŵ − τ)₊: the weight that truncation removed.
        domain_auc: The chance that a target row has a larger weight than a source row, to about
            three decimals: 0.5 for no shift, 1 for no overlap. Without target weights, it is the
            value that the source weights imply.
        unreached: The share of target rows whose weight exceeds every source row's, or `None`
            without target weights. `estimate_risk` adds rows outside the source's support.
        labelled_risk: The mean of `target_losses`, or `None` without them.
        shift_p_value: An approximate p-value for covariate shift, from the gap between
            `labelled_risk` and the estimate, or `None` without target losses.
    """

    effective_sample_size: jax.Array
    mean_weight: jax.Array
    clipped_mass: jax.Array
    domain_auc: jax.Array
    unreached: jax.Array | None
    labelled_risk: jax.Array | None = None
    shift_p_value: jax.Array | None = None

    def rows(self) -> list[tuple[str, Any]]:
        """The diagnostics that exist, as labelled rows of a report."""
        labelled = {
            "effective sample size": self.effective_sample_size,
            "mean weight": self.mean_weight,
            "clipped mass": self.clipped_mass,
            "domain AUC": self.domain_auc,
            "target share unreached": self.unreached,
            "risk on labelled target rows": self.labelled_risk,
            "p-value of covariate shift": self.shift_p_value,
        }
        return [(label, value) for label, value in labelled.items() if value is not None]


def status_note(report: Result) -> list[str]:
    """The last line of a report, unless it is being traced."""
    return [f"Status: {report.message}."] if is_concrete(report.status) else []


def diagnose(
    rows: Rows,
    scale: Scale,
    *,
    tau: Any,
    delta: Any,
    target_losses: jax.Array | None,
    believed: tuple[Any, Any],
    stderr: Any,
    outside: jax.Array | bool = False,
) -> tuple[Diagnostics, jax.Array]:
    """The diagnostics, and the status that they call for.

    Args:
        rows: With losses in [0, 1].
        scale: The loss range.
        tau: The truncation threshold.
        delta: The p-value below which covariate shift is rejected.
        target_losses: Losses of randomly chosen target rows, on the user's scale.
        believed: The least and the greatest risk in [0, 1] that the estimate's biases allow.
        stderr: The estimate's standard error, on the same scale.
        outside: Which target rows lie outside the source's support, if the features are known.
    """
    weights, n = rows.weights, len(rows.weights)
    largest = jnp.max(weights)
    relative = weights / jnp.where(largest > 0, largest, 1)
    effective = jnp.sum(relative) ** 2 / jnp.maximum(jnp.sum(relative**2), 1)
    mean = jnp.mean(weights)
    poor = (effective < max(0.03 * n, min(20, 0.2 * n))) | (abs(1 - mean) > 0.15 + 2 / n**0.5)
    unreached = None
    if rows.target_weights is not None:
        unreached = jnp.mean(unreached_rows(rows, outside), dtype=weights.dtype)
        poor |= unreached > 0.03 + min(40 / n, 0.3) + 2 / len(rows.target_weights)
    status = flag(poor, Status.POOR_OVERLAP)

    labelled_risk = p_value = None
    if target_losses is not None:
        labelled_risk = jnp.mean(target_losses)
        p_value = _shift_p_value(
            rows.losses, relative, scale.to_unit(target_losses), believed, stderr
        )
        status |= flag(p_value < delta, Status.SHIFT_VIOLATED)
    clipped = jnp.mean(weights - jnp.minimum(weights, tau))
    auc = _domain_auc(weights, rows.target_weights)
    return Diagnostics(effective, mean, clipped, auc, unreached, labelled_risk, p_value), status


def visible_ratio_error(rows: Rows) -> jax.Array:
    """A value that ‖ŵ − w‖ exceeds beyond reasonable doubt. It is zero for true ratios.

    A true ratio has E[w f] = E_Q[f], and for f in [0, 1], ŵ misses that by at most ‖ŵ − w‖. One f
    is constant, one sees weights of the wrong scale, and one sees an inverted ratio.
    A mean weight below 1 proves nothing, since the tail may be unsampled.
    """
    n = len(rows.weights)
    bounded = jnp.minimum(rows.weights, n)
    gap = jnp.mean(bounded) - 1 - 5 * jnp.sqrt((jnp.var(bounded) + 1) / n)
    # By Markov's inequality, a true ratio's largest of n values is hardly ever above 10⁴ n.
    gap = jnp.maximum(gap, (jnp.max(rows.weights) - 1e4 * n) / (1e4 * n) ** 0.5)
    if rows.target_weights is not None:
        noise = 2.5 * (1 / n + 1 / len(rows.target_weights)) ** 0.5
        for f in (lambda w: 1 / jnp.maximum(w, 1), lambda w: jnp.clip(2.5 - 2 * w, 0, 1)):
            source = jnp.mean(bounded * f(bounded))
            gap = jnp.maximum(gap, jnp.abs(source - jnp.mean(f(rows.target_weights))) - noise)
    return jnp.maximum(gap, 0)


def _domain_auc(weights: jax.Array, target_weights: jax.Array | None) -> jax.Array:
    """The area under the ROC curve from histograms of log ŵ, which spares a sort."""

    def counts(values: jax.Array) -> jax.Array:
        bins = jnp.clip(jnp.log(values) / _BIN_WIDTH + _AUC_BINS / 2, 0, _AUC_BINS - 1)
        return jnp.bincount(bins.astype(jnp.int32), length=_AUC_BINS).astype(values.dtype)

    source = counts(weights)
    if target_weights is None:
        target = source * np.exp(_BIN_WIDTH * np.arange(_AUC_BINS, dtype=source.dtype))
    else:
        target = counts(target_weights)
    return jnp.average(jnp.cumsum(source) - source / 2, weights=target) / len(weights)


def _shift_p_value(
    losses: jax.Array,
    weights: jax.Array,
    labelled: jax.Array,
    believed: tuple[Any, Any],
    stderr: Any,
) -> jax.Array:
    """A two-sided normal test that the labelled rows' mean loss lies in the believed range."""
    share = weights / jnp.maximum(jnp.sum(weights), 1)
    # A few labels can all agree by chance, so their own variance is not enough.
    expected_variance = jnp.sum(share * (losses - jnp.sum(share * losses)) ** 2)
    variance = jnp.maximum(jnp.var(labelled), expected_variance) / len(labelled)
    mean = jnp.mean(labelled)
    gap = jnp.abs(mean - jnp.clip(mean, jnp.minimum(*believed), jnp.maximum(*believed)))
    return 2 * ndtr(-gap / jnp.sqrt(variance + stderr**2 + 1e-12))
