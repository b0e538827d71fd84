"""A batch of mixtures, each at one point of its own: a predictive at its rows' outcomes.

With one point, no form of a mixture's terms repays its set-up. So the components take their own
formulas, and stay on the first axis, which leaves XLA the whole batch to vectorise.
"""

import functools

import jax
import jax.numpy as jnp

from jaxbound.core.gradients import spoil
from jaxbound.distributions.batch import Batch, Shape
from jaxbound.distributions.blend import Blend
from jaxbound.distributions.finite import normalised
from jaxbound.distributions.law import Law
from jaxbound.distributions.mixing import log_mix_columns
from jaxbound.distributions.pointwise import of_any_kind


def log_prob(stacks: list[Batch], weights: jax.Array, x: jax.Array, dtype: str) -> jax.Array:
    """The mixtures' log densities at `x`, or NaN where a parameter is not valid.

    The first axis of each stack, and of `weights`, is mixed. The rest broadcast to the batch shape
    of `x`. `dtype` is the precision of the exponentials.
    """
    event_axes = tuple(range(-len(stacks[0].law.traits.event_shape), 0))
    finite, missing = jnp.isfinite(x).all(event_axes), jnp.isnan(x).any(event_axes)
    x = jnp.where(jnp.isfinite(x), x, 0)  # Such a point must not spoil the others' gradient.
    kinds = frozenset().union(*(stack.law.traits.kinds for stack in stacks))
    out = of_any_kind(kinds, functools.partial(_mix, stacks, weights, x, finite.shape, dtype))
    return jnp.where(missing, jnp.nan, jnp.where(finite | jnp.isnan(out), out, -jnp.inf))


def _mix(
    stacks: list[Batch], weights: jax.Array, x: jax.Array, shape: Shape, dtype: str, kind: int
) -> jax.Array:
    def one(pair: tuple[Law, jax.Array]) -> jax.Array:
        law, point = pair
        return spoil(law.log_density(point[None], kind)[0], ~law.valid(), law).astype(dtype)

    def component(own: Shape, law: Law) -> jax.Array:
        law = Batch(law, own).broadcast(shape).law
        if not isinstance(law, Blend):
            return Batch((law, x), shape).map(one)
        law = jax.tree.map(lambda a: jnp.moveaxis(a, len(shape), 0), law)
        inner = [Batch(s, (size, *shape)) for s, size in zip(law.stacks, law.sizes, strict=True)]
        return _mix(inner, law.weights, x, shape, dtype, kind).astype(dtype)

    logs = [jax.vmap(functools.partial(component, s.shape[1:]))(s.law) for s in stacks]
    weights = jnp.expand_dims(weights, range(1, len(shape) + 2 - weights.ndim))
    return log_mix_columns(jnp.concatenate(logs), normalised(weights, 0)).astype(float)
