"""From losses and two feature tables to a report on the target risk."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from jaxbound.core import Status, choose, flag, need_key, poison, whole_number
from jaxbound.optimize.classifier import balance, is_second, predict_folds
from jaxbound.optimize.tables import read_tables
from jaxbound.risk.diagnostics import diagnose
from jaxbound.risk.folds import Groups, Split, read_groups, split
from jaxbound.risk.inputs import (
    UNIT_RANGE,
    Rows,
    Scale,
    aligned,
    check_row_order,
    read_scale,
    read_setting,
)
from jaxbound.risk.ratio import odds
from jaxbound.risk.report import RiskReport


def estimate_risk(
    losses: Any,
    source_x: Any,
    target_x: Any,
    *,
    key: Any,
    delta: Any = 0.05,
    model: str = "auto",
    cross_fit: bool = True,
    folds: int = 5,
    source_groups: Any = None,
    target_groups: Any = None,
    loss_range: Any = UNIT_RANGE,
    target_losses: Any = None,
) -> RiskReport:
    """Estimates a model's risk on the target from its losses on the source.

    It fits a density ratio ŵ and a loss model m̂, applies them only to rows that they did not see,
    and forms mean m̂(X′) + mean ŵ(X)(ℓ − m̂(X)). It assumes covariate shift: the loss given the
    features is distributed alike in both populations. The two samples must be independent.

    Args:
        losses: The loss on each source row, shape (n,), of a model not trained on these rows.
        source_x: Source features, as for `density_ratio`.
        target_x: Target features, with the same columns and any number of rows.
        key: A random key, for the folds.
        delta: The probability that an interval misses.
        model: "linear" or "nonlinear", as for `density_ratio`. "auto" is linear unless nonlinear
            terms predict clearly better, decided separately for the ratio and the loss.
        cross_fit: Whether every row is evaluated, by models fitted to the other folds. Otherwise
            half of the rows are fitted and half evaluated.
        folds: The number of folds for cross-fitting.
        source_groups: A label for each source row, where rows come in dependent groups such as
            patients. A group stays in one fold, and the standard error allows for it.
        target_groups: Likewise for the target rows.
        loss_range: The least and the greatest loss that is possible, not merely observed.
        target_losses: The losses of any number of randomly chosen target rows, taken as
            independent. They are used only to test covariate shift.

    Returns:
        A `RiskReport`: the estimates, an asymptotic interval, diagnostics, and the finite-sample
        interval as a function of `ratio_error`.
    """
    choose("model", model, ("auto", "linear", "nonlinear"))
    key = need_key(key, "split the rows into folds")
    folds = whole_number("folds", folds, least=2, most=100)
    scale, scale_status = read_scale(loss_range)
    delta, delta_status = read_setting("delta", delta)
    check_row_order(source_x=source_x, losses=losses, source_groups=source_groups)
    check_row_order(target_x=target_x, target_groups=target_groups)
    (losses,), (target_losses,) = aligned(losses=losses), aligned(target_losses=target_losses)
    status = scale_status | delta_status | scale.check(losses=losses, target_losses=target_losses)

    tables = read_tables(source_x=source_x, target_x=target_x)
    n, m = tables.sizes
    if losses is None or len(losses) != n:
        got = "none" if losses is None else f"{len(losses):,}"
        raise ValueError(f"losses and source_x need the same length, but have {got} and {n:,}.")
    groups = (
        read_groups("source_groups", source_groups, n),
        read_groups("target_groups", target_groups, m),
    )
    least = max(4, folds if cross_fit else 0)
    for name, size, grouped in zip(("source", "target"), (n, m), groups, strict=True):
        count, unit = (size, "rows") if grouped is None else (len(grouped.sizes), "groups")
        if count < least:
            raise ValueError(f"The {name} needs at least {least} {unit} to split, but has {count}.")
    settings = (scale, delta, target_losses, status | tables.status, key)
    return _report(losses, tables.x, groups, *settings, model, folds if cross_fit else 0)


@partial(jax.jit, static_argnames=("model", "folds"))
def _report(
    losses: jax.Array,
    x: jax.Array,
    groups: tuple[Groups | None, Groups | None],
    scale: Scale,
    delta: Any,
    target_losses: Any,
    status: Any,
    key: jax.Array,
    model: str,
    folds: int,
) -> RiskReport:
    """`folds=0` stands for sample splitting."""
    source_key, target_key, model_key = jax.random.split(key, 3)
    n = len(losses)
    losses, x = poison((losses, x), status)
    source, target = split(source_key, n, groups[0]), split(target_key, len(x) - n, groups[1])
    unit = scale.to_unit(losses)

    # Fit 0 sees the first half of each sample. Fit k > 0 sees all but fold k.
    place = jnp.concatenate([source.place, target.place])
    half = jnp.concatenate([source.training, target.training])
    fold = 1 + place % folds if folds else jnp.zeros_like(place)
    seen = jnp.concatenate([half[None], fold != jnp.arange(1, folds + 1)[:, None]])
    in_target = is_second((n, len(x) - n))
    ratio_task = (in_target.astype(x.dtype), jax.vmap(balance, (None, 0))(in_target, seen))
    loss_task = (jnp.pad(unit, (0, len(x) - n)), (seen & ~in_target).astype(x.dtype))
    fits = jax.lax.map(
        lambda task: predict_folds(x, task[0], task[1], place % 3 == 1, model_key, model),
        jax.tree.map(lambda *both: jnp.stack(both), ratio_task, loss_task),
    )
    weights, predictions = odds(fits.logits[0]), jax.nn.sigmoid(fits.logits[1])

    def rows(weights: jax.Array, predictions: jax.Array, i: Any, j: Any) -> Rows:
        return Rows(unit[i], weights[i], predictions[i], predictions[n:][j], weights[n:][j])

    held_out = rows(weights[0], predictions[0], source.held_out, target.held_out)
    own = fold, jnp.arange(len(x))
    every = rows(weights[own], predictions[own], slice(n), slice(None))
    used = jnp.ones_like(half) if folds else ~half
    estimates, stderr = _estimates(every, source, target, used[:n], used[n:])

    estimate = estimates["estimate"]
    diagnostics, warnings = diagnose(
        every if folds else held_out,
        scale,
        tau=jnp.inf,
        delta=delta,
        target_losses=target_losses,
        believed=(estimate, estimate),
        stderr=stderr,
    )
    # The second part matters only for rare losses: with none seen, it is Wilson's z² / n.
    z = -ndtri(delta / 2)
    radius = jnp.hypot(z * stderr, z**2 / jnp.maximum(diagnostics.effective_sample_size, 1))
    lower, upper = _beyond_reach(every, used[:n], used[n:], estimate - radius, estimate + radius)
    report = RiskReport(
        **jax.tree.map(scale.from_unit, estimates | {"lower": lower, "upper": upper}),
        stderr=stderr * scale.span,
        weights=every.weights,
        target_weights=every.target_weights,
        held_out=held_out.map_losses(scale.from_unit),
        loss_range=scale,
        delta=delta,
        nonlinear=fits.nonlinear[0],
        diagnostics=diagnostics,
        status=status | warnings | flag(~jnp.all(fits.converged), Status.NOT_CONVERGED),
        notes=_notes(folds, grouped=bool(jax.tree.leaves(groups))),
    )
    return poison(_widen_if_poor(report), status)


def _estimates(
    rows: Rows, source: Split, target: Split, source_used: jax.Array, target_used: jax.Array
) -> tuple[dict[str, jax.Array], jax.Array]:
    """The four estimates on the rows used, and the standard error of the augmented one."""
    mean = partial(jnp.mean, where=source_used)
    corrections = rows.weights * (rows.losses - rows.source_predictions)
    estimate = jnp.mean(rows.target_predictions, where=target_used) + mean(corrections)
    weighted = mean(rows.weights * rows.losses)
    estimates = {
        "estimate": jnp.clip(estimate, 0, 1),
        "unweighted": jnp.mean(rows.losses),
        "importance_weighted": weighted,
        "self_normalized": weighted / jnp.maximum(mean(rows.weights), 1e-30),
    }
    variance = source.mean_variance(corrections, source_used)
    variance += target.mean_variance(rows.target_predictions, target_used)
    return estimates, jnp.sqrt(variance + 1e-20)


def _beyond_reach(
    rows: Rows, source_used: jax.Array, target_used: jax.Array, lower: jax.Array, upper: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The ends, allowing any loss on target rows whose weight exceeds every source row's."""
    largest = jnp.max(rows.weights, where=source_used, initial=0)
    unreached = rows.target_weights > largest
    mean = partial(jnp.mean, where=target_used)
    lower -= mean(unreached * rows.target_predictions)
    upper += mean(unreached * (1 - rows.target_predictions))
    return jnp.clip(lower, 0, 1), jnp.clip(upper, 0, 1)


def _widen_if_poor(report: RiskReport) -> RiskReport:
    """Under poor overlap the normal approximation fails, so take in the finite-sample interval."""
    safe = report.interval(0.0)
    poor = (report.status & Status.POOR_OVERLAP) > 0
    return dataclasses.replace(
        report,
        lower=jnp.where(poor, jnp.minimum(report.lower, safe.lower), report.lower),
        upper=jnp.where(poor, jnp.maximum(report.upper, safe.upper), report.upper),
    )


def _notes(folds: int, *, grouped: bool) -> tuple[str, ...]:
    fitted = f"cross-fitted over {folds} folds" if folds else "from one half of the rows"
    rows = "one row from each held-out group" if grouped else "a held-out half of the rows"
    return (
        f"The estimates are {fitted}. Their interval is asymptotic, not a guarantee.",
        f"The finite-sample intervals use {rows}. All assume covariate shift.",
    )
