"""Conversions between divergences. Each takes numbers or an `Estimate`, and is differentiable."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import UNIT, Rule, Status, as_floats, is_concrete
from jaxbound.core.gradients import safe_sqrt

_NON_NEGATIVE = Rule(lambda x: x >= 0, "non-negative")
_PROBABILITY = Rule(lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")


def pinsker(kl: Any) -> jax.Array:
    """Pinsker's bound, TV ≤ √(KL/2). It exceeds 1 when KL > 2."""
    return safe_sqrt(_checked("kl", kl, _NON_NEGATIVE) / 2)


def bretagnolle_huber(kl: Any) -> jax.Array:
    """The Bretagnolle-Huber bound, TV ≤ √(1 - exp(-KL)). It beats Pinsker's when KL > 1.6."""
    return safe_sqrt(-jnp.expm1(-_checked("kl", kl, _NON_NEGATIVE)))


def reverse_pinsker(tv: Any, min_probability: Any) -> jax.Array:
    """KL(p‖q) ≤ log(1 + 2 TV²/b), on a finite space where q gives every outcome at least b."""
    least = _checked("min_probability", min_probability, _PROBABILITY)
    return jnp.log1p(2 * _checked("tv", tv, UNIT) ** 2 / least)


def hellinger_bounds(squared_hellinger: Any) -> tuple[jax.Array, jax.Array]:
    """The lower and upper bounds H² ≤ TV ≤ √(H² (2 - H²))."""
    h2 = _checked("squared_hellinger", squared_hellinger, UNIT)
    return h2, safe_sqrt(h2 * (2 - h2))


def _checked(name: str, value: Any, rule: Rule) -> jax.Array:
    value = as_floats(name, getattr(value, "value", value))
    if is_concrete(value):
        rule.check(name, value, Status.INVALID_SETTING)
    return value * jnp.where(rule.holds(value), 1.0, jnp.nan)
