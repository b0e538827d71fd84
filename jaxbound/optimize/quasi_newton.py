"""BFGS for losses with kinks, on parameters of any scale, at one evaluation for each step.

With a line search that asks only for the weak Wolfe conditions, BFGS converges on kinked losses,
where first-order methods circle the minimum. The inverse Hessian is held as J Jᵀ, with
J = diag(scale) + Σ sₖ aₖᵀ, so it stays positive in float32. The search runs in cycles. Each starts
from fresh scales, and a cycle that gains nothing ends it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxbound.core.staging import largest
from jaxbound.optimize.logistic import dot
from jaxbound.optimize.loop import Position, Stepper, select

_PATIENCE = 24  # Evaluations with no gain that end a cycle.
_DENSE = 128  # Parameters up to which J is held as a matrix, and the most steps in a cycle.
_FIRST_STEP = 0.3  # In units of the scales.


class _Search(NamedTuple):
    x: jax.Array
    value: jax.Array
    grad: jax.Array
    scale: jax.Array
    moves: jax.Array | None  # The rows sₖ, or None for few parameters.
    corrections: jax.Array  # The rows aₖ, or for few parameters the sum Σ sₖ aₖᵀ.
    count: Any = 0  # Terms in that sum.
    length: Any = 1.0  # Of the step on trial, and then of its bracket.
    short: Any = 0.0
    long: Any = jnp.inf
    idle: Any = 0
    mark: Any = jnp.inf  # The value at the last gain.
    opening: Any = jnp.inf  # The value when the cycle began.

    def whiten(self, grad: jax.Array) -> jax.Array:
        """Jᵀ grad."""
        along = grad if self.moves is None else dot(self.moves, grad)
        return self.scale * grad + dot(along, self.corrections)

    def direction(self) -> jax.Array:
        """-J Jᵀ times the gradient."""
        white = self.whiten(self.grad)
        along = dot(self.corrections, white)
        return -self.scale * white - (along if self.moves is None else dot(along, self.moves))

    def extended(self, move: jax.Array, correction: jax.Array) -> tuple[Any, jax.Array]:
        """`moves` and `corrections`, with one more term."""
        if self.moves is None:
            return None, self.corrections + jnp.outer(move, correction)
        return self.moves.at[self.count].set(move), self.corrections.at[self.count].set(correction)


def quasi_newton(scales: Callable[[Any], Any], smooth: Any = False) -> Stepper:
    """A stepper for a loss with no noise. `scales(params)` is a typical move for each parameter.

    A `smooth` loss has no kinks to feel its way along, so one whole step with no gain ends a cycle.
    """

    def start(params: Any) -> Position:
        x = ravel_pytree(params)[0]
        rows = jnp.zeros((min(x.size, _longest_cycle(x)), x.size), x.dtype)
        terms = None if x.size <= _DENSE else rows, rows
        return Position(params, params, _Search(x, jnp.array(jnp.inf), 0 * x, 0 * x, *terms))

    def step(at: Position, value: jax.Array, grad: Any, value_fn: Any) -> Position:
        x, unravel = ravel_pytree(at.trial)
        first = at.state.value == jnp.inf
        search, accepted = _judge(at.state, x, value, ravel_pytree(grad)[0].astype(x.dtype))
        patience = jnp.where(smooth & accepted, 1, _PATIENCE)
        unmoved = (x == at.state.x).all()  # The step was lost in rounding.
        over = first | unmoved | (search.idle >= patience) | (search.count == _longest_cycle(x))
        done = over & ~(search.value < search.opening - 4 * _noise(search.value))

        def renewed() -> _Search:
            scale = ravel_pytree(scales(unravel(search.x)))[0].astype(x.dtype)
            return select(over, _new_cycle(search, scale), search)

        search = jax.lax.cond(largest(over & ~done), renewed, lambda: search)
        trial = unravel(search.x + search.length * search.direction())
        failed = first & ~accepted
        return Position(trial, unravel(search.x), search, accepted | first, failed, done)

    return Stepper(start, step)


def _longest_cycle(x: jax.Array) -> int:
    return _DENSE if x.size <= 1024 else 32


def _noise(value: jax.Array) -> jax.Array:
    """A change in the loss that rounding could explain."""
    return max(float(jnp.finfo(value.dtype).eps), 1e-11) * (2 * jnp.abs(value) + 0.5)


def _new_cycle(search: _Search, scale: jax.Array) -> _Search:
    slope = jnp.maximum(jnp.linalg.norm(scale * search.grad), 1e-18)
    empty = jax.tree.map(jnp.zeros_like, (search.moves, search.corrections))
    fresh = _Search(*search[:3], scale * jnp.sqrt(_FIRST_STEP / slope), *empty)
    return fresh._replace(mark=search.value, opening=search.value)


def _judge(old: _Search, x: jax.Array, value: jax.Array, grad: jax.Array) -> tuple[_Search, Any]:
    """Takes the point on trial, or narrows the bracket on the length of the step."""
    before, after = old.whiten(old.grad), old.whiten(grad)
    slope = -dot(before, before)
    finite = jnp.isfinite(value) & jnp.isfinite(grad).all()
    low = finite & (value <= old.value + 1e-4 * old.length * slope + _noise(old.value))
    # A loss that has not visibly fallen must not rise more steeply than it fell, either.
    low &= (value < old.value - _noise(value)) | (dot(before, after) >= slope)
    level = -dot(before, after) >= 0.7 * slope
    # The bracket can close on a wall, such as the end of a parameter's range. Stop beside it.
    cornered = old.long - old.short < 1e-2 * old.short
    accepted = low & (level | cornered)

    step, change = -old.length * before, after - before
    curvature = dot(step, change)
    correction = step / jnp.linalg.norm(step) / jnp.sqrt(curvature) - change / curvature
    correction = jnp.where(level & jnp.isfinite(correction).all(), correction, 0)
    move = old.length * old.direction()
    moved = _Search(x, value, grad, old.scale, *old.extended(move, correction), old.count + 1)

    short, long = jnp.where(low, old.length, old.short), jnp.where(low, old.long, old.length)
    length = jnp.where(short == 0, long / 4, (short + long) / 2)
    narrowed = old._replace(
        length=jnp.where(long == jnp.inf, 4 * short, length), short=short, long=long
    )
    gained = finite & (value < old.mark - _noise(value))
    return select(accepted, moved, narrowed)._replace(
        idle=jnp.where(gained, 0, old.idle + 1),
        mark=jnp.where(gained, value, old.mark),
        opening=old.opening,
    ), accepted
