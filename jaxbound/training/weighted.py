"""Source tasks that are reweighted toward the target by truncated importance weights."""

import copy
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxbound.core import (
    NON_NEGATIVE,
    POSITIVE,
    Status,
    as_floats,
    by_label,
    check_row_order,
    is_concrete,
    poison,
    result,
)
from jaxbound.distributions import Mixture
from jaxbound.epistemic import Tasks
from jaxbound.epistemic.histograms import tally
from jaxbound.epistemic.tasks import require_tasks


@result
class WeightedSource:
    """Source tasks, with a weight w toward the target on each task or on each row.

    Build it with `of_tasks` or `of_rows`. `at(tau)` gives the tasks reweighted by min(w, τ).
    """

    tasks: Tasks
    weights: jax.Array
    cells: Any  # For weights on rows, each row's index into the table of tasks × outcomes.

    @classmethod
    def of_tasks(cls, source: Tasks, weights: Any) -> "WeightedSource":
        """One weight for each task: its density among target tasks over that among source tasks."""
        source = require_tasks("source", source)
        weights = _read_weights(by_label("weights", weights, source.labels), len(source), "task")
        if is_concrete(weights, source.weights) and not weights @ np.asarray(source.weights) > 0:
            raise ValueError("weights are zero on every task.")
        return cls(source, weights, None)

    @classmethod
    def of_rows(
        cls,
        values: Any,
        groups: Any,
        weights: Any,
        *,
        bins: Any = None,
        categories: Iterable[Any] | None = None,
    ) -> "WeightedSource":
        """One weight for each row, within its task's histogram. The rest is as in `from_data`."""
        check_row_order(values=values, groups=groups, weights=weights)
        rows = tally(values, groups, bins, categories)
        weights = _read_weights(weights, len(rows.cells), "row")
        if is_concrete(weights):
            totals = np.bincount(rows.cells, weights, rows.counts.size).reshape(rows.counts.shape)
            if not (weighted := totals.any(1)).all():
                label = rows.labels[weighted.argmin()]
                raise ValueError(f"weights are zero on every row of task {label!r}.")
        tasks = Tasks._from_tally(rows, "equal", False)
        tasks.effective_counts = as_floats("counts", rows.counts)  # `at` keeps the pytree's form.
        return cls(tasks, weights, rows.cells)

    def at(self, tau: Any) -> Tasks:
        """The tasks at this threshold, differentiable in it. Infinity truncates nothing."""
        tau, status = POSITIVE.scalar("tau", tau, Status.INVALID_SETTING)
        if self.cells is None:
            before = self.tasks.raw_weights
            return self.tasks.reweighted(_of_tasks(self.weights, tau, status, before))
        tasks = copy.copy(self.tasks)
        weighted = _of_rows(self.weights, tau, status, self.cells, tasks.barycenter)
        tasks.barycenter, tasks.effective_counts = weighted
        return tasks


@jax.jit
def _of_tasks(weights: jax.Array, tau: jax.Array, status: Any, before: jax.Array) -> jax.Array:
    return before / before.sum() * poison(jnp.minimum(weights, tau), status)


@jax.jit
def _of_rows(weights: Any, tau: Any, status: Any, cells: Any, before: Mixture) -> Any:
    """The weighted histograms, and their shares of (Σw)²/Σw² rows each."""
    shape = before.components.probs.shape
    kept = poison(jnp.minimum(weights, tau), status)
    totals = jax.ops.segment_sum(kept, cells, shape[0] * shape[1]).reshape(shape)
    shares = totals / totals.sum(1, keepdims=True)
    task = cells // shape[1]
    rows = 1 / jax.ops.segment_sum((kept / totals.sum(1)[task]) ** 2, task, shape[0])
    counts = jax.lax.stop_gradient(shares * jnp.round(rows)[:, None])
    return Mixture(dist.Categorical(shares, validate_args=False), before.weights), counts


def _read_weights(weights: Any, count: int, unit: str) -> Any:
    weights = as_floats("weights", weights, ndim=1)
    if len(weights) != count:
        raise ValueError(f"weights needs one entry for each {unit}, {count}, not {len(weights)}.")
    status = NON_NEGATIVE.check("weights", weights, Status.INVALID_WEIGHTS)
    return weights if is_concrete(weights) else poison(weights, status)
