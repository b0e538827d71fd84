"""How far apart the tasks of one distribution lie: variability, diameter and boundedness."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import Result, Status, flag, optional_key, result, table
from jaxbound.core.gradients import spoil
from jaxbound.core.staging import in_float64
from jaxbound.distributions.boxes import Box, box
from jaxbound.distributions.mixture import working_dtype
from jaxbound.divergences.shared import table_tv
from jaxbound.epistemic import cells
from jaxbound.epistemic.tasks import Tasks, require_tasks

_MOST_ENUMERATED = 22  # Outcomes, of which every subset is tried.
_MOST_EIGENVALUES = 2048
_MOST_COUNTS = 512  # Integers in a support whose least mass is looked for.
_STARTS = 16
_CANDIDATES = 16  # Far pairs that a search on the table hands on, to be measured accurately.


@result
class Variability(Result):
    """A bracket on V = sup_A Var Q(A). The ends are equal where V is exact.

    Attributes:
        lower: The variance of Q(A) for the best set A that was found.
        upper: The least of M2, diam²/4 and a spectral bound.
        status: `Status` bits.
    """

    lower: jax.Array
    upper: jax.Array
    status: jax.Array

    def __str__(self) -> str:
        rows = [("lower", self.lower), ("upper", self.upper), ("status", self.message)]
        return table("Variability V", rows, ["V gives no guarantee on the tail of the error."])


@result
class Boundedness:
    """The greatest b for which tasks are b-bounded. Zero means that they are not bounded.

    Attributes:
        first_order: Every task of positive weight has a weight from b to 1 - b.
        second_order: Every task gives each non-empty proper subset of its support from b to 1 - b.
    """

    first_order: jax.Array
    second_order: jax.Array


def variability(tasks: Tasks, *, key: jax.Array | None = None) -> Variability:
    """The variability V = sup_A Var Q(A): the greatest variance over tasks of a set's probability.

    It is exact for categorical tasks with up to 22 outcomes, and for tasks on a segment, such as
    two tasks. Otherwise it is bracketed. Counts are compared on 8,192 consecutive integers and on
    draws beyond them, and other tasks on 16,384 Sobol points, whose error both ends inherit.

    Args:
        tasks: The tasks. With covariates, A ranges over sets of pairs of a point and an outcome.
        key: Scrambles the points. By default the scramble is fixed.
    """
    return _variability(box(require_tasks("tasks", tasks).barycenter), optional_key(key))


def diameter(tasks: Tasks, *, key: jax.Array | None = None) -> jax.Array:
    """The greatest TV between two tasks of positive weight.

    It is exact for categorical tasks. For others it is a **lower bound**: the distance, as by `tv`,
    of the best pair that a search on shared Sobol points finds. A sample's diameter understates its
    population's.

    Args:
        tasks: The tasks.
        key: Scrambles the points. By default the scramble is fixed.
    """
    boxed = box(require_tasks("tasks", tasks).barycenter)
    return _diameter(boxed, optional_key(key), working_dtype())


def boundedness(tasks: Tasks) -> Boundedness:
    """First- and second-order boundedness, reading the tasks as distinct and as a population.

    Only categorical tasks, and those on at most 512 consecutive integers, count as second-order
    bounded. With covariates, the least b is given.
    """
    return _boundedness(box(require_tasks("tasks", tasks).barycenter))


def beta(source: Tasks, target: Tasks) -> jax.Array:
    """β = (1 - b_target)/b_source, from first-order boundedness. It is infinite if b_source is 0.

    If every target task is also a source task, and none is listed twice in the target, none has
    more than β times its source weight.
    """
    source, target = require_tasks("source", source), require_tasks("target", target)
    return _beta(box(source.barycenter), box(target.barycenter))


@jax.jit
def _beta(source: Box, target: Box) -> jax.Array:
    return (1 - _boundedness(target).first_order) / _boundedness(source).first_order


@jax.jit
def _variability(boxed: Box, key: Any) -> Variability:
    def bracket(boxed: Box, key: jax.Array) -> Variability:
        batch = cells.as_blends(boxed)
        weights, bad = cells.task_weights(batch), ~cells.all_valid(batch)
        masses = cells.masses([batch], key, 2**14)
        gaps = masses - weights @ masses
        fixed = jax.lax.stop_gradient((gaps, weights))
        exact = gaps.shape[1] <= _MOST_ENUMERATED
        best = _enumerate(*fixed) if exact else _climb(*fixed, key)
        upper = lower = weights @ (gaps @ best) ** 2
        if not exact:
            upper = _ceiling(masses, weights)
            upper = jnp.where(upper < lower * (1 + 1e-6), lower, upper)
        ends = (spoil(end, bad, batch.law) for end in (lower, upper))
        return Variability(*ends, status=flag(bad, Status.INVALID_PARAMETERS))  # type: ignore[misc]

    return in_float64(bracket, boxed, cells.key_or_fixed(key))


def _enumerate(gaps: jax.Array, weights: jax.Array) -> jax.Array:
    """The set with the greatest aᵀΣa. Half of the outcomes index rows, and half index columns."""
    size, half = gaps.shape[1], gaps.shape[1] // 2
    covariance = gaps.T @ (weights[:, None] * gaps)
    bits = np.arange(size)
    left = (np.arange(2**half)[:, None] >> bits & 1).astype(float)
    # A set and its complement vary alike, so the last outcome stays out.
    right = (np.arange(2 ** (size - half - 1))[:, None] << half >> bits & 1).astype(float)
    own = [(sets @ covariance * sets).sum(1) for sets in (left, right)]
    variances = own[0][:, None] + own[1] + 2 * left @ covariance @ right.T
    i, j = jnp.unravel_index(variances.argmax(), variances.shape)
    return jnp.asarray(left)[i] + jnp.asarray(right)[j]


def _climb(gaps: jax.Array, weights: jax.Array, key: jax.Array) -> jax.Array:
    """A set that no linearised step and no single flip improves, from several starts."""
    own = weights @ gaps**2
    outliers = jnp.argsort(-weights * jnp.abs(gaps).sum(1) ** 2)[:_STARTS]
    blends = jax.random.normal(key, (_STARTS, len(gaps))) * jnp.sqrt(weights)
    starts = (jnp.concatenate([gaps[outliers], blends @ gaps]) > 0).astype(float)

    def step(state: Any) -> Any:
        count, sets, last, _ = state
        moves = sets @ gaps.T
        slopes = (moves * weights) @ gaps
        jumped = (slopes > 0).astype(float)
        gains = 2 * (1 - 2 * sets) * slopes + own
        flip = (jnp.arange(len(own)) == gains.argmax(1)[:, None]) & (gains > 0)
        stuck = (jumped == sets).all(1, keepdims=True)
        variances = moves**2 @ weights
        rising = (variances > last * (1 + 1e-6)).any()
        return count + 1, jnp.where(stuck, jnp.abs(sets - flip), jumped), variances, rising

    start = (0, starts, -jnp.ones(len(starts)), True)
    _, sets, variances, _ = jax.lax.while_loop(lambda s: s[3] & (s[0] < 64), step, start)
    return sets[variances.argmax()]


def _ceiling(masses: jax.Array, weights: jax.Array) -> jax.Array:
    """min(M2, λ/4, diam²/4), where λ is the top eigenvalue of √(wᵢwⱼ) ∫ dᵢdⱼ/q̄."""
    centre = weights @ masses
    bound = weights @ table_tv(centre, masses) ** 2
    fixed, alive = jax.lax.stop_gradient(masses), weights > 0
    if min(masses.shape) <= _MOST_EIGENVALUES:
        scaled = (masses - centre) / jnp.sqrt(jnp.where(centre > 1e-100, centre, 1))
        scaled *= jnp.where(alive, jnp.sqrt(jnp.where(alive, weights, 1)), 0)[:, None]
        scaled = scaled if len(scaled) <= scaled.shape[1] else scaled.T
        held = jax.lax.stop_gradient(scaled)
        top = jnp.linalg.eigh(held @ held.T)[1][:, -1]
        bound = jnp.minimum(bound, ((top @ scaled) ** 2).sum() / 4)
    found, partners = cells.farthest(fixed, alive, 2 * jnp.sqrt(jax.lax.stop_gradient(bound)))
    row = found.argmax()
    width = table_tv(masses[row], masses[partners[row]])
    return jnp.minimum(bound, width**2 / 4)


@functools.partial(jax.jit, static_argnums=2)
def _diameter(boxed: Box, key: Any, dtype: str) -> jax.Array:
    def measure(boxed: Box, key: jax.Array) -> jax.Array:
        batch = cells.as_blends(boxed)
        fixed = jax.lax.stop_gradient(batch)
        masses = cells.masses([fixed], key, 2**12).astype(dtype)
        found, partners = cells.farthest(masses, cells.task_weights(fixed) > 0, 1 - 1e-7)
        exact = cells.is_tabular([batch])
        rows = found.argmax()[None] if exact else jnp.argsort(-found)[:_CANDIDATES]
        widest = cells.between([batch, batch], [rows, partners[rows]], key, dtype).max()
        return spoil(widest, ~cells.all_valid(batch), batch.law)

    return in_float64(measure, boxed, cells.key_or_fixed(key))


@jax.jit
def _boundedness(boxed: Box) -> Boundedness:
    def bounds(boxed: Box) -> Boundedness:
        batch = cells.as_blends(boxed)
        weights, second = cells.task_weights(batch), jnp.zeros(())
        if cells.is_tabular([batch]):
            probs = jnp.concatenate([stack.probs for stack in batch.law.stacks], -2)
            second = _least_mass(probs, weights)
        elif cells.is_integer([batch.law]):
            points, (low, high) = math.prod(batch.shape), batch.map(lambda law: law.hull())
            probs = points * cells.masses(
                [batch], cells.key_or_fixed(None), 4 * _MOST_COUNTS * points
            )
            second = jnp.where((high - low < _MOST_COUNTS).all(), _least_mass(probs, weights), 0)
        first = jnp.minimum(jnp.where(weights > 0, weights, 1).min(), 1 - weights.max())
        return Boundedness(*(spoil(b, ~cells.all_valid(batch), batch.law) for b in (first, second)))

    return in_float64(bounds, boxed)


def _least_mass(probs: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where((probs > 0) & (weights[:, None] > 0), probs, 1).min().clip(max=0.5)
