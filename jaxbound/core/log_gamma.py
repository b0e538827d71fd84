"""log Γ(x) for x ≥ 0, in float64, within a few times 1e-15 plus as much of its size.

JAX's own also reflects negative arguments, and its second derivative is a zeta function. So it and
its derivatives take 3 to 25 times as long.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from scipy.special import bernoulli

from jaxbound.core.logarithm import polynomial

_FEW = 1024  # Up to here JAX's own is quicker, since it compiles sooner.
_FAR = 8  # From here, Stirling's series in 1/x² is right to rounding.
_SERIES = [float(bernoulli(n)[n]) / (n * (n - 1)) for n in range(2, 16, 2)]


def log_gamma(x: Any) -> jax.Array:
    """log Γ(x), with derivatives of every order."""
    return _derivative.bind(jnp.asarray(x, float), order=0)


def _stirling(x: jax.Array) -> jax.Array:
    """A small x is raised first, by Γ(x + 8) = x (x + 1) ⋯ (x + 7) Γ(x)."""
    near = x < _FAR
    low, z = jnp.where(near, x, 1), jnp.where(near, x + _FAR, x)
    ends = low * (low + 7)  # The other pairs of factors differ from these by constants.
    rising = jnp.where(near, ends * (ends + 6) * (ends + 10) * (ends + 12), 1)
    inverse = 1 / z
    series = inverse * polynomial(_SERIES, inverse**2)
    leading = (z - 0.5) * (jnp.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2
    return leading + series - jnp.log(rising)


def _evaluate(x: jax.Array, *, order: int) -> jax.Array:
    """A derivative of log Γ, as one expression in x."""
    if order < 2 and isinstance(x.size, int) and x.size <= _FEW:
        return (jax.lax.lgamma, jax.lax.digamma)[order](x)

    def differentiate(function: Any, _: int) -> Any:
        return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]

    return functools.reduce(differentiate, range(order), _stirling)(x)


# A primitive, because only its lowering knows the size that `vmap` has given it.
_derivative = core.Primitive("jaxbound_log_gamma")
_derivative.def_impl(_evaluate)
_derivative.def_abstract_eval(lambda x, order: x)
mlir.register_lowering(_derivative, mlir.lower_fun(_evaluate, multiple_results=False))
ad.defjvp(_derivative, lambda tangent, x, order: tangent * _derivative.bind(x, order=order + 1))
batching.defvectorized(_derivative)
