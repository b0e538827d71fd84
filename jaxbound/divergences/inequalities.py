"""Conversions between divergences. Each takes numbers or an `Estimate`, and is differentiable."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import UNIT, Rule
from jaxbound.core.gradients import safe_sqrt

_NON_NEGATIVE = Rule(lambda x: x >= 0, "non-negative")
_PROBABILITY = Rule(lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")


def pinsker(kl: Any) -> jax.Array:
    """Pinsker's bound, TV ≤ √(KL/2). It exceeds 1 when KL > 2."""
    return _pinsker(_read("kl", kl, _NON_NEGATIVE))


def bretagnolle_huber(kl: Any) -> jax.Array:
    """The Bretagnolle-Huber bound, TV ≤ √(1 - exp(-KL)). It beats Pinsker's when KL > 1.6."""
    return _bretagnolle_huber(_read("kl", kl, _NON_NEGATIVE))


def reverse_pinsker(tv: Any, min_probability: Any) -> jax.Array:
    """KL(p‖q) ≤ log(1 + 2 TV²/b), on a finite space where q gives every outcome at least b."""
    least = _read("min_probability", min_probability, _PROBABILITY)
    return _reverse_pinsker(_read("tv", tv, UNIT), least)


def hellinger_bounds(squared_hellinger: Any) -> tuple[jax.Array, jax.Array]:
    """The lower and upper bounds H² ≤ TV ≤ √(H² (2 - H²))."""
    return _hellinger_bounds(_read("squared_hellinger", squared_hellinger, UNIT))


@jax.jit
def _pinsker(kl: jax.Array) -> jax.Array:
    return safe_sqrt(_within(kl, _NON_NEGATIVE) / 2)


@jax.jit
def _bretagnolle_huber(kl: jax.Array) -> jax.Array:
    return safe_sqrt(-jnp.expm1(-_within(kl, _NON_NEGATIVE)))


@jax.jit
def _reverse_pinsker(tv: jax.Array, least: jax.Array) -> jax.Array:
    return jnp.log1p(2 * _within(tv, UNIT) ** 2 / _within(least, _PROBABILITY))


@jax.jit
def _hellinger_bounds(h2: jax.Array) -> tuple[jax.Array, jax.Array]:
    h2 = _within(h2, UNIT)
    return h2, safe_sqrt(h2 * (2 - h2))


def _read(name: str, value: Any, rule: Rule) -> Any:
    return rule.read(name, getattr(value, "value", value))


def _within(value: jax.Array, rule: Rule) -> jax.Array:
    return value * jnp.where(rule.holds(value), 1.0, jnp.nan)
