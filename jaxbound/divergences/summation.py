"""Sums over atoms: those that the laws list, and those on the integers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core.gradients import graft
from jaxbound.core.staging import largest, sum_over
from jaxbound.distributions.law import ATOM
from jaxbound.divergences.problem import Problem, Sums

_RUN = 32  # Terms evaluated together.
_RESOLUTION = 128  # The stride is one part in this many of the distance to the nearest bump.
_FARTHEST = 1e11  # Past this, log-gamma differences lose their digits even in float64.


def sum_listed(problem: Problem, *, skip_integers: bool) -> Sums:
    """The exact sum over the laws' listed atoms. An atom listed many times shares out one count."""
    laws = jax.lax.stop_gradient(list(problem.laws))
    x, masses = (jnp.concatenate(c) for c in zip(*(law.atoms() for law in laws), strict=True))
    total = sum(jnp.exp(law.log_density(x, ATOM)) for law in laws)
    counted = (total > 0) & ~(x == jnp.round(x)) if skip_integers else total > 0
    return _weighted(problem, x, jnp.where(counted, masses / total, 0))[0]


def _weighted(problem: Problem, x: jax.Array, weights: jax.Array) -> tuple[Sums, jax.Array]:
    log_weight = jnp.log(weights)
    logs = problem.log_densities(problem.params, x, ATOM) + log_weight
    terms = problem.terms(problem.params, logs, log_weight, x)
    terms = jnp.sign(terms) * terms if problem.absolute else terms
    return Sums(terms.sum(1), jnp.exp(logs).sum(1), jnp.zeros(len(terms))), terms


class _State(NamedTuple):
    taken: jax.Array
    start: jax.Array
    runs: jax.Array
    sums: Sums
    last: jax.Array  # The last two runs' sums of each term, per e-fold of distance.
    finished: jax.Array


def sum_lattice(problem: Problem, budget: int | None) -> Sums:
    """The sum over the integers, marching up from the least until nothing is left.

    Near a narrow bump every integer is a term. Elsewhere one term stands for an odd number of
    integers around it, so a support of any size takes a few thousand terms.
    """
    centres, widths = problem.landmarks()
    exact = [law.atoms()[0] for law in jax.lax.stop_gradient(list(problem.laws))]
    centres = jnp.concatenate([centres, *exact, jnp.asarray(problem.breaks, float)])
    widths = jnp.pad(widths, (0, len(centres) - len(widths)))
    placed = centres < jnp.inf
    beyond = jnp.where(placed, centres + widths, -jnp.inf).max() + 1
    least = jnp.maximum(problem.hull()[0], (centres - 1e3 * widths).min() - 1e3)
    least = jnp.where(problem.hull()[0] > -jnp.inf, problem.hull()[0], least)
    most = 512 + 32 * min(len(centres), 1024) if budget is None else min(budget // _RUN + 1, 2**20)
    fixed = problem._replace(params=jax.lax.stop_gradient(problem.params))

    def run(problem: Problem, start: jax.Array, stride: jax.Array) -> tuple[Sums, jax.Array]:
        x = start + (stride - 1) // 2 + stride * np.arange(_RUN)
        return _weighted(problem, x, jnp.full(_RUN, stride))

    def active(state: _State) -> jax.Array:
        return ~state.finished & (state.taken < most) & (state.start < _FARTHEST)

    def step(state: _State) -> _State:
        distance = (widths + jnp.abs(state.start - centres)).min()
        stride = jnp.where(
            active(state), jnp.maximum(2 * (distance // (2 * _RESOLUTION)) - 1, 1), 0
        )
        sums, terms = run(fixed, state.start, stride)
        bends = jnp.abs(jnp.diff(terms, 2)).sum(1) / 8
        sums = sums._replace(errors=jnp.where(stride > 1, bends, 0))
        size = jnp.abs(sums.values) * jnp.maximum(distance / (_RUN * stride), 1)
        start = state.start + _RUN * stride
        spent = ~(jnp.maximum(size.max(), sums.masses.max()) > 1e-13) & ~(state.start <= beyond)
        return _State(
            taken=state.taken + active(state),
            start=start,
            runs=state.runs.at[state.taken].set(jnp.stack([state.start, stride]), mode="drop"),
            sums=state.sums.plus(sums),
            last=jnp.where(active(state), jnp.stack([state.last[1], size]), state.last),
            finished=state.finished | (active(state) & spent),
        )

    zeros = problem.zeros()
    last = jnp.zeros((2, len(zeros.values)))
    state = _State(
        jnp.zeros((), int), jnp.floor(least), jnp.zeros((most, 2)), zeros, last, jnp.array(False)
    )
    state = jax.lax.while_loop(lambda state: largest(active(state)), step, state)

    def term(i: jax.Array, params: Any, runs: jax.Array) -> Any:
        return run(problem._replace(params=params), *runs[i])[0][:2]

    values, masses = sum_over(term, state.taken, problem.params, state.runs)
    sums = state.sums
    if problem.unbounded:
        level = (state.last[1] >= 0.999 * state.last[0]) & (state.last[1] > 1e-6)
        diverges = (state.start >= _FARTHEST) & (state.start > 1e3 * beyond) & level
        sums = sums._replace(values=jnp.where(diverges, jnp.inf, sums.values))
    errors = sums.errors + jnp.where(state.finished, 0, 20 * state.last[1])
    return Sums(graft(sums.values, values), graft(sums.masses, masses), errors)
