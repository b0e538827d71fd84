"""The one compiled optax loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxbound.core.staging import largest


class Descent(NamedTuple):
    """Where a descent ended, the loss and its terms before each step, and the steps skipped.

    `taken` counts the steps before it converged. From there on, the last loss and terms repeat.
    """

    params: Any
    losses: jax.Array
    terms: Any
    skipped: jax.Array
    taken: jax.Array


class Position(NamedTuple):
    """Where a descent stands between two evaluations of the loss."""

    trial: Any  # The parameters to evaluate next.
    params: Any  # The parameters to return if it stopped now.
    state: Any
    accepted: Any = True  # Whether the last evaluation belongs in the history.
    skipped: Any = False
    done: Any = False


class Stepper(NamedTuple):
    """`start(params)` and `step(position, value, gradient, value_fn)` each give a `Position`."""

    start: Callable[[Any], Position]
    step: Callable[[Position, jax.Array, Any, Callable[[Any], jax.Array]], Position]


def select(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def optax_stepper(optimizer: optax.GradientTransformation, *, keep_best: bool = False) -> Stepper:
    """Steps with any optax optimiser, line searches included.

    A step that is not finite is skipped. It leaves the optimiser as it was, and goes halfway back
    to the last good parameters, since the same parameters would fail in the same way. `keep_best`
    returns the parameters with the least loss, which makes sense only if the loss has no noise.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def start(params: Any) -> Position:
        return Position(params, params, (optimizer.init(params), params, jnp.inf))

    def step(at: Position, value: jax.Array, grad: Any, value_fn: Any) -> Position:
        state, good, least = at.state
        updates, new_state = optimizer.update(
            grad, state, at.trial, value=value, grad=grad, value_fn=value_fn
        )
        leaves = jax.tree.leaves((value, grad, updates))
        finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()
        back = jax.tree.map(lambda a, b: (a + b) / 2, good, at.trial)
        moved = optax.apply_updates(at.trial, updates), new_state, at.trial
        trial, state, good = select(finite, moved, (back, state, good))
        if keep_best:
            params, least = select(value <= least, (at.trial, value), (at.params, least))
        else:
            params = select(finite, trial, good)
        return Position(trial, params, (state, good, least), skipped=~finite)

    return Stepper(start, step)


def descend(
    loss: Callable[[Any, jax.Array], tuple[jax.Array, Any]],
    params: Any,
    optimizer: optax.GradientTransformation | Stepper,
    steps: int,
    watch: Callable[[jax.Array, jax.Array], None] | None = None,
) -> Descent:
    """Minimises `loss(params, step) -> (value, terms)` in one `scan`. Call it inside `jit`.

    `watch(step, value)` is traced after each step. Steps after convergence cost nothing.
    """
    stepper = optimizer if isinstance(optimizer, Stepper) else optax_stepper(optimizer)
    loss = jax.jit(loss)  # So that it is traced once, for its shapes and for its gradient.

    def move(carry: Any, step: jax.Array) -> Any:
        at, shown = carry
        found, grad = jax.value_and_grad(loss, has_aux=True)(at.trial, step)
        moved = stepper.step(at, found[0], grad, lambda params: loss(params, step)[0])
        return select(at.done, carry, (moved, select(moved.accepted, found, shown)))

    def advance(carry: Any, step: jax.Array) -> tuple[Any, Any]:
        active = ~carry[0].done
        at, shown = jax.lax.cond(largest(active), move, lambda carry, _: carry, carry, step)
        if watch is not None:
            watch(step, shown[0])
        return (at, shown), (*shown, at.skipped & active, active)

    numbers = jnp.arange(steps)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(loss, params, numbers[0]))
    start = jax.tree.map(jnp.asarray, stepper.start(params)), blank
    (at, _), (losses, terms, skipped, active) = jax.lax.scan(advance, start, numbers)
    return Descent(at.params, losses, terms, skipped.sum(), active.sum())
