"""Fits one linear or logistic model for each group of rows, on the host.

Each fit is pulled toward the fit to all rows, with the force of `prior_rows` average rows. So a
group with one row, a constant covariate or separable classes still gets a proper model.
"""

from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy import optimize, sparse, special

from jaxbound.core import column_names
from jaxbound.epistemic.columns import check_digits, matrix, require_rows

MOST_ENTRIES = 2 * 10**8


def covariates(x: Any, at: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the shared points as matrices with the same columns."""
    if (wanted := column_names(x)) and (given := column_names(at)):
        if missing := [name for name in wanted if name not in given]:
            raise ValueError(f"at lacks the columns {missing} of x.")
        at = {name: at[name] for name in wanted}
    x, at = matrix("x", x), matrix("at", at)
    if x.shape[1] != at.shape[1] or len(at) == 0:
        raise ValueError(f"at must hold points with the {x.shape[1]} columns of x; got {at.shape}.")
    return x, at


def fit(
    x: np.ndarray, y: np.ndarray, task: np.ndarray, at: np.ndarray, classes: int, prior_rows: float
) -> dist.Distribution:
    """Each task's model at each point: categorical, or normal if `classes` is zero."""
    require_rows(x=x, y=y, groups=task)
    entries = (task.max() + 1) * max(len(at), x.shape[1] ** 2) * max(classes, 1)
    if entries > MOST_ENTRIES:
        raise ValueError(f"These models need {entries:,} numbers; the limit is {MOST_ENTRIES:,}.")
    rows, points = _whitened(x, at)
    if classes:
        start = np.zeros((rows.shape[1], classes))
        pooled = _logistic(rows, y, np.zeros_like(task), start, prior_rows)[0]
        logits = points @ _logistic(rows, y, task, pooled, prior_rows)
        return dist.CategoricalLogits(logits, validate_args=False)
    coefficients, scales = _linear(rows, y, task, prior_rows)
    check_digits("y", coefficients[:, 0], np.median(scales))  # Each task's mean at the mean row.
    return dist.Normal(coefficients @ points.T, scales[:, None], validate_args=False)


def _whitened(x: np.ndarray, at: np.ndarray) -> list[np.ndarray]:
    """An intercept, and features that are uncorrelated with variance one over the rows of x."""
    centre, spread = x.mean(0), np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
    scaled = [(a - centre) / spread for a in (x, at)]
    _, singular, axes = np.linalg.svd(np.linalg.qr(scaled[0], "r") / len(x) ** 0.5, False)
    kept = singular > 1e-7
    rotation = axes[kept].T / singular[kept]
    return [np.vstack([np.ones(len(a)), rotation.T @ a.T]).T.copy() for a in scaled]


def _by_task(rows: np.ndarray, task: np.ndarray) -> Any:
    """The design of all the tasks' models side by side: rows × (tasks · features)."""
    size = rows.shape[1]
    columns = np.arange((task.max() + 1) * size).reshape(-1, size).take(task, 0)
    starts, shape = np.arange(len(rows) + 1) * size, (len(rows), (task.max() + 1) * size)
    return sparse.csr_array((rows.ravel(), columns.ravel(), starts), shape)


def _linear(
    rows: np.ndarray, y: np.ndarray, task: np.ndarray, prior_rows: float
) -> tuple[np.ndarray, np.ndarray]:
    size, design = rows.shape[1], _by_task(rows, task)
    pooled = rows.T @ y / len(y)
    rest = y - rows @ pooled
    if rest.std() <= 1e-12 * np.abs(y).max():
        raise ValueError("y is an exact linear function of x, so it has no normal model.")
    gram = (design.T @ rows).reshape(-1, size, size)
    spectrum, axes = np.linalg.eigh(gram)
    # A group spans no more directions than it has rows. The others hold only rounding.
    spanned = np.arange(size, 0, -1) <= (counts := np.bincount(task))[:, None]
    gains = spanned / (spectrum + prior_rows)
    along = np.einsum("tij,ti->tj", axes, (design.T @ rest).reshape(-1, size))
    own = np.einsum("tij,tj->ti", axes, gains * along)
    freedom = counts - spanned.sum(1) + ((prior_rows * gains) ** 2).sum(1)
    squares = np.bincount(task, (rest - design @ own.ravel()) ** 2)
    typical = squares.sum() / freedom.sum()
    return pooled + own, np.sqrt((squares + prior_rows * typical) / (freedom + prior_rows))


def _logistic(
    rows: np.ndarray, y: np.ndarray, task: np.ndarray, centre: np.ndarray, prior_rows: float
) -> np.ndarray:
    """Coefficients, tasks × features × classes. A row's curvature is at most 1/classes at zero."""
    classes, design = centre.shape[1], _by_task(rows, task)
    base, chosen = rows @ centre, np.eye(classes)[y]
    # Scaling each task by its size gives all of them the same curvature.
    scale = np.repeat(np.bincount(task) + prior_rows, len(centre))[:, None] ** -0.5

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        own = flat.reshape(-1, classes) * scale
        logs = special.log_softmax(base + design @ own, 1)
        pull = prior_rows / classes * own
        slope = design.T @ (np.exp(logs) - chosen) + pull
        return (pull * own).sum() / 2 - (chosen * logs).sum(), (slope * scale).ravel()

    start, options = np.zeros(len(scale) * classes), {"ftol": 1e-14, "gtol": 1e-6}
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
    return centre + (found.x.reshape(-1, classes) * scale).reshape(-1, *centre.shape)
