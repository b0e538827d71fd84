"""The one compiled optax loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class Descent(NamedTuple):
    """Where a descent ended, the loss and its terms before each step, and the steps skipped."""

    params: Any
    losses: jax.Array
    terms: Any
    skipped: jax.Array


def descend(
    loss: Callable[[Any, jax.Array], tuple[jax.Array, Any]],
    params: Any,
    optimizer: optax.GradientTransformation,
    steps: int,
) -> Descent:
    """Minimises `loss(params, step) -> (value, terms)` in one `scan`. Call it inside `jit`.

    Any optax optimiser works, line searches included. A step whose loss, gradient or outcome is
    not finite changes nothing, and is counted.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def advance(carry: Any, step: jax.Array) -> tuple[Any, Any]:
        params, state = carry
        (value, terms), grad = jax.value_and_grad(loss, has_aux=True)(params, step)
        updates, new_state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=lambda p: loss(p, step)[0]
        )
        moved = optax.apply_updates(params, updates)
        leaves = jax.tree.leaves((value, grad, updates))
        finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()
        carry = jax.tree.map(lambda a, b: jnp.where(finite, a, b), (moved, new_state), carry)
        return carry, (value, terms, ~finite)

    start = (params, optimizer.init(params))
    (params, _), (losses, terms, skipped) = jax.lax.scan(advance, start, jnp.arange(steps))
    return Descent(params, losses, terms, skipped.sum())
