"""Figures for the target risk."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbound.core import NON_NEGATIVE, Status, as_floats
from jaxbound.plot.canvas import axes
from jaxbound.risk import RiskReport, Threshold

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["risk_sensitivity", "threshold_terms", "weights"]


def threshold_terms(threshold: Threshold, *, ax: "Axes | None" = None) -> "Axes":
    """The terms of the bound and their sum against τ, with the selected τ marked.

    Args:
        threshold: From `select_threshold`.
        ax: The axes to draw on; new ones by default.
    """
    taus = as_floats("threshold.taus", np.asarray(threshold.taus), ndim=1)
    ax = axes(ax)
    for name, term in threshold.terms.items():
        ax.plot(taus, term, label=name.replace("_", " "))
    ax.plot(taus, sum(threshold.terms.values()), color="black", linewidth=2, label="sum")
    tau, bound = float(threshold.tau), float(threshold.bound)
    ax.plot(tau, bound, "o", color="black", label=f"selected τ = {tau:.3g}")
    ax.set(
        xscale="log", xlabel="truncation threshold τ", ylabel="size of term", ylim=(0, 3 * bound)
    )
    ax.set_title(f"Terms of the {threshold.method.capitalize()} bound")
    ax.legend()
    return ax


def weights(
    source: Any, target: Any = None, *, tau: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """Histograms of the weights on a log scale. Target mass beyond the source's is poor overlap.

    Args:
        source: The weights of the source rows, or a `RiskReport`, which has both samples'.
        target: The weights of the target rows.
        tau: A threshold to mark.
        ax: The axes to draw on; new ones by default.
    """
    if isinstance(source, RiskReport):
        source, target = source.weights, source.target_weights
    given = {"source": source} if target is None else {"source": source, "target": target}
    samples = {name: np.asarray(as_floats(name, w, ndim=1), float) for name, w in given.items()}
    for name, sample in samples.items():
        NON_NEGATIVE.check(f"{name} weights", sample, Status.INVALID_WEIGHTS)
    pooled = np.concatenate([*samples.values(), [1.0]])
    # Zero has no place on a log scale, so the smallest weights share the first bin.
    edges = np.geomspace(max(pooled.min(), 1e-4) / 1.1, pooled.max() * 1.1, 41)
    ax = axes(ax)
    for name, sample in samples.items():
        counts = np.histogram(np.maximum(sample, edges[0]), edges)[0]
        ax.stairs(counts / len(sample), edges, fill=True, alpha=0.5, label=f"{name} rows")
    if tau is not None:
        ax.axvline(float(tau), color="black", linestyle="--", label=f"τ = {float(tau):.3g}")
    ax.set(xscale="log", xlabel="weight (target / source density)", ylabel="share of rows")
    ax.set_title("Importance weights")
    ax.legend()
    return ax


def risk_sensitivity(report: RiskReport, *, up_to: float = 0.5, ax: "Axes | None" = None) -> "Axes":
    """The finite-sample interval against `ratio_error`, beside the asymptotic one.

    Args:
        report: From `estimate_risk`.
        up_to: The largest `ratio_error` to show.
        ax: The axes to draw on; new ones by default.
    """
    budgets = np.linspace(0, up_to, 26)
    lower, upper = np.array([(r.lower, r.upper) for r in map(report.interval, budgets)]).T
    ax = axes(ax)
    ax.fill_between(budgets, lower, upper, alpha=0.25, label="finite-sample interval")
    ax.axhspan(float(report.lower), float(report.upper), alpha=0.4, label="asymptotic interval")
    ax.axhline(float(report.estimate), label="estimate")
    ax.set(xlabel="assumed ratio_error", ylabel="target risk", xlim=(0, up_to))
    ax.set_title("Sensitivity to error in the weights")
    ax.legend()
    return ax
