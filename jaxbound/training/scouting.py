"""Brings each parameter into range on its own, before a line search moves them together.

From a far start one coordinate dominates KL, and a line search will ruin all the others to improve
it. Rprop cannot: each coordinate follows the sign of its own derivative, in steps that grow while
that sign holds and shrink when it flips.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxbound.core.staging import largest
from jaxbound.optimize.loop import Position, Stepper, select

SCOUTING_STEPS = 64
_TURNS = 8  # A coordinate that has turned back this often is in range. Fewer hurt mixtures.


class _Scout(NamedTuple):
    x: jax.Array  # The last point with a finite loss.
    move: jax.Array  # From there.
    size: jax.Array  # Of each coordinate's steps.
    turns: jax.Array  # How often each has turned back.
    least: Any  # The least loss so far.
    left: Any  # Steps.


def after_scouting(stepper: Stepper, count: Any) -> Stepper:
    """At most `count` steps of Rprop, and then `stepper` from the best point that they found."""

    def start(params: Any) -> Position:
        x, at = ravel_pytree(params)[0], stepper.start(params)
        scout = _Scout(x, 0 * x, 0.01 * (1 + jnp.abs(x)), 0 * x, jnp.inf, count)
        return at._replace(state=(scout, at.state))

    def step(at: Position, value: jax.Array, grad: Any, value_fn: Any) -> Position:
        scout, state = at.state

        def search() -> Position:
            moved = stepper.step(at._replace(state=state), value, grad, value_fn)
            return moved._replace(state=(scout, moved.state))

        def explore() -> Position:
            x, unravel = ravel_pytree(at.trial)
            new, better = _rprop(scout, x, value, ravel_pytree(grad)[0].astype(x.dtype))
            best = select(better, at.trial, at.params)
            trial = select(new.left > 0, unravel(new.x + new.move), best)
            return Position(trial, best, (new, state), better)

        return jax.lax.cond(largest(scout.left > 0), explore, search)

    return Stepper(start, step)


def _rprop(old: _Scout, x: jax.Array, value: jax.Array, grad: jax.Array) -> tuple[_Scout, Any]:
    finite = jnp.isfinite(value) & jnp.isfinite(grad).all()
    downhill = -jnp.sign(grad)
    agreement = downhill * jnp.sign(old.move)
    size = old.size * jnp.where(agreement > 0, 1.4, jnp.where(agreement < 0, 0.5, 1))
    turns = old.turns + (agreement < 0)
    left = jnp.where(turns.min() < _TURNS, old.left, 0)
    onward = _Scout(x, size * downhill * (agreement >= 0), size, turns, old.least, left)
    new = select(finite, onward, old._replace(move=old.move / 4, size=old.size / 4))
    better = finite & (value < old.least)
    return new._replace(least=jnp.where(better, value, old.least), left=new.left - 1), better
