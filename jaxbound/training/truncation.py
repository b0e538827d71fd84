"""Chooses where to truncate importance weights, on the epistemic margin itself."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import optax

from jaxbound.core import (
    OPEN_UNIT,
    Result,
    Status,
    choose,
    is_concrete,
    need_key,
    result,
    table,
    whole_number,
)
from jaxbound.distributions.boxes import box
from jaxbound.epistemic import Decomposition, Tasks, decompose
from jaxbound.epistemic.binning import shared_edges
from jaxbound.epistemic.decomposition import METHODS
from jaxbound.epistemic.tasks import require_tasks, share_tasks
from jaxbound.epistemic.terms import ask, measure, repeat
from jaxbound.optimize.loop import descend, optax_stepper
from jaxbound.training.fitting import Fit, fit
from jaxbound.training.losses import TAIL_METHODS
from jaxbound.training.trees import Packed, pack_function, split_parameters
from jaxbound.training.weighted import WeightedSource

_STARTS, _REFITS = 8, 4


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
        taus: The thresholds at which the predictor was fitted, in increasing order.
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

    A larger τ removes shift and adds noise, and D measures both. The margin has local minima, so
    optax descends in log τ from eight starts, which include no weighting and no truncation. The
    descent follows the barycenter exactly, and interpolates the predictor's part of the margin
    between fits at the starts. The predictor is then fitted at the four most promising thresholds,
    and the best of the twelve fits wins.

    Args:
        family: As in `fit`.
        params: As in `fit`.
        source: The source tasks with their weights.
        tuning: Target tasks on which to choose τ.
        held_out: Other target tasks, for the final margin only. They must not be among the others.
            That is refused where it shows: as one object, or histograms too alike for chance.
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
    if share_tasks(tuning, held_out):
        raise ValueError("tuning and held_out share tasks, so the margin would not hold.")
    if not held_out.population and share_tasks(source.tasks, held_out):
        raise ValueError("source and held_out share tasks, so the margin would not hold.")
    fit_key, report_key = jax.random.split(need_key(key, "train"))
    delta, status = OPEN_UNIT.scalar("delta", delta, Status.INVALID_DELTA)
    settings = choose("method", method, METHODS), optimizer, whole_number("steps", steps)
    plain = WeightedSource(source.tasks.unlabelled(), source.weights, source.cells)
    floats, rest = split_parameters(params)
    problem = pack_function(family, floats, rest), floats, rest, plain, tuning.unlabelled()
    tau, least, taus, margins, found = _search(*problem, fit_key, delta, *settings)

    tasks = source.at(tau)
    if is_concrete(found.status) and found.status & Status.INVALID_PARAMETERS:
        fit(family, params, tasks, tuning, key=fit_key)  # It raises, and names the cause.
    tuned = dataclasses.replace(found.decomposition, tasks=tuning, source=tasks, trained_on=True)
    found = dataclasses.replace(found, params=rest.unpack(found.params), decomposition=tuned)
    terms = decompose(family(found.params), tasks, held_out, key=report_key)
    status |= found.status | terms.status
    margin = terms.margin(delta)
    return Truncation(tau, found.params, margin, terms, least, taus, margins, found, status)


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
) -> tuple[Any, ...]:
    """The best τ and its margin, every fitted τ with its margin, and the best `Fit` of `floats`."""
    fixed, fixed_tuning, fixed_delta = jax.lax.stop_gradient((source, tuning, delta))
    logs = jnp.log(jnp.where(fixed.weights > 0, fixed.weights, jnp.nan))
    low, middle, high = jnp.nanquantile(logs, jnp.array([0, 0.25, 1]))
    starts = jnp.append(low, jnp.linspace(middle, high, _STARTS - 1))
    spacing = (high - middle) / (_STARTS - 2)
    optimizer = optimizer or optax.sign_sgd(lambda step: 0.4 * spacing * 0.05 ** (step / steps))
    model = jax.tree_util.Partial(_call, family, rest)
    # D is symmetric, and a target's barycenter is the cheaper one to reweight.
    swapped = ask(fixed_tuning.barycenter, fixed_tuning, fixed.tasks, None, key, None)
    absent: Any = None  # The caller puts back the tasks, with their labels.

    def ideal(log_tau: jax.Array) -> jax.Array:
        """The margin if the predictor were the barycenter itself, up to a constant."""
        tasks = fixed.at(jnp.exp(log_tau))
        if method in TAIL_METHODS:
            terms = decompose(tasks.barycenter, tasks, fixed_tuning, key=key)
            return terms.margin(fixed_delta, method)
        moved = swapped.about(target=box(tasks.barycenter))
        return measure(moved, ("pairs", "errors")).terms.shift  # Only D depends on τ.

    def paths(excess: _Curve) -> _Curve:
        def loss(log_tau: jax.Array, _: jax.Array) -> tuple[jax.Array, _Curve]:
            point = _Curve(jnp.clip(log_tau, low, high), ideal(log_tau))
            return point.values + excess.at(log_tau), point

        def path(start: jax.Array) -> _Curve:
            return descend(loss, start, optax_stepper(optimizer), steps).terms

        return jax.tree.map(jnp.ravel, repeat(path, starts, swapped))

    def promising(excess: _Curve, visited: _Curve, left: jax.Array) -> jax.Array:
        """While fits are `left`, a threshold far from any fit gets the benefit of the doubt."""
        distance = jnp.nanmin(abs(visited.log_taus[:, None] - excess.log_taus), axis=1)
        slope = jnp.ptp(excess.values[:_STARTS]) / jnp.maximum(spacing, 1e-6)
        doubt = 2 * left / (_REFITS - 1) * jnp.nan_to_num(slope) * distance
        forecast = visited.values + excess.at(visited.log_taus) - doubt
        return visited.log_taus[jnp.nanargmin(jnp.where(distance > 0, forecast, jnp.inf))]

    def refit(carry: tuple[_Curve, _Curve], i: jax.Array) -> tuple[Any, Any]:
        excess, visited = carry
        visited = jax.lax.cond(i == _STARTS, paths, lambda _: visited, excess)
        later = promising(excess, visited, _STARTS + _REFITS - 1 - i)
        log_tau = jnp.where(i < _STARTS, starts[i % _STARTS], later)
        found = fit(model, floats, source.at(jnp.exp(log_tau)), tuning, key=key, delta=delta)
        margin = found.decomposition.margin(delta, method)
        least = ideal(log_tau) if method in TAIL_METHODS else found.decomposition.shift
        excess = excess.set(i, log_tau, jax.lax.stop_gradient(margin - least))
        bare = dataclasses.replace(found.decomposition, tasks=absent, source=absent)
        return (excess, visited), (margin, dataclasses.replace(found, decomposition=bare))

    empty = _Curve.unknown(_STARTS + _REFITS), _Curve.unknown(_STARTS * steps)
    (excess, _), (margins, fits) = jax.lax.scan(refit, empty, jnp.arange(_STARTS + _REFITS))
    taus = jnp.exp(excess.log_taus)
    best, order = jnp.nanargmin(margins), jnp.argsort(taus)
    found = jax.tree.map(lambda a: a[best], fits)
    return taus[best], margins[best], taus[order], margins[order], found


def _call(family: Packed, rest: Packed, floats: list[jax.Array]) -> dist.Distribution:
    return family.unpack()(rest.unpack(floats))


class _Curve(NamedTuple):
    """Values at some thresholds, in any order. Those that are NaN are not known."""

    log_taus: jax.Array
    values: jax.Array

    @staticmethod
    def unknown(count: int) -> "_Curve":
        return _Curve(*jnp.full((2, count), jnp.nan, float))

    def set(self, i: jax.Array, log_tau: jax.Array, value: jax.Array) -> "_Curve":
        return _Curve(self.log_taus.at[i].set(log_tau), self.values.at[i].set(value))

    def at(self, log_tau: jax.Array) -> jax.Array:
        """The value on the line between the nearest two that are known."""
        known = ~jnp.isnan(self.values)
        points = jnp.where(known, self.log_taus, 1e30), jnp.where(known, self.values, 0)
        return jnp.interp(log_tau, *jax.lax.sort(points, num_keys=1))
