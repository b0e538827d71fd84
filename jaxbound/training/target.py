"""The upper bound on the target risk as a loss, for a predictor and its threshold together."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from jaxbound.core import (
    NON_NEGATIVE,
    OPEN_UNIT,
    Result,
    Status,
    as_floats,
    check_row_order,
    choose,
    flag,
    is_concrete,
    need_key,
    poison,
    result,
    table,
    whole_number,
    wraps_round,
)
from jaxbound.optimize.loop import Descent, cut_short, descend, optax_stepper
from jaxbound.optimize.quasi_newton import quasi_newton
from jaxbound.optimize.rows import shuffled
from jaxbound.risk import TargetRisk, importance_weighted, target_risk
from jaxbound.risk.concentration import DEVIATIONS, concentration_end
from jaxbound.risk.inputs import (
    UNIT_RANGE,
    Rows,
    Scale,
    read_rows,
    read_scale,
    read_settings,
)
from jaxbound.training.optimizers import FEW, MOST_STEPS, default_adam, fisher_scales
from jaxbound.training.trees import Packed, pack_function, split_parameters


def risk_loss(
    losses: Any,
    weights: Any,
    *,
    tau: Any,
    ratio_error: Any,
    n: Any = None,
    delta: Any = 0.05,
    method: str = "bernstein",
    loss_range: Any = UNIT_RANGE,
) -> jax.Array:
    """The upper bound on the target risk, as a scalar loss. It is not clipped.

    With w̃ = min(w, τ), it is mean(w̃ ℓ) + (1 − mean w̃)₊ + a deviation + ρ. It is differentiable in
    the losses and in `tau`, so train the predictor and log τ together. On rows that training has
    seen it is no bound: compute the final interval with `target_risk` on other rows.

    Args:
        losses: A bounded loss on each source row, such as the Brier score, shape (n,).
        weights: The ratio of target to source density on each row.
        tau: The truncation threshold.
        ratio_error: ρ, as in `target_risk`.
        n: The number of rows that the bound is for. By default, these rows.
        delta: The probability that the bound fails.
        method: "bernstein" or "hoeffding". Betting only narrows as τ grows, so it cannot choose τ.
        loss_range: The least and the greatest loss that is possible.
    """
    choose("method", method, DEVIATIONS)
    scale, status = read_scale(loss_range)
    rows, rows_status = read_rows(Rows(losses, weights), scale)
    if len(rows.losses) < 2:
        raise ValueError("losses needs at least 2 rows.")
    n = len(rows.losses) if n is None else n
    settings, faults = read_settings(tau=tau, ratio_error=ratio_error, delta=delta, n=n)
    return _upper(rows, scale, settings, status | rows_status | faults, method)


@functools.partial(jax.jit, static_argnums=4)
def _upper(rows: Rows, scale: Scale, settings: Any, status: Any, method: str) -> jax.Array:
    rows, (tau, ratio_error, delta, n) = poison((rows.map_losses(scale.to_unit), settings), status)
    budget = {"method": method, "tau": tau, "ratio_error": ratio_error, "delta": delta, "n": n}
    estimate = importance_weighted(rows.losses, rows.weights, tau=tau)
    upper, _ = concentration_end(rows, "upper", estimate=estimate, **budget)
    return poison(scale.from_unit(upper), status)


@result
class RiskFit(Result):
    """A predictor trained on the risk bound, and its interval on rows that training never saw.

    Attributes:
        params: The parameters, in the structure of the start.
        tau: The threshold that was trained with them.
        risk: The `TargetRisk` on the held-out rows.
        held_out: The indices of those rows.
        history: The training "bound" and "tau" at each step.
        skipped: The steps that were skipped because they were not finite.
        status: See `Status`.
    """

    params: Any
    tau: jax.Array
    risk: TargetRisk
    held_out: jax.Array
    history: dict[str, jax.Array]
    skipped: jax.Array
    status: jax.Array

    def __str__(self) -> str:
        rows = [
            ("tau", self.tau),
            ("training bound", self.history["bound"][..., -1], "optimistic"),
            ("held-out estimate", self.risk.estimate),
            ("held-out interval", self.risk.lower, self.risk.upper),
            ("status", self.message if is_concrete(self.status) else self.status),
        ]
        return table("Fit to the target-risk bound", rows, self.risk.notes)


def fit_risk(
    loss: Callable[[Any, Any], Any],
    params: Any,
    rows: Any,
    weights: Any,
    *,
    ratio_error: Any,
    key: jax.Array,
    delta: Any = 0.05,
    holdout: float = 0.3,
    score: Callable[[Any, Any], Any] | None = None,
    loss_range: Any = UNIT_RANGE,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 1000,
) -> RiskFit:
    """Trains a predictor and τ on `risk_loss`, then bounds its target risk on held-out rows.

    Args:
        loss: `loss(params, rows)` gives a bounded, differentiable loss for each row. Each row's
            loss must depend on that row alone.
        params: The start: any pytree, as in `fit`.
        rows: The source rows: an array, a data frame, or a tuple or dict of columns.
        weights: The ratio of target to source density on each row, fixed without these rows.
        ratio_error: As in `target_risk`.
        key: A random key, which splits the rows.
        delta: The probability that the interval misses.
        holdout: The share of rows that training never sees.
        score: The loss to bound at the end, such as the 0-1 loss. By default it is `loss`.
        loss_range: The least and the greatest value that `loss` and `score` can take.
        optimizer: Any optax optimiser. The default is BFGS, or Adam past 256 parameters.
        steps: The most steps to take.
    """
    if _is_table(rows):
        loss, score = Partial(_on_dict, loss), score and Partial(_on_dict, score)
    rows, weights = _columns(rows, weights)
    scale, status = read_scale(loss_range)
    status |= NON_NEGATIVE.check("weights", weights, Status.INVALID_WEIGHTS)
    (ratio_error, delta), _ = read_settings(ratio_error=ratio_error, delta=delta)
    settings = {"ratio_error": ratio_error, "delta": delta}
    OPEN_UNIT.check("holdout", float(holdout), Status.INVALID_SETTING)
    count = round(float(holdout) * len(weights))
    if not 1 <= count <= len(weights) - 2:
        raise ValueError(f"{len(weights)} rows are too few to hold out a share of {holdout}.")
    floats, rest = split_parameters(params)
    trained = pack_function(loss, floats, rest, rows)
    scored_by = trained if score is None else pack_function(score, floats, rest, rows)
    problem = trained, scored_by, floats, rest, rows, weights, scale, settings
    plan = count, optimizer, whole_number("steps", steps, most=MOST_STEPS)
    path, initial, held_out, scored = _train(*problem, need_key(key, "split the rows"), *plan)
    checked = scale.check(**{"loss(params, rows)": initial})
    risk = target_risk(*scored, loss_range=loss_range, **settings)
    floats, tau, status = _summary(floats, path, scale, status | checked, risk.status)
    history = {"bound": path.losses, "tau": path.terms}
    return RiskFit(rest.unpack(floats), tau, risk, held_out, history, path.skipped, status)


@jax.jit
def _summary(
    start: list[jax.Array], path: Descent, scale: Scale, status: Any, risk_status: Any
) -> Any:
    """The parameters, τ and the status."""
    unmoved = jnp.stack([(a == b).all() for a, b in zip(start, path.params[0], strict=True)])
    status |= risk_status | flag(path.skipped > 0, Status.SKIPPED_STEPS)
    status |= flag(cut_short(path, scale.span), Status.NOT_CONVERGED)
    status |= flag(unmoved.all(), Status.STALLED)
    floats, log_tau = poison(path.params, status)
    return floats, jnp.exp(log_tau), status


def _columns(rows: Any, weights: Any) -> tuple[Any, Any]:
    """The rows as a pytree of arrays, and their weights. A list is one column."""
    found = jax.tree.leaves_with_path(rows, lambda node: isinstance(node, list))
    named = {f"rows{jax.tree_util.keystr(path)}": column for path, column in found}
    check_row_order(weights=weights, **named)
    weights = as_floats("weights", weights, ndim=1)
    for name, column in named.items():
        if np.shape(column)[:1] != weights.shape:
            raise ValueError(f"{name} has shape {np.shape(column)}, for {len(weights)} weights.")
    if _is_table(rows):  # JAX would sort a plain dict's columns.
        rows = OrderedDict(rows.items())
    arrays = jax.tree.map(_array, rows, is_leaf=lambda node: isinstance(node, list))
    return arrays, weights


def _is_table(rows: Any) -> bool:
    return hasattr(rows, "columns") or type(rows) is dict


def _on_dict(function: Callable[[Any, Any], Any], params: Any, rows: Any) -> Any:
    return function(params, dict(rows))


def _array(column: Any) -> Any:
    array = column if isinstance(column, jax.Array) else np.asarray(column)
    return as_floats("rows", array) if array.dtype.kind in "OUS" or wraps_round(array) else array


@functools.partial(jax.jit, static_argnums=(9, 10, 11))
def _train(
    loss: Packed,
    score: Packed,
    floats: list[jax.Array],
    rest: Packed,
    rows: Any,
    weights: jax.Array,
    scale: Scale,
    settings: dict[str, Any],
    key: jax.Array,
    count: int,
    optimizer: Any,
    steps: int,
) -> tuple[Descent, jax.Array, jax.Array, tuple[jax.Array, jax.Array]]:
    """The descent, the losses at its start, the held-out indices, and their scores and weights."""
    held_out, training = jnp.split(shuffled(key, len(weights)), [count])
    seen, unseen = (jax.tree.map(lambda a, i=i: a[i], rows) for i in (training, held_out))
    seen_weights = weights[training]

    def losses(floats: list[jax.Array]) -> jax.Array:
        return as_floats("loss(params, rows)", loss.unpack()(rest.unpack(floats), seen), ndim=1)

    def bound(trained: Any, _: jax.Array) -> tuple[jax.Array, jax.Array]:
        tau = jnp.exp(trained[1])
        given: dict[str, Any] = settings | {"tau": tau, "loss_range": scale}
        return risk_loss(losses(trained[0]), seen_weights, **given), tau

    def scales(trained: Any) -> Any:
        values, pull_back = jax.vjp(lambda floats: losses(floats) / scale.span, trained[0])
        return fisher_scales(pull_back, jnp.ones_like(values), trained[0]), jnp.ones(())

    if optimizer is None and sum(leaf.size for leaf in floats) <= FEW:
        stepper = quasi_newton(scales)
    else:
        stepper = optax_stepper(optimizer or default_adam(steps), keep_best=True)
    path = descend(bound, (floats, jnp.log(jnp.asarray(len(training), float)) / 3), stepper, steps)
    scores = score.unpack()(rest.unpack(path.params[0]), unseen)
    return path, losses(floats), held_out, (scores, weights[held_out])
