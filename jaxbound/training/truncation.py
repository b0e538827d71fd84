"""Chooses where to truncate importance weights, on the epistemic margin itself."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax

from jaxbound.core import (
    NON_NEGATIVE,
    OPEN_UNIT,
    POSITIVE,
    Result,
    Status,
    as_floats,
    choose,
    is_concrete,
    need_key,
    poison,
    result,
    table,
    whole_number,
)
from jaxbound.distributions import Mixture
from jaxbound.epistemic import Decomposition, Tasks, columns, decompose
from jaxbound.epistemic.binning import shared_edges
from jaxbound.epistemic.decomposition import METHODS
from jaxbound.epistemic.tasks import require_tasks
from jaxbound.optimize.loop import descend, optax_stepper
from jaxbound.risk.inputs import check_row_order
from jaxbound.training.fitting import Fit, fit
from jaxbound.training.trees import Packed, pack, split_parameters

_STARTS = 8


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
        if source.labels is not None and hasattr(weights, "iloc"):
            weights = _by_label(weights, source.labels)
        weights = _read_weights(weights, len(source), "task")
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
        tasks = Tasks.from_data(values, groups, bins=bins, categories=categories)
        labels, task = columns.codes("groups", groups)
        if bins is None:
            outcome = columns.codes("values", values, tasks.categories)[1]
        else:
            outcome = np.searchsorted(tasks.edges, columns.numbers("values", values), side="right")
        weights = _read_weights(weights, len(task), "row")
        if is_concrete(weights) and not (totals := np.bincount(task, weights)).all():
            raise ValueError(f"weights are zero on every row of task {labels[totals.argmin()]!r}.")
        return cls(tasks, weights, task * tasks.counts.shape[1] + outcome)

    def at(self, tau: Any) -> Tasks:
        """The tasks at this threshold, differentiable in it. Infinity truncates nothing."""
        tau = as_floats("tau", tau, ndim=0)
        status = POSITIVE.check("tau", tau, Status.INVALID_SETTING)
        kept = _truncated(self.weights, tau, status)
        if self.cells is None:
            return self.tasks.reweighted(self.tasks.weights * kept)
        shares = _shares(kept, self.cells, self.tasks.counts.shape)
        tasks = copy.copy(self.tasks)
        tasks.barycenter = Mixture(dist.Categorical(shares, validate_args=False), tasks.weights)
        return tasks


@jax.jit
def _truncated(weights: jax.Array, tau: jax.Array, status: Any) -> jax.Array:
    return poison(jnp.minimum(weights, tau), status)


@jax.jit(static_argnums=2)
def _shares(weights: jax.Array, cells: jax.Array, shape: tuple[int, int]) -> jax.Array:
    totals = jax.ops.segment_sum(weights, cells, shape[0] * shape[1]).reshape(shape)
    return totals / totals.sum(1, keepdims=True)


def _read_weights(weights: Any, count: int, unit: str) -> Any:
    weights = as_floats("weights", weights, ndim=1)
    if len(weights) != count:
        raise ValueError(f"weights needs one entry for each {unit}, {count}, not {len(weights)}.")
    status = NON_NEGATIVE.check("weights", weights, Status.INVALID_WEIGHTS)
    return weights if is_concrete(weights) else poison(weights, status)


def _by_label(series: Any, labels: tuple[Any, ...]) -> Any:
    """A pandas series in the tasks' order, if its index holds their labels."""
    return series.loc[list(labels)] if set(series.index) == set(labels) else series


@result
class Truncation(Result):
    """A threshold, the predictor that was fitted at it, and its margin on held-out tasks.

    Attributes:
        tau: The threshold.
        params: The parameters fitted to the source at `tau`.
        margin: The order-statistic margin on the held-out tasks. The choice of `tau` and the fit
            never saw them, so it has the guarantee of `Decomposition.margin`.
        decomposition: The decomposition on the held-out tasks.
        tuning_margin: The margin that was minimised, on the tuning tasks. It is optimistic.
        taus: The thresholds that were visited, in increasing order.
        tuning_margins: The tuning margin at each.
        fit: The `Fit` at `tau`.
        status: See `Status`.
    """

    tau: jax.Array
    params: Any
    margin: jax.Array
    decomposition: Decomposition
    tuning_margin: jax.Array
    taus: jax.Array
    tuning_margins: jax.Array
    fit: Fit
    status: jax.Array

    def __str__(self) -> str:
        rows = [
            ("tau", self.tau),
            ("margin on the tuning tasks", self.tuning_margin, "optimistic"),
            ("margin on the held-out tasks", self.margin, "order statistic"),
            ("status", self.message if is_concrete(self.status) else self.status),
        ]
        return table("Truncation chosen on the epistemic margin", rows)


