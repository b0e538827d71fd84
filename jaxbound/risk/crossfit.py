"""From losses and two feature tables to a report on the target risk."""

import dataclasses
import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from jaxbound.core import Status, check_row_order, choose, flag, need_key, poison, whole_number
from jaxbound.optimize.classifier import balance, is_second, misses_shift, predict_folds
from jaxbound.optimize.fence import fit_fence
from jaxbound.optimize.loop import select
from jaxbound.optimize.tables import read_tables
from jaxbound.risk.diagnostics import MISSED_SHIFT, diagnose
from jaxbound.risk.folds import Groups, Split, read_groups, split
from jaxbound.risk.inputs import (
    UNIT_RANGE,
    Rows,
    Scale,
    aligned,
    read_scale,
    read_settings,
)
from jaxbound.risk.ratio import odds
from jaxbound.risk.reach import allowances, outside_support, unreached_rows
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
        model: "linear" or "nonlinear", as for `density_ratio`. "auto" fits both. It reports the
            linear estimates, with an interval that also contains the nonlinear one's. If the linear
            estimate lies outside the latter, it reports the nonlinear results.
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
    (delta,), delta_status = read_settings(delta=delta)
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
    x = fit_fence(x, half)(x)
    fold = 1 + place % folds if folds else jnp.zeros_like(place)
    seen = jnp.concatenate([half[None], fold != jnp.arange(1, folds + 1)[:, None]])
    in_target = is_second((n, len(x) - n))
    ratio_task = (in_target.astype(x.dtype), jax.vmap(balance, (None, 0))(in_target, seen))
    loss_task = (jnp.pad(unit, (0, len(x) - n)), (seen & ~in_target).astype(x.dtype))
    fits = jax.lax.map(
        lambda task: predict_folds(x, task[0], task[1], place % 3 == 1, model_key, model),
        jax.tree.map(lambda *both: jnp.stack(both), ratio_task, loss_task),
    )
    used = jnp.ones_like(half) if folds else ~half
    source_rows, target_rows = (
        (slice(n), slice(None)) if folds else (source.held_out, target.held_out)
    )
    outside = outside_support(x[:n], x[n:], odds(fits.logits[0, 0, 0, n:]), groups)[target_rows]

    def rows(logits: jax.Array, i: Any, j: Any) -> Rows:
        weights, predictions = odds(logits[0]), jax.nn.sigmoid(logits[1])
        return Rows(unit[i], weights[i], predictions[i], predictions[n:][j], weights[n:][j])

    # The guarantee needs a form that was chosen without the held-out rows.
    first_fit = jnp.where(fits.clearly_better[:, None], fits.logits[:, -1, 0], fits.logits[:, 0, 0])
    held_out = rows(first_fit, source.held_out, target.held_out)

    def assess(form: jax.Array) -> RiskReport:
        logits = fits.logits[:, form, fold, jnp.arange(len(x))]
        every = rows(logits, slice(n), slice(None))
        estimates, stderr = _estimates(every, source, target, used[:n], used[n:])
        estimate = estimates["estimate"]
        evaluated = rows(logits, source_rows, target_rows)
        diagnostics, warnings = diagnose(
            evaluated,
            scale,
            tau=jnp.inf,
            delta=delta,
            target_losses=target_losses,
            believed=(estimate, estimate),
            stderr=stderr,
            outside=outside,
        )
        missed = misses_shift(x, (n, len(x) - n), lambda rows: logits[0, rows])
        warnings |= flag(missed, MISSED_SHIFT)
        warnings |= flag(~jnp.all(fits.converged[:, form]), Status.NOT_CONVERGED)
        # Either sample may lack a rare kind of row: a loss in the source, or in the target a row of
        # unusual predicted loss. With none seen, their share is at most Wilson's z² / n.
        z = -ndtri(delta / 2)
        unusual = jnp.max(abs(every.source_predictions - jnp.mean(every.target_predictions)))
        rare = jnp.hypot(
            1 / jnp.maximum(diagnostics.effective_sample_size, 1),
            unusual / (target.size if folds else len(target.held_out)),
        )
        radius = jnp.hypot(z * stderr, z**2 * rare)
        below, above = allowances(evaluated, unreached_rows(evaluated, outside), z)
        ends = jnp.clip(jnp.stack([estimate - radius - below, estimate + radius + above]), 0, 1)
        report = RiskReport(
            **jax.tree.map(scale.from_unit, estimates | {"lower": ends[0], "upper": ends[1]}),
            stderr=stderr * scale.span,
            weights=every.weights,
            target_weights=every.target_weights,
            held_out=held_out.map_losses(scale.from_unit),
            loss_range=scale,
            delta=delta,
            nonlinear=jnp.any(fits.nonlinear[:, form]),
            diagnostics=diagnostics,
            status=status | warnings,
            notes=_notes(folds, grouped=bool(jax.tree.leaves(groups))),
        )
        return _widen_if_poor(report)

    reports = jax.lax.map(assess, jnp.arange(fits.logits.shape[1]))
    simple, best = (jax.tree.map(operator.itemgetter(form), reports) for form in (0, -1))
    return poison(_cross_checked(simple, best), status)


def _cross_checked(simple: RiskReport, best: RiskReport) -> RiskReport:
    """The simpler model's report with an interval that holds both, unless the other refutes it."""
    kept = dataclasses.replace(
        _widened(simple, best), status=simple.status | (best.status & Status.POOR_OVERLAP)
    )
    refuted = (simple.estimate < best.lower) | (simple.estimate > best.upper)
    return select(refuted, best, kept)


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


def _widen_if_poor(report: RiskReport) -> RiskReport:
    """Under poor overlap the normal approximation fails, so take in the finite-sample interval."""
    poor = (report.status & Status.POOR_OVERLAP) > 0
    return select(poor, _widened(report, report.interval(0.0)), report)


def _widened(report: RiskReport, other: Any) -> RiskReport:
    lower, upper = jnp.minimum(report.lower, other.lower), jnp.maximum(report.upper, other.upper)
    return dataclasses.replace(report, lower=lower, upper=upper)


def _notes(folds: int, *, grouped: bool) -> tuple[str, ...]:
    fitted = f"cross-fitted over {folds} folds" if folds else "from one half of the rows"
    rows = "one row from each held-out group" if grouped else "a held-out half of the rows"
    return (
        f"The estimates are {fitted}. Their interval is asymptotic, not a guarantee.",
        f"The finite-sample intervals use {rows}. All assume covariate shift.",
    )
