"""Figures of decompositions and transfer curves."""

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from jaxbound.epistemic import report
from jaxbound.epistemic.decomposition import Decomposition
from jaxbound.epistemic.transfer import TransferCurve
from jaxbound.plot.canvas import axes, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["decomposition", "margin_curve", "transfer"]

_COLOURS = {"B": "C0", "C": "C9", "B + C": "C0", "D": "C1", "T": "C2"}


def decomposition(d: Decomposition, delta: float = 0.1, *, ax: "Axes | None" = None) -> "Axes":
    """The stacked terms, whose sum bounds the mean error, under the distribution of e."""
    report.require_single(d)
    ax = axes(ax)
    errors, weights = np.asarray(d.errors, float), np.asarray(d.tasks.weights)
    terms = {name: float(value) for name, value in report.contributions(d).items()}
    margin = float(d.margin(delta))
    right = 1.03 * max(errors.max(), sum(terms.values()), min(margin, 1), 1e-3)
    edges = np.linspace(0, min(right, 1), 41).tolist()
    shares, *_ = ax.hist(errors.clip(0, 1), edges, weights=weights, color="0.7")
    top, left = float(np.max(shares)), 0.0
    for name, width in terms.items():
        label = f"{'mean T' if name == 'T' else name} = {width:.3f}"
        ax.barh(-0.12 * top, width, 0.14 * top, left, color=_COLOURS[name], label=label)
        left += width
    ax.axvline(float(d.mean_error), color="k", ls=":", label=f"mean error = {d.mean_error:.3f}")
    label = f"{report.percent(1 - delta)} margin = {margin:.3f}" + " (vacuous)" * (margin >= 1)
    ax.axvline(margin, color="k", label=label)
    ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= tick <= 1.1 * top])
    ax.set(xlim=(0, right), ylim=(-0.22 * top, 1.45 * top))
    ax.set(xlabel=_error_label(d), ylabel="share of tasks")
    ax.legend(ncols=2, fontsize="small", loc="upper center", framealpha=1)
    return ax


def margin_curve(
    d: Decomposition,
    methods: str | Sequence[str] = ("quantile", "cvar", "cantelli", "markov"),
    *,
    learner_view: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """The margin against delta, for each method. The legend says which are guarantees."""
    report.require_single(d)
    ax = axes(ax)
    deltas = np.geomspace(0.01, 0.5, 200)
    for method in [methods] if isinstance(methods, str) else methods:
        standing = report.standing(d, method).split(":")[0]
        style = "-" if standing == "guarantee" else "--"
        margins = d.margin(deltas, method, learner_view=learner_view)
        ax.plot(deltas, margins, style, label=f"{method} ({standing})")
    ax.axhspan(1, 1.1, color="0.9", label="vacuous")
    ax.set(xscale="log", xlim=(0.01, 0.5), ylim=(0, 1.1))
    ticks = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5]
    ax.set_xticks(ticks, list(map(str, ticks)))
    ax.minorticks_off()
    ax.set(
        xlabel="delta, the chance of exceeding the margin", ylabel=f"margin on {_error_label(d)}"
    )
    ax.legend(fontsize="small")
    return ax


def transfer(curve: TransferCurve, *, ax: "Axes | None" = None) -> "Axes":
    """The target error ± two standard errors, the distance to the source, and the looseness."""
    ax = axes(ax)
    steps, error = np.arange(len(curve.labels)), np.asarray(curve.error)
    band, negative = 2 * np.nan_to_num(curve.stderr, posinf=1), np.asarray(curve.negative)
    ax.plot(steps, error, "C0o-", label="error on the target")
    ax.fill_between(steps, (error - band).clip(0), (error + band).clip(0, 1), alpha=0.2, lw=0)
    ax.plot(steps, curve.to_source, "C1s-", label="distance to the source")
    ax.plot(steps, curve.looseness, "C2--", label="looseness")
    if negative.any():
        ax.plot(steps[negative], error[negative], "C3X", ms=10, label="negative transfer")
    shown = steps[:: -(-len(steps) // 12)]
    names = [curve.labels[i] for i in shown]
    ax.set_xticks(
        shown, [f"{name:g}" if isinstance(name, Real) else literal(name) for name in names]
    )
    ax.set(xlabel="predictor", ylabel="total variation")
    ax.legend(fontsize="small")
    return ax


def _error_label(d: Decomposition) -> str:
    return "error e (TV)" if d.tasks.edges is None else "error e (TV of the binned outcome)"
