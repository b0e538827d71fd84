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


def until(stepper: Stepper, enough: Callable[[Any, jax.Array, Any], jax.Array]) -> Stepper:
    """`stepper`, which also ends when it accepts a point where `enough(params, value, grad)`."""

    def step(at: Position, value: jax.Array, grad: Any, value_fn: Any) -> Position:
        moved = stepper.step(at, value, grad, value_fn)
        return moved._replace(done=moved.done | (moved.accepted & enough(at.trial, value, grad)))

    return Stepper(stepper.start, step)


def descend(
    loss: Callable[[Any, jax.Array], tuple[jax.Array, Any]],
    params: Any,
    optimizer: optax.GradientTransformation | Stepper,
    steps: int,
    watch: Callable[[jax.Array, jax.Array], None] | None = None,
) -> Descent:
    """Minimises `loss(params, step) -> (value, terms)` in one loop. Call it inside `jit`.

    The loop ends once it has converged, so it has no reverse-mode derivative. `watch(step, value)`
    is traced at each step, and at the end with `step = steps`.
    """
    stepper = optimizer if isinstance(optimizer, Stepper) else optax_stepper(optimizer)
    loss = jax.jit(loss)  # So that it is traced once, for its shapes and for its gradient.

    def move(step: jax.Array, at: Position, shown: Any) -> tuple[Position, Any]:
        found, grad = jax.value_and_grad(loss, has_aux=True)(at.trial, step)
        moved = stepper.step(at, found[0], grad, lambda params: loss(params, step)[0])
        # Under `vmap`, others may need more steps.
        return select(at.done, (at, shown), (moved, select(moved.accepted, found, shown)))

    def advance(carry: Any) -> Any:
        step, at, shown, history, skipped, taken = carry
        active = ~at.done
        # The branch is always taken. It keeps the step apart from the long history: on a CPU, XLA
        # runs a block's kernels several times faster if none of its arrays exceeds 512 bytes.
        at, shown = jax.lax.cond(largest(active), move, lambda _, *same: same, step, at, shown)
        if watch is not None:
            watch(step, shown[0])
        history = jax.tree.map(lambda rows, row: rows.at[step].set(row), history, shown)
        return step + 1, at, shown, history, skipped + (at.skipped & active), taken + active

    def unfinished(carry: Any) -> jax.Array:
        return (carry[0] < steps) & largest(~carry[1].done)

    zero = jnp.zeros((), int)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(loss, params, zero))
    history = jax.tree.map(lambda a: jnp.zeros((steps, *a.shape), a.dtype), blank)
    start = zero, jax.tree.map(jnp.asarray, stepper.start(params)), blank, history, zero, zero
    end, at, shown, history, skipped, taken = jax.lax.while_loop(unfinished, advance, start)
    if watch is not None:
        watch(zero + steps, shown[0])
    losses, terms = jax.tree.map(lambda a: a[jnp.minimum(jnp.arange(steps), end - 1)], history)
    return Descent(at.params, losses, terms, skipped, taken)


def cut_short(run: Descent, unit: Any = 1.0) -> jax.Array:
    """Whether a run used all of its steps, and its loss still fell in the last quarter of them."""
    steps = len(run.losses)
    gain = jnp.nanmin(run.losses[: 3 * (steps - 1) // 4 + 1]) - jnp.nanmin(run.losses)
    return (run.taken == steps) & (gain > 1e-3 * unit)
