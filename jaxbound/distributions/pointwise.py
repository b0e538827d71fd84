"""Laws at the points that a user gives: their log densities, and how the two broadcast."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core.devices import tuning
from jaxbound.core.gradients import graft, spoil
from jaxbound.core.staging import sum_over
from jaxbound.distributions.batch import Batch, common_shape, map_members
from jaxbound.distributions.blend import Blend
from jaxbound.distributions.law import VANISHING, Law, all_of_row

_LEAST_RUN = 64  # Counts that are evaluated together.


def over_points(function: Callable[..., jax.Array], batch: Batch, x: jax.Array) -> Any:
    """`function(law, points)` for each law, at the points that broadcast against it."""
    event_shape = batch.law.traits.event_shape
    shape = common_shape(value=x.shape[: x.ndim - len(event_shape)], mixture=batch.shape)
    sizes = (1,) * (len(shape) - len(batch.shape)) + batch.shape
    own = [axis for axis, size in enumerate(sizes) if size != 1]
    batch = batch.reshape(tuple(sizes[axis] for axis in own))
    x = jnp.moveaxis(jnp.broadcast_to(x, shape + event_shape), own, range(len(own)))
    layout = x.shape[: len(shape)]
    count = math.prod(layout[len(own) :])
    if math.prod(shape) == 0:
        return jnp.zeros(shape)

    def member(law: Law, x: jax.Array) -> jax.Array:
        missing = jnp.where(all_of_row(x == x), 0, jnp.nan)
        return spoil(function(law, x), ~law.valid(), law) + missing

    cost = count * max(leaf.size for leaf in jax.tree.leaves(batch.law)) // math.prod(batch.shape)
    x = x.reshape(*batch.shape, count, *event_shape)
    out = map_members(member, [batch], x, group=tuning().block // cost)
    return jnp.moveaxis(out.reshape(layout), range(len(own)), own)


def log_prob(law: Law, x: jax.Array, *, summed: bool) -> jax.Array:
    """The log density at the rows of `x`. With `summed`, only their sum has right derivatives."""

    def at(law: Law, x: jax.Array) -> jax.Array:
        return of_any_kind(law.traits.kinds, functools.partial(law.log_density, x))

    if isinstance(law, Blend):
        counts = law.traits.lattice and law.traits.integers
        if counts and len(x) >= 4 * _LEAST_RUN:
            return _once_for_each_count(at, law, jax.lax.stop_gradient(x))
        simple = len(law.stacks) == len(law.traits.kinds) == 1
        law = dataclasses.replace(law, summed=summed and simple)
    return at(law, x)


def _once_for_each_count(
    function: Callable[[Law, jax.Array], jax.Array], law: Law, x: jax.Array
) -> jax.Array:
    """Counts repeat. So if they span less than their number, they are looked up in a table.

    Otherwise the table is of the points themselves. One loop fills either, as far as it is needed.
    """
    length = max(len(x) // 32, _LEAST_RUN) // 16 * 16
    places = jnp.arange(-(-len(x) // length) * length).reshape(-1, length)
    whole = jnp.isfinite(x) & (x == jnp.round(x))
    least = x.min(where=whole, initial=2.0**53)
    steps = jnp.where(whole, x - least, 0)
    close = steps.max() < len(x)
    index = jnp.where(close, steps, jnp.arange(len(x))).astype(int)
    points = jnp.where(close, least + places, jnp.resize(x, places.shape))

    def run(i: jax.Array, law: Law, points: jax.Array) -> jax.Array:
        return jnp.zeros(points.shape).at[i].set(function(law, points[i]))

    # Under `vmap` a member may fill more of its table than it reads.
    table = sum_over(run, index.max() // length + 1, law, points)
    return jnp.where(whole, table.ravel()[index], -jnp.inf)


def of_any_kind(kinds: frozenset[int], log_density: Callable[[int], jax.Array]) -> jax.Array:
    """The log mass on an atom, and elsewhere the log density, with no stand-in for -inf."""
    *others, out = map(log_density, sorted(kinds))
    for other in others:
        out = jnp.where(out > -jnp.inf, out, other)
    return graft(jnp.where(out <= VANISHING, -jnp.inf, out), out)
