"""Staged calls that find their gradient together with their value.

The backward pass of a plain `in_float64` repeats the forward one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxbound.core.gradients import (
    first_operand,
    graft,
    moving,
    partial_grad,
    partial_jvp,
    slope_along,
)
from jaxbound.core.staging import flatten, in_float64, varying_alike

_MOST_HELD = 2**22  # Entries in a gradient that is kept on the chance of being used.


def scalar_in_float64(function: Callable[..., Any], *args: Any) -> Any:
    """`in_float64` for a function whose first result is a scalar and the others constants."""

    def rule(args: Any, tangents: Any) -> Any:
        out, gradient = in_float64(lambda args: partial_grad(function, args, tangents), args)
        (value, *others), shape = flatten(out)
        slope = jnp.asarray(slope_along(gradient, tangents), value.dtype)
        zeros = jax.custom_derivatives.zero_from_primal(others, symbolic_zeros=True)
        return out, shape.unflatten([slope, *zeros])

    return _with_rule(function, rule, args)


def summed_in_float64(function: Callable[..., Any], summed: Callable[..., Any], *args: Any) -> Any:
    """`in_float64` for an array that callers usually add up, as they do a log likelihood.

    `summed` gives the same array, and a faster gradient that is right only for its sum. That one is
    found with the value. The backward pass uses it if every entry has the same cotangent.
    """

    def rule(args: Any, tangents: Any) -> Any:
        if sum(t.size for t in jax.tree.leaves(tangents)) > _MOST_HELD:
            return partial_jvp(functools.partial(in_float64, function), args, tangents)
        out, gradient = in_float64(lambda args: partial_grad(summed, args, tangents), args)
        general = functools.partial(in_float64, function, rare=True)
        same, slopes = partial_jvp(general, args, tangents)
        # One point may have spoilt the sum's gradient, and the caller may yet mask that point out.
        usable = jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(gradient)]).all()
        gradient = jax.tree.map(lambda g: jnp.where(usable, g, 0), gradient)
        total = jnp.asarray(slope_along(gradient, tangents), out.dtype)
        return graft(jax.lax.stop_gradient(out), same), _with_sum.bind(slopes, total, usable)

    return _with_rule(function, rule, args)


def _with_rule(function: Callable[..., Any], rule: Callable[..., Any], args: Any) -> Any:
    call = jax.custom_jvp(functools.partial(in_float64, function))
    call.defjvp(lambda args, tangents: rule(args, moving(tangents)), symbolic_zeros=True)
    return call(*varying_alike(args))


def _with_sum_jvp(primals: Any, tangents: Any) -> Any:
    slopes = map(ad.instantiate_zeros, tangents[:2])
    return _with_sum.bind(*primals), _with_sum.bind(*slopes, primals[2])


def _with_sum_transpose(cotangent: Any, entries: Any, total: Any, usable: jax.Array) -> Any:
    """A cotangent that is the same for every entry goes to the sum."""
    cotangent = ad.instantiate_zeros(cotangent)
    axes = tuple(range(usable.ndim, cotangent.ndim))
    least, greatest = (f(jax.lax.stop_gradient(cotangent), axes) for f in (jnp.min, jnp.max))
    common = jnp.where(usable & (least == greatest) & jnp.isfinite(least), least, 0)
    return cotangent - jnp.expand_dims(common, axes), common, None


# (entries, their sum, whether that is usable) -> entries. Its transpose may take either path.
_with_sum = first_operand("jaxbound_with_sum")
ad.primitive_jvps[_with_sum] = _with_sum_jvp
ad.primitive_transposes[_with_sum] = _with_sum_transpose