def select_truncation(
    family: Callable[[Any], dist.Distribution],
    params: Any,
    source: WeightedSource,
    tuning: Tasks,
    held_out: Tasks,
    *,
    key: jax.Array,
    delta: Any = 0.1,
    method: str = "cantelli",
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 12,
) -> Truncation:
    """The τ whose reweighted source, and the predictor fitted to it, have the least margin.

    A larger τ removes shift and adds noise, and D measures both. Optax descends in log τ, with the
    gradient through the barycenter and through the fit. The margin has local minima, so it does so
    from eight starts, which include no weighting and no truncation.

    Args:
        family: As in `fit`.
        params: As in `fit`.
        source: The source tasks with their weights.
        tuning: Target tasks on which to choose τ.
        held_out: Other target tasks, for the final margin only.
        key: A random key.
        delta: The probability that a new task's error exceeds the margin.
        method: The margin on the tuning tasks, as in `margin_loss`.
        optimizer: For log τ. By default it follows the gradient's sign in shrinking steps.
        steps: The steps from each start.
    """
    if not isinstance(source, WeightedSource):
        raise TypeError(
            f"source must be a jb.WeightedSource, but got {type(source).__name__}. "
            "Wrap it: jb.WeightedSource.of_tasks(source, weights)."
        )
    tuning, held_out = require_tasks("tuning", tuning), require_tasks("held_out", held_out)
    shared_edges(source.tasks, held_out)
    if _overlap(tuning, held_out):
        raise ValueError("tuning and held_out share tasks, so the final margin would not hold.")
    fit_key, report_key = jax.random.split(need_key(key, "train"))
    delta = as_floats("delta", delta, ndim=0)
    status = OPEN_UNIT.check("delta", delta, Status.INVALID_DELTA)
    settings = choose("method", method, METHODS), optimizer, whole_number("steps", steps)
    plain = WeightedSource(source.tasks.unlabelled(), source.weights, source.cells)
    problem = pack(family), *split_parameters(params), plain, tuning.unlabelled()
    tau, least, taus, margins = _search(*problem, fit_key, delta, *settings)

    tasks = source.at(tau)
    found = fit(family, params, tasks, tuning, key=fit_key, delta=delta)
    tuned = dataclasses.replace(found.decomposition, trained_on=True)
    found = dataclasses.replace(found, decomposition=tuned)
    terms = decompose(family(found.params), tasks, held_out, key=report_key)
    status |= found.status | terms.status
    margin = terms.margin(delta)
    return Truncation(tau, found.params, margin, terms, least, taus, margins, found, status)


def _overlap(a: Tasks, b: Tasks) -> bool:
    """Whether a task is visibly in both. Labels alone do not show it: each set may count from 0."""
    if a is b:
        return True
    if a.counts is None or b.counts is None or not is_concrete(a.counts, b.counts):
        return False
    first, second = (
        {(name, *row) for name, row in zip(t.labels or (), t.counts.tolist(), strict=False)}
        for t in (a, b)
    )
    return any(sum(row[1:]) >= 20 for row in first & second)  # Small ones can agree by chance.


@functools.partial(jax.jit, static_argnums=(7, 8, 9))
def _search(
    family: Packed,
    floats: list[jax.Array],
    rest: Packed,
    source: WeightedSource,
    tuning: Tasks,
    key: jax.Array,
    delta: jax.Array,
    method: str,
    optimizer: Any,
    steps: int,
) -> tuple[jax.Array, ...]:
    """The best τ and its margin, and every τ that was visited with its margin."""
    logs = jnp.log(jnp.where(source.weights > 0, source.weights, jnp.nan))
    low, middle, high = jnp.nanquantile(logs, jnp.array([0, 0.25, 1]))
    spacing = (high - middle) / (_STARTS - 2)
    optimizer = optimizer or optax.sign_sgd(lambda step: 0.4 * spacing * 0.05 ** (step / steps))

    def loss(log_tau: jax.Array, _: jax.Array) -> tuple[jax.Array, jax.Array]:
        tau = jnp.exp(log_tau)
        found = fit(family.unpack(), rest.unpack(floats), source.at(tau), tuning, key=key)
        return found.decomposition.margin(delta, method), jnp.exp(jnp.clip(log_tau, low, high))

    def search(start: jax.Array) -> tuple[jax.Array, jax.Array]:
        path = descend(loss, start, optax_stepper(optimizer), steps)
        return path.terms, path.losses

    starts = jnp.append(low, jnp.linspace(middle, high, _STARTS - 1))
    taus, margins = jax.lax.stop_gradient(jax.tree.map(jnp.ravel, jax.lax.map(search, starts)))
    best, order = jnp.nanargmin(margins), jnp.argsort(taus)
    return taus[best], margins[best], taus[order], margins[order]
