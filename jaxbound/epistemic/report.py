"""A decomposition in words, and as a data frame."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbound.core import import_extra, is_concrete, table
from jaxbound.epistemic.noise import noise_floor

if TYPE_CHECKING:
    from jaxbound.epistemic.decomposition import Decomposition

NO_GUARANTEE = "no guarantee: the published bound is false in general"

REMEDIES = {
    "B": "The model class cannot express the source tasks' average. Use a richer model.",
    "C": "The predictor is far from the best in its class. Use more data or train for longer.",
    "B + C": "The predictor is far from the source tasks' average. Use more data or a richer "
    "model; pass best= to learn which.",
    "D": "The target differs from the source. Collect tasks more like the target, or reweight "
    "the source toward it.",
    "T": "Tasks differ from one another, which no single predictor can follow. Add covariates "
    "that explain the differences, or adapt to each task.",
}

_MEANINGS = {
    "B": "approximation bias",
    "C": "lack of convergence",
    "B + C": "predictor to source",
    "D": "distribution shift",
    "T": "mean spread of tasks",
}


def contributions(d: "Decomposition") -> dict[str, Any]:
    """The terms whose sum bounds the mean error."""
    terms = {"B": d.bias, "C": d.convergence} if d.has_best else {"B + C": d.convergence}
    terms |= {"D": d.shift} if d.held_out else {}
    return terms | {"T": (d.tasks.weights * d.deviations).sum(-1)}


def standing(d: "Decomposition", method: str, confidence: Any = None) -> str:
    """Whether a margin is a guarantee or a plug-in estimate, in a few words."""
    if method == "published":
        return NO_GUARANTEE
    if np.any(np.asarray(d.status)):
        return "no guarantee: see the status"
    if d.tasks.population:
        return "guarantee"
    if d.trained_on:
        return "no guarantee: training used these tasks"
    weights = np.asarray(d.tasks.weights)
    if np.any((weights > 0) & (weights < weights.max(-1, keepdims=True) * (1 - 1e-6))):
        return "plug-in estimate: the sample has unequal weights"
    if confidence is not None:
        return f"guarantee with {percent(confidence)} confidence"
    return "guarantee" if method == "quantile" else "plug-in estimate"


def percent(share: Any) -> str:
    """A level as people write it."""
    return f"{100 * float(share):.6g}%"


def verdict(margin: Any, standing: str) -> str:
    """What to print beside a margin."""
    vacuous = np.asarray(margin) >= 1
    if not vacuous.any():
        return standing
    return f"{'vacuous' if vacuous.all() else 'vacuous where 1 or more'}; {standing}"


def scope(d: "Decomposition") -> list[str]:
    """What the numbers are about, where that is not the tasks themselves."""
    tasks, notes = d.tasks, []
    if tasks.edges is not None:
        bins = tasks.counts.shape[-1]
        notes.append(f"These results are about the binned outcome ({bins} bins).")
    if tasks.counts is not None:
        notes.append("Tasks are histograms, so errors include the sampling noise of their rows.")
    if tasks.covariates is not None:
        notes.append("These results are about each task's fitted model, and include its noise.")
    if tasks.barycenter.batch_shape:
        count = np.prod(tasks.barycenter.batch_shape)
        notes.append(f"Distances are averaged over {count} covariate points.")
    return notes


def report(
    d: "Decomposition",
    delta: Any,
    methods: tuple[str, ...],
    confidence: Any,
    learner_view: bool,
    worst: int,
) -> str:
    """The terms, the margins with their standing, a diagnosis and the worst tasks."""
    kind = "a population of" if d.tasks.population else "a sample of"
    side = "target" if d.held_out else "source"
    count = f"{len(d.tasks):,} {side} task{'s' * (len(d.tasks) > 1)}"
    title = f"Epistemic error in total variation, on {kind} {count}"
    if not is_concrete(d):
        return f"{title} (traced)"
    single = d.errors.ndim == 1
    floors = _floors(d) if single else {}
    rows: list[tuple[Any, ...]] = [
        (f"{name}, {_MEANINGS[name]}", value, floors.get(name, ""))
        for name, value in contributions(d).items()
    ]
    if d.held_out and d.has_best:
        rows.insert(-1, ("D in the learner's view", d.learner_shift))
    rows.append(("M2, dispersion", d.dispersion, floors.get("M2", "")))
    rows.append(("mean error", d.mean_error, floors.get("e", "")))
    for method in methods:
        sure = None if method == "published" else confidence
        margin = d.margin(delta, method, confidence=sure, learner_view=learner_view)
        label = f"{percent(1 - delta)} margin, {method}"
        rows.append((label, margin, verdict(margin, standing(d, method, sure))))
    if (error := max(np.max(term) for term in d.stderr)) > 0:
        rows.append(("numerical error", f"{error:.1g}", "the greatest of any distance"))
    notes = [f"Status: {d.message}.", *_assumptions(d), *scope(d)]
    if learner_view:
        notes.append("Decomposed margins use D in the learner's view.")
    if single and np.isfinite(np.asarray(d.errors)).all():
        notes.append(f"{d.dominant} dominates. {REMEDIES[d.dominant]}")
        listing = ", ".join(f"{label!r} ({error:.3f})" for label, error in d.worst(worst))
        notes += [f"Worst tasks: {listing}."] if listing else []
    return table(title, rows, notes)


def _floors(d: "Decomposition") -> dict[str, str]:
    if d.tasks.counts is None:
        return {}
    floor = noise_floor(d.source, d.tasks if d.held_out else None)
    pairs = {
        "D": (d.shift, floor.shift),
        "M2": (d.dispersion, floor.dispersion),
        "e": (d.mean_error, floor.mean_error),
    }
    return {
        name: f"{'near the ' * bool(value < 1.25 * least)}noise floor {least:.3f}"
        for name, (value, least) in pairs.items()
    }


def _assumptions(d: "Decomposition") -> list[str]:
    notes = [] if d.held_out else ["There is no target, so the margins assume no shift."]
    if d.bayesian:
        notes.append("C is replaced by its bound from the posterior.")
    if not d.tasks.population:
        unseen = " that the predictor has not seen" * d.held_out
        notes.append(
            f"A guarantee assumes independent tasks{unseen}. The terms are plug-in estimates."
        )
    return notes


def to_frame(d: "Decomposition") -> Any:
    """One row for each task."""
    require_single(d)
    pandas = import_extra("pandas", "frames")
    columns = {
        "weight": d.tasks.weights,
        "error": d.errors,
        "error_stderr": d.stderr.errors,
        "deviation": d.deviations,
        "looseness": d.bias + d.convergence + d.shift - d.errors,
    }
    if d.tasks.counts is not None:
        columns["rows"] = d.tasks.counts.sum(1)
    index = pandas.Index(labels(d), name="task", tupleize_cols=False)
    return pandas.DataFrame({name: np.asarray(column) for name, column in columns.items()}, index)


def labels(d: "Decomposition") -> list[Any]:
    """The tasks' labels, or their indices."""
    return list(d.tasks.labels or range(len(d.tasks)))


def require_single(d: "Decomposition") -> None:
    """Refuses a batch of results from `vmap`."""
    if d.errors.ndim != 1:
        raise ValueError(
            "This is a batch of decompositions. Pick one with jax.tree.map(lambda a: a[i], d)."
        )
