"""Many TV distances from shared points, at a cost linear in the number of tasks.

The distances are between a few named laws, and from some of them to each component of a mixture.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbound.core import need_key
from jaxbound.core.devices import tuning
from jaxbound.core.gradients import clamp, graft
from jaxbound.distributions.blend import Blend
from jaxbound.distributions.finite import Table
from jaxbound.distributions.law import VANISHING, Law
from jaxbound.distributions.nudges import with_every_outcome
from jaxbound.divergences import deterministic
from jaxbound.divergences.methods import Options
from jaxbound.divergences.motion import motion_of
from jaxbound.divergences.problem import Problem
from jaxbound.divergences.sampling import Design, Points, first_order

Pairs = Sequence[tuple[int, int]]
_FEW_OUTCOMES = 24  # Up to this many are added one by one, which XLA vectorises across the rows.


class Distances(NamedTuple):
    """One value for each pair asked for, then K from each origin."""

    values: jax.Array
    errors: jax.Array
    converged: jax.Array


def is_sampled(laws: Sequence[Law]) -> bool:
    """Whether `distances` needs a key for these laws."""
    return not deterministic.is_solvable(laws)


def distances(
    named: Sequence[Law],
    mixture: Blend,
    pairs: Pairs,
    origins: Sequence[int],
    key: Any,
    options: Options,
) -> Distances:
    """TV for `pairs` of indices into `(*named, mixture)`, and from `origins` to each component."""
    laws, asked = [*named, mixture], _Asked(pairs, origins)
    for law in laws:
        if law.traits.refusal:
            raise ValueError(f"A distribution has no usable density: {law.traits.refusal}.")
    if all(isinstance(law, Table) for law in (*named, mixture.simplified())):
        found = _of_tables(named, mixture, asked)
    elif is_sampled(laws):
        key = need_key(key, "estimate distances between multivariate distributions by sampling")
        found = _by_sampling(laws, asked, key, options.budget or 2**14 * len(laws))
    else:
        *named, mixture = map(with_every_outcome, laws)
        found = _by_rule(named, mixture, asked, options)
    return Distances(
        clamp(found.values, 0, 1), jax.lax.stop_gradient(found.errors), found.converged
    )


class _Asked(NamedTuple):
    pairs: Pairs
    origins: Sequence[int]

    def apply(self, join: Any, named: Any, components: jax.Array, weights: jax.Array) -> jax.Array:
        """`join` of the two sides of each distance, in the order of `Distances`."""
        rows = [*named, weights @ components]
        between = [join(rows[i], rows[j])[None] for i, j in self.pairs]
        return jnp.concatenate([*between, *(join(rows[i], components) for i in self.origins)])


def table_tv(p: jax.Array, q: jax.Array, axis: int = -1) -> jax.Array:
    """The TV between masses along `axis`, with a zero derivative where two are equal."""
    total = (jnp.sign(p - q) * (p - q)).sum(axis)
    if p.shape[axis] <= _FEW_OUTCOMES:
        cells = (jnp.unstack(jax.lax.stop_gradient(side), axis=axis) for side in (p, q))
        total = graft(sum(jnp.abs(a - b) for a, b in zip(*cells, strict=True)), total)
    return total / 2


def _of_tables(named: Sequence[Any], mixture: Any, asked: _Asked) -> Distances:
    components = jnp.concatenate([table.probs for table in mixture.stacks])
    if len(sizes := {len(law.probs) for law in named} | {components.shape[1]}) > 1:
        raise ValueError(f"The distributions have different numbers of outcomes: {sorted(sizes)}.")
    values = asked.apply(table_tv, [law.probs for law in named], components, mixture.weights)
    return Distances(values, jnp.zeros_like(values), jnp.array(True))


def _by_rule(named: Sequence[Law], mixture: Blend, asked: _Asked, options: Options) -> Distances:
    def log_densities(params: Any, x: jax.Array, kind: int) -> jax.Array:
        named, mixture = params
        components = mixture.reduce_components(lambda logs, cost: logs((x, None)), kind)
        return jnp.concatenate([jnp.stack([law.log_density(x, kind) for law in named]), components])

    def terms(params: Any, logs: jax.Array, log_weight: jax.Array, x: jax.Array) -> jax.Array:
        own, parts = jnp.split(jnp.exp(logs), [len(named)])
        return asked.apply(jnp.subtract, own, parts, params[1].weights) / 2

    # A component with no weight still has a distance, so its atoms must be listed.
    even = dataclasses.replace(mixture, weights=jnp.ones_like(mixture.weights))
    problem = Problem((list(named), mixture), log_densities, terms, [*named, even], absolute=True)
    sums, converged = deterministic.solve(problem, options.budget, options.dtype)
    values = sums.values
    if any(law.traits.moving for law in problem.laws):
        own, parts = jnp.split(sums.masses, [len(named)])
        values = graft(values, values - asked.apply(jnp.add, own, parts, mixture.weights) / 2)
    return Distances(values, sums.errors, converged)


def _by_sampling(laws: list[Any], asked: _Asked, key: jax.Array, budget: int) -> Distances:
    """Pairs use all the points. Components use TV = 1 - E_p min(1, q/p) on the points of p alone,
    which stays in [0, 1] even when no point falls inside a narrow component."""
    design, motion = Design.of(laws, budget, quasi=True), motion_of(laws)
    pairs, origins = asked.pairs, [row % len(laws) for row in asked.origins]

    def replicates(key: jax.Array) -> Any:
        points = design.points(laws, motion, key)
        masses = jnp.exp(first_order(points.logs))
        gaps = jnp.stack([masses[i] - masses[j] for i, j in pairs])
        overlaps = [_overlaps(laws[-1], points, row, design) for row in origins]
        means = map(design.by_replicate, (jnp.sign(gaps) * gaps, masses, points.lost * 1.0))
        return *means, 1 - jnp.hstack(overlaps)

    gaps, masses, lost, parts = design.repeat(replicates, key)
    # ∫|p - q| / ∫(p + q) is exact when p and q are equal, and when they are disjoint.
    totals = jnp.stack([masses[:, i] + masses[:, j] for i, j in pairs], 1)
    ratio = gaps.mean(0) / totals.mean(0)
    values = graft(ratio, (gaps - totals if motion else gaps).mean(0) / 2)
    spread = design.stderr(jnp.hstack([(gaps - ratio * totals) / 2, parts]))
    values = jnp.append(values, parts.mean(0))
    errors = jnp.hypot(spread, values / (design.replicates * design.length)) + lost.mean()
    return Distances(values, errors, design.balanced(masses) & (lost.mean() < 1e-3))


def _overlaps(mixture: Blend, points: Points, row: int, design: Design) -> jax.Array:
    """∫ min(p, q) for each component q, by replicate, where p is the law in `row`."""
    size = design.together * design.length
    own = slice(row * size, (row + 1) * size)
    log_p = (points.logs[row] - points.log_weight)[own]
    log_p = jnp.where(log_p > VANISHING / 2, log_p, 0)
    fixed = jax.lax.stop_gradient(log_p)
    slope = points.log_slope[own]
    kinds = None if isinstance(points.kind, int) else points.kind[own]
    rows = ((points.x[own], kinds), fixed - slope, log_p - fixed + slope)

    def reduce(log_densities: Any, cost: int) -> jax.Array:
        def block(rows: Any) -> jax.Array:
            logs = log_densities(rows[0])
            shift, ceiling = (row.astype(logs.dtype) for row in rows[1:])
            return jnp.exp(jnp.minimum(logs - shift, ceiling)).sum(1).astype(float)

        length = min(2 ** (max(tuning().block // cost, 32).bit_length() - 1), design.length)
        blocks = jax.tree.map(lambda a: a.reshape(-1, length, *a.shape[1:]), rows)
        sums = jax.lax.map(jax.checkpoint(block, prevent_cse=False), blocks)
        return sums.reshape(design.together, -1, sums.shape[1]).sum(1).T / design.length

    return first_order(mixture.reduce_components(reduce, points.kind).T)
