"""Tasks as rows of one table of masses, for questions about all sets or all pairs of tasks.

The tables are made inside `in_float64`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core.checks import GENERATOR
from jaxbound.core.gradients import refuse_gradient
from jaxbound.distributions.batch import Batch, common_shape, map_members
from jaxbound.distributions.blend import Blend
from jaxbound.distributions.boxes import Box, unbox
from jaxbound.distributions.finite import Table
from jaxbound.distributions.kernels import log_add, map_blocks
from jaxbound.distributions.law import VANISHING, Law, kind_argument, take
from jaxbound.divergences import methods
from jaxbound.divergences.integrands import TV
from jaxbound.divergences.sampling import Design
from jaxbound.divergences.shared import table_tv

MOST_ENTRIES = 2**28


def key_or_fixed(key: jax.Array | None) -> jax.Array:
    """A key for randomness that only places integration points or simulates a reference."""
    return jax.random.key(0, impl=GENERATOR) if key is None else key


def as_blends(boxed: Box) -> Batch:
    """A boxed barycenter as one mixture for each covariate point."""
    mixture = unbox(boxed)
    if mixture.mapped_axes:
        raise ValueError("These tasks were built under vmap. Make this call under vmap too.")
    return mixture.as_blend("float64")


def task_weights(batch: Batch) -> jax.Array:
    """The tasks' weights, in the order of the table's rows."""
    return batch.law.weights[(0,) * len(batch.shape)]


def all_valid(batch: Batch) -> jax.Array:
    """Whether every parameter and weight is in range."""
    return batch.map(lambda law: law.valid()).all()


def is_tabular(batches: Sequence[Batch]) -> bool:
    """Whether the tasks are categorical on the same outcomes, so that the table is exact."""
    stacks = [stack for batch in batches for stack in batch.law.stacks]
    return all(isinstance(s, Table) for s in stacks) and len({s.traits.atoms for s in stacks}) == 1


def is_integer(laws: Sequence[Law]) -> bool:
    """Whether every outcome is one integer, as a count is."""
    return all(law.traits.integers and law.traits.event_shape == () for law in laws)


def masses(batches: Sequence[Batch], key: jax.Array, points: int) -> jax.Array:
    """Tasks × cells, with rows that sum to one. A cell is an outcome at a covariate point.

    Unless the tasks are categorical, the outcomes are about `points` Sobol points from the living
    tasks, with importance weights. For counts, half of them are a window of consecutive integers,
    so the table is exact if the tasks fit in it.
    """
    if len(shapes := {batch.law.traits.event_shape for batch in batches}) > 1:
        raise ValueError(f"The event shapes must agree, but they are {sorted(shapes)}.")
    shape = common_shape(**{f"tasks {i}": batch.shape for i, batch in enumerate(batches)})
    count, tasks = math.prod(shape), sum(sum(batch.law.sizes) for batch in batches)
    length = 2 ** (max(points // (count * len(batches)), 64).bit_length() - 1)
    tabular = is_tabular(batches)
    width = batches[0].law.stacks[0].traits.atoms if tabular else length * len(batches)
    if tasks * count * width > MOST_ENTRIES:
        raise ValueError(
            f"{tasks:,} tasks on {count * width:,} cells exceed {MOST_ENTRIES:,} entries. "
            "Use fewer tasks or covariate points."
        )

    def at_point(*args: Any) -> jax.Array:
        *blends, key = args
        if tabular:
            return jnp.concatenate([table.probs for blend in blends for table in blend.stacks])
        return _sampled(blends, key, length)

    keys = key if shape == () else jax.random.split(key, shape)
    table = map_members(at_point, list(batches), keys, group=2**22 // (tasks * width))
    return jnp.moveaxis(table.reshape(count, tasks, width), 0, 1).reshape(tasks, -1) / count


def _sampled(blends: list[Blend], key: jax.Array, length: int) -> jax.Array:
    for blend in blends:
        if blend.traits.refusal:
            raise ValueError(f"A task has no usable density: {blend.traits.refusal}.")
    if any(blend.traits.moving for blend in blends):
        reason = "The variability has no gradient for tasks whose supports move."
        blends = refuse_gradient(blends, reason)
    even = [dataclasses.replace(b, weights=1.0 * (b.weights > 0)) for b in blends]
    counted = is_integer(blends)
    design = Design(1, length // 2 if counted else length, 1, True)
    drawn = map(design.draw, even, jax.random.split(key, len(even)))
    x, kinds = (jnp.concatenate(column) for column in zip(*drawn, strict=True))
    kind = kind_argument(blends, kinds)
    if counted:
        half, low = len(x), jnp.stack([blend.hull()[0] for blend in blends]).min()
        window = jnp.maximum(low, jnp.floor(jnp.median(x)) - half // 2) + jnp.arange(half)
        x = jnp.append(jax.lax.stop_gradient(window), x)

    def everywhere(log_densities: Any, cost: int) -> jax.Array:
        points = (x, None if isinstance(kind, int) else kinds)
        return map_blocks(lambda block: log_densities(block).T, points, cost).T

    logs = [blend.reduce_components(everywhere, kind) for blend in blends]
    shares = [jnp.log(b.weights / b.weights.sum())[:, None] for b in even]
    means = [log_add(jax.lax.stop_gradient(rows)) for rows in map(jnp.add, logs, shares)]
    proposal = log_add(jnp.stack(means))
    usable = (proposal > VANISHING / 2) & (proposal < jnp.inf)
    if counted:
        listed = jnp.arange(len(x)) < half
        usable &= listed | (x < window[0]) | (x > window[-1])
        proposal = jnp.where(listed, -math.log(half), proposal)
    table = jnp.exp(jnp.where(usable, jnp.concatenate(logs) - proposal, -jnp.inf))
    return table / jnp.maximum(table.sum(1, keepdims=True), 1e-100)


def farthest(table: jax.Array, alive: jax.Array, enough: Any) -> tuple[jax.Array, jax.Array]:
    """For each living row, the distance to the farthest row that was visited, and its index.

    Rows are visited from the outside in, until the rest cannot hold the farthest pair, or some
    distance is `enough`.
    """

    def worthwhile(state: Any) -> jax.Array:
        radii, found, _ = state
        return found.max() < jnp.minimum(2 * radii.max(), enough)

    def visit(state: Any) -> Any:
        radii, found, partners = state
        row = radii.argmax()
        gaps = jnp.where(alive, table_tv(table[row, :, None], columns, 0), 0)
        partners = jnp.where(gaps > found, row, partners)
        return radii.at[row].set(-1), jnp.maximum(found, gaps), partners

    columns = table.T  # With the tasks last, a sum over a few cells is vectorised across them.
    radii = jnp.where(alive, table_tv(table.mean(0), table), -1)
    start = (radii, jnp.zeros_like(radii), jnp.arange(len(table)))
    return jax.lax.while_loop(worthwhile, visit, start)[1:]


def nearest(rows: jax.Array, table: jax.Array, alive: jax.Array, same: float) -> jax.Array:
    """For each of the `rows`, the first living row of the table within `same`, or the nearest."""

    def visit(state: Any, given: Any) -> Any:
        (found, partners), (index, row, living) = state, given
        gaps = jnp.where(living, jnp.maximum(table_tv(row[:, None], columns, 0), same), 2)
        return (jnp.minimum(found, gaps), jnp.where(gaps < found, index, partners)), None

    columns = rows.T
    start = jnp.full(len(rows), 2, rows.dtype), jnp.zeros(len(rows), jnp.int32)
    return jax.lax.scan(visit, start, (jnp.arange(len(table), dtype=jnp.int32), table, alive))[0][1]


def between(
    batches: Sequence[Batch], rows: Sequence[jax.Array], key: jax.Array, dtype: str
) -> jax.Array:
    """The TV between pairs of tasks, one of each batch, by the methods of `tv`."""
    if is_tabular(batches):
        first, second = (masses([b], key, 0)[own] for b, own in zip(batches, rows, strict=True))
        return table_tv(first, second)
    shape = common_shape(first=batches[0].shape, second=batches[1].shape)
    options = methods.Options("auto", None, dtype)

    def pair(indices: Any) -> jax.Array:
        def at_point(first: Blend, second: Blend, key: jax.Array) -> jax.Array:
            laws = [_component(first, indices[0]), _component(second, indices[1])]
            return methods.estimate(TV, laws, key, options).value

        keys = key if shape == () else jax.random.split(key, shape)
        return map_members(at_point, list(batches), keys, group=64).mean()

    return jax.lax.map(jax.checkpoint(pair, prevent_cse=False), tuple(rows))


def _component(blend: Blend, index: jax.Array) -> Law:
    """One task. Among several families it is a mixture that gives the others no weight."""
    if len(blend.stacks) == 1:
        return take(blend.stacks[0], index)
    stacks, chosen = [], []
    for stack, size in zip(blend.stacks, blend.sizes, strict=True):
        stacks.append(take(stack, jnp.clip(index, 0, size - 1)[None]))
        chosen.append((index >= 0) & (index < size))
        index -= size
    return Blend.of(stacks, [1] * len(stacks), jnp.stack(chosen).astype(float), blend.dtype)
