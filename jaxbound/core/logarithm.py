"""A float64 logarithm in plain arithmetic, which a compiler can vectorise. It is within 5 ulp.

It has no derivative, so it is only for lowering. Its last step is its one division: XLA repeats
cheap steps in everything that uses them, but never a division.
"""

import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The Padé approximant log(1 + f) = f + f² P(f)/Q(f), which is within 1e-17 for √½ ≤ 1 + f ≤ √2.
_DEGREE = 8
_Q = [math.comb(_DEGREE, k) * math.comb(2 * _DEGREE - k, _DEGREE) for k in range(_DEGREE + 1)]
_P = [
    sum(Fraction((-1) ** (k + 1), k + 2) * _Q[n - k] for k in range(n + 1))
    for n in range(_DEGREE - 1)
] + [-_Q[-1]]
_ROOT_HALF = np.sqrt(0.5).view(np.int64)


def log(x: jax.Array, excess: jax.Array | None = None) -> jax.Array:
    """log x. `excess` is x - 1, where that is known to more digits."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    power = (bits - _ROOT_HALF) >> 52  # x = 2^power (1 + f)
    f = jax.lax.bitcast_convert_type(bits - (power << 52), jnp.float64) - 1
    if excess is not None:
        f = jax.lax.select(power == 0, excess, f)
    p, q = (polynomial([c / _Q[0] for c in coefficients], f) for coefficients in (_P, _Q))
    top = (power.astype(jnp.int32).astype(x.dtype) * math.log(2) + f) * q + f * f * p
    if excess is not None:  # JAX's binomial sampler never ends unless log1p(-0) is -0.
        top = jax.lax.select(excess == 0, excess, top)
    irregular = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jax.lax.select((x > 0) & (x < jnp.inf), top, irregular) / q


def log1p(x: jax.Array) -> jax.Array:
    """log(1 + x)."""
    return log(1 + x, x)


def polynomial(coefficients: Any, x: jax.Array) -> Any:
    """Σ cₙ xⁿ, by Horner's rule."""
    first, *rest = coefficients
    return float(first) + x * polynomial(rest, x) if rest else float(first)
