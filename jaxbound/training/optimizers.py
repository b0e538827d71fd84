"""The default optimisers, and the units in which they move."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

Floats = list[jax.Array]

FEW = 256  # Parameters that BFGS can fit to a sample without overfitting it.
MANY = 20_000  # Parameters past which BFGS takes too much memory.
MOST_STEPS = 10**8  # Over all runs, each of which keeps a history.
_PROBES = 4


def default_adam(steps: int) -> optax.GradientTransformation:
    """For networks, whose parameters are of order one or less."""
    return optax.adam(optax.cosine_decay_schedule(5e-3, steps))


def scaled_adam(scales: Floats, steps: int) -> optax.GradientTransformation:
    """Adam in the units of `scales`, with steps that fall to zero to average out the noise."""
    rate = 0.1 / sum(scale.size for scale in scales) ** 0.5
    adam = optax.adam(lambda step: rate * (1 - step / steps) / (1 + step / 20))
    rescale = optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, scales))
    return optax.chain(rescale, adam, rescale)


def fisher_scales(pull_back: Callable[[Any], Any], weights: jax.Array, floats: Floats) -> Floats:
    """How far each parameter must move to matter: 1/√(the weighted mean square of its scores).

    `pull_back` is the transposed Jacobian of one value for each weight. On random normal inputs its
    square has that mean, so a few backward passes suffice.
    """
    noise = jax.random.normal(jax.random.key(0), (_PROBES, *weights.shape), weights.dtype)
    (scores,) = jax.vmap(pull_back)(noise * jnp.sqrt(weights / weights.sum()))

    def scale(score: jax.Array, value: jax.Array) -> jax.Array:
        size, information = 1 + jnp.abs(value), jnp.mean(score**2, axis=0)
        known = (information > 0) & (information < jnp.inf)
        return jnp.where(known, jnp.minimum(information**-0.5, 100 * size), size)

    return list(map(scale, scores, floats))
