"""Adaptive quadrature on the real line.

A first pass, with no derivatives, splits panels until each is smooth. It gives the value. A
derivative is that of the same rule on the panels that were accepted. Both passes stop when they
are done, so the budget limits the work and does not set it. The least budgets leave no room
to split, so a single pass gives the value and its derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core.devices import tuning
from jaxbound.core.gradients import graft
from jaxbound.core.staging import largest, sum_over
from jaxbound.distributions.kernels import settled
from jaxbound.distributions.law import CONTINUOUS, VANISHING
from jaxbound.divergences import mesh, panels
from jaxbound.divergences.motion import Motion, carry, motion_of
from jaxbound.divergences.problem import Problem, Sums

_ONE_PASS = 16  # A budget of this many panels leaves no room to split.
_MOST_PANELS = 2**16
_PROBES = np.minimum(np.arange(9), 2)  # Which of three probes each of a cap's nodes evaluates.


class _State(NamedTuple):
    taken: jax.Array  # Panels evaluated: the first panels in order, then the queue.
    queued: jax.Array
    accepted: jax.Array
    queue: jax.Array
    kept: jax.Array
    sums: Sums


def integrate(problem: Problem, budget: int | None, tolerance: float) -> Sums:
    """The problem's integrals over its continuous part, with at most about `budget` points."""
    places, widths = mesh.anchors(problem)
    most = min(256 + 24 * len(places), _MOST_PANELS)
    if budget is not None:
        merged = budget <= 9 * mesh.FEWEST_PANELS and not problem.unbounded
        least = mesh.FEWEST_PANELS if merged else _ONE_PASS
        most = min(max(budget // 9, 32 if problem.has_poles else least), 16 * _MOST_PANELS)
    cells = mesh.cells(problem, places, widths, most)
    sums = _over_cells(problem, cells, most, tolerance)
    if problem.unbounded:  # However little mass the budget does not reach, its term may be huge.
        sums = sums._replace(errors=jnp.where(cells.ends[-1] > most, jnp.inf, sums.errors))
    return sums


def _over_cells(problem: Problem, cells: mesh.Cells, most: int, tolerance: float) -> Sums:
    motion, zeros = motion_of(problem.laws, problem.breaks), problem.zeros()
    first = jnp.minimum(cells.ends[-1], most).astype(int)
    assess = functools.partial(_assess, tolerance, tolerance / jnp.maximum(100, 3 * first), cells)
    # Panels evaluated together. Many integrals mean fewer, so that they stay in the cache.
    size = min(max(tuning().block // (64 * len(zeros.values)), 1), tuning().panels, most)
    if most == size <= _ONE_PASS:
        index = jnp.arange(size)
        parts = assess(problem, motion, cells.panels(jnp.minimum(index, first - 1)))[0]
        return _total(parts, index < first)

    fixed = problem._replace(params=jax.lax.stop_gradient(problem.params))
    state = _refine(functools.partial(assess, fixed, None), cells, zeros, first, most, size)

    def chunk(i: jax.Array, params: Any, motion: Any, cells: Any, kept: Any, count: Any) -> Any:
        index = i * size + jnp.arange(size)
        rows = kept[jnp.minimum(index, count - 1)]
        terms, masses = _evaluate(problem._replace(params=params), motion, cells, rows)
        return _total((_integrals(problem, terms), panels.integral(masses)), index < count)

    chunks = -(-state.accepted // size)
    values, masses = sum_over(
        chunk, chunks, problem.params, motion, cells, state.kept, state.accepted
    )
    sums = state.sums
    return Sums(graft(sums.values, values), graft(sums.masses, masses), sums.errors)


def _refine(
    assess: Callable[..., Any], cells: mesh.Cells, zeros: Sums, first: Any, most: int, size: int
) -> _State:
    def step(state: _State) -> _State:
        index = state.taken + jnp.arange(size)
        total = first + state.queued
        real = index < total
        index = jnp.minimum(index, total - 1)
        rows = jnp.where((index < first)[:, None], cells.panels(index), state.queue[index - first])
        parts, rough, quarters = assess(rows)
        rough &= real
        slot = state.queued + 4 * (jnp.cumsum(rough) - 1)
        split = rough & (first + slot + 4 <= most) & (rows[:, 2] - rows[:, 1] > 1e-9)
        accept = real & ~split
        slots = jnp.where(split[:, None], slot[:, None] + np.arange(4), most)
        places = jnp.where(accept, state.accepted + jnp.cumsum(accept) - 1, most)
        return _State(
            taken=state.taken + real.sum(),
            queued=state.queued + 4 * split.sum(),
            accepted=state.accepted + accept.sum(),
            queue=state.queue.at[slots].set(quarters, mode="drop"),
            kept=state.kept.at[places].set(rows, mode="drop"),
            sums=state.sums.plus(_total(parts, accept)),
        )

    zero, empty = jnp.zeros((), int), jnp.zeros((most, 3))
    start = _State(zero, zero, zero, empty, empty, zeros)
    return jax.lax.while_loop(lambda s: largest(s.taken < first + s.queued), step, start)


def _assess(
    tolerance: float,
    least: jax.Array,
    cells: mesh.Cells,
    problem: Problem,
    motion: Motion | None,
    rows: jax.Array,
) -> tuple[Sums, jax.Array, jax.Array]:
    """Each panel's sums, whether it is too rough for them, and the children that it would have."""
    terms, masses = _evaluate(problem, motion, cells, rows)
    values, found = _integrals(problem, terms), panels.integral(masses)
    terms, masses = jax.lax.stop_gradient((terms, masses))
    errors = panels.roughness(terms)
    rough = (panels.roughness(masses) > tolerance * found + least).any(0)
    if not problem.absolute:  # Otherwise the terms are differences of the masses.
        rough |= (errors > tolerance * (jnp.abs(values) + found.max(0)) + least).any(0)
    errors = jnp.where(rough, errors, errors / 4)  # A smooth panel's series falls on.
    if problem.absolute:
        errors += jnp.where(rough, 0, panels.kink_error(terms))
    if problem.unbounded:
        values, errors = _beyond(cells, rows, terms, masses[0], values, errors)
    return Sums(values, found, errors), rough, _quarters(rows, terms, masses)


def _total(parts: Any, counted: jax.Array) -> Any:
    return jax.tree.map(lambda part: jnp.where(counted, part, 0).sum(-1), parts)


def _integrals(problem: Problem, terms: jax.Array) -> jax.Array:
    return panels.absolute_integral(terms) if problem.absolute else panels.integral(terms)


def _evaluate(
    problem: Problem, motion: Motion | None, cells: mesh.Cells, rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The terms and the densities at each panel's nodes, times dx by the panel's coordinate."""
    cell, low, high = cells.at(rows[:, :1]), rows[:, 1:2], rows[:, 2:]
    anchor, scale, pole = cell.anchor, cell.scale, cell.pole & problem.has_poles
    t = low * (1 - panels.NODES) / 2 + high * (1 + panels.NODES) / 2
    cap = pole & (high <= 0)
    # Probes that are far apart magnify rounding less, and there is room for them beside zero.
    probes = _PROBES * jnp.maximum(jnp.minimum(cell.base, cell.reach) / 24, 1)
    x = anchor + scale * (jnp.exp(jnp.where(cap, probes, t)) - ~pole)
    moved, log_slope = carry(motion, x.ravel(), CONTINUOUS)
    logs = problem.log_densities(problem.params, moved, CONTINUOUS) + log_slope
    log_weight = jnp.log(jnp.abs(scale) * (high - low) / 2) + t
    if problem.has_poles:
        # x has been rounded. Using the t that it really has keeps a singular density smooth.
        actual = jnp.log(jnp.where(pole, (x - anchor) / scale, 1))
        log_weight += jnp.where(pole & ~cap, actual - t, 0)
        logs = logs.reshape(-1, *t.shape)
        logs = jnp.where(cap, _extrapolate(logs, jnp.where(cap, actual, _PROBES), t), logs)
    # XLA does not vectorise a loop over nine nodes, so the exponentials run over all panels' nodes.
    log_weight = settled(log_weight.ravel())
    logs = logs.reshape(len(logs), -1) + log_weight
    terms = problem.terms(problem.params, logs, log_weight + log_slope, x.ravel())
    return terms.reshape(-1, *t.shape), jnp.exp(logs).reshape(-1, *t.shape)


def _extrapolate(logs: jax.Array, probes: jax.Array, t: jax.Array) -> jax.Array:
    """Log densities nearer to a pole than floats resolve: a parabola in t through three probes.

    That is exact for power laws and log-normals. Gamma(0.01) has a tenth of its mass there.
    """
    first = logs[..., :1]
    usable = (logs[..., :3] > VANISHING / 2).all(-1, keepdims=True)
    a, b, c = jnp.split(jnp.where(usable, logs[..., :3], 0), 3, -1)
    u, v, w = jnp.split(probes[:, :3], 3, -1)
    slope = (b - a) / (v - u)
    bend = ((c - b) / (w - v) - slope) / (w - u)
    bend = jnp.where(bend * (v - u) ** 2 < -1e-6, bend, 0)  # Any less may be rounding.
    return jnp.where(usable, jnp.maximum(a + (t - u) * (slope + bend * (t - v)), VANISHING), first)


def _quarters(rows: jax.Array, terms: jax.Array, masses: jax.Array) -> jax.Array:
    """Four children for each panel. A long panel is cut finest at its heavier end."""
    cell, low, high = jnp.split(rows, 3, 1)
    length = high - low
    near = jnp.minimum(length * np.arange(5) / 4, np.array([0, 1.5, 5, 16, np.inf]))
    near = jnp.maximum(near, length * np.array([0, 0, 0, 0.25, 1]))
    weight = masses.max(0) + jnp.abs(terms).max(0)
    left = weight[:, :4].sum(1, keepdims=True) > weight[:, 5:].sum(1, keepdims=True)
    cuts = jnp.hstack([low, jnp.where(left, low + near, high - near[:, ::-1])[:, 1:-1], high])
    return jnp.stack([jnp.broadcast_to(cell, (len(rows), 4)), cuts[:, :-1], cuts[:, 1:]], -1)


def _beyond(
    cells: mesh.Cells, rows: jax.Array, terms: jax.Array, mass: jax.Array, values: Any, errors: Any
) -> tuple[jax.Array, jax.Array]:
    """Accounts for what lies past the last node of a tail, or past the nearest node to a pole.

    The integral diverges if the term has outgrown the density there, and still does not decay.
    """
    cell, low, high = cells.at(rows[:, 0]), rows[:, 1], rows[:, 2]
    tail, floor = cell.is_tail(high), cell.pole & (low == 0)
    last = jnp.abs(jnp.where(tail, terms[..., -1], terms[..., 0]))
    previous = jnp.abs(jnp.where(tail, terms[..., -2], terms[..., 1]))
    half = (high - low) / 2
    decay = jnp.log(previous / last) / (half * (panels.NODES[1] + 1))
    steep = (last > 1e8 * jnp.where(tail, mass[:, -1], mass[:, 0])) & (last > 1e-200)
    rest = jnp.where(
        (tail | (floor & steep)) & (last > 0), last / half / jnp.maximum(decay, 1e-3), 0
    )
    diverges = (tail | floor) & steep & (decay < 1e-3)
    # Only a power law is sure to go on as it began. Whatever a cap's bend adds may be wrong.
    bend = jnp.abs(jnp.log(mass[:, 0] / mass[:, 4] * (mass[:, 8] / mass[:, 4]))) / (2 * half**2)
    doubt = jnp.where(cell.pole & (high <= 0) & (bend < jnp.inf), bend * (low + half) ** 2, 0)
    return jnp.where(diverges, jnp.inf, values), errors + rest + jnp.minimum(doubt, 1) * abs(values)
