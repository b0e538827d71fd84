"""The tails of scalar families in log space, where the CDF has a closed form.

Only the smaller tail is found at each point, since it keeps its digits however far out it lies.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr

from jaxbound.core.log_gamma import log_gamma
from jaxbound.distributions.draws import builtin_name

# Whether each point lies above the median, and the log of the mass beyond it on that side.
Tails = tuple[jax.Array, jax.Array]

LEAST_MASS = 1e-300  # Given to a set outside the support, so that its log is finite.
_DEPTH = 28  # Of the Student-t's continued fractions, which are then within 1e-10.


def has_tails(d: Any) -> bool:
    """Whether `log_tails` knows the family of `d`."""
    return builtin_name(d) in _FAMILIES


def log_tails(d: Any, x: jax.Array) -> Tails:
    """The smaller tail at each point, differentiable in every parameter."""
    return _FAMILIES[builtin_name(d)](d, x)


def log_masses(upper: jax.Array, logs: jax.Array) -> jax.Array:
    """The log mass between each point and the next, from the `Tails` at increasing points."""
    # A set on one side of the median is the difference of two tails, and one across it is the rest.
    a, b, across = logs[:-1], logs[1:], upper[1:] & ~upper[:-1]
    outer, inner = jnp.where(upper[:-1], a, b), jnp.where(upper[:-1], b, a)
    share = -jnp.expm1(jnp.where(across, a, inner - outer)) - jnp.where(across, jnp.exp(b), 0)
    return jnp.where(across, 0, outer) + jnp.log(jnp.maximum(share, LEAST_MASS))


def _symmetric(log_cdf: Callable[[Any, jax.Array], jax.Array]) -> Callable[..., Tails]:
    """For a location-scale family, from the log CDF of its standard member at z ≤ 0."""

    def tails(d: Any, x: jax.Array) -> Tails:
        z = (x - d.loc) / d.scale
        return z > 0, log_cdf(d, jnp.where(z > 0, -z, z))

    return tails


def of_positive(x: jax.Array, of_log: Callable[[jax.Array], Tails]) -> Tails:
    """For a positive variable, from the tails of its log."""
    upper, logs = of_log(jnp.log(jnp.where(x > 0, x, 1)))
    return upper & (x > 0), jnp.where(x > 0, logs, math.log(LEAST_MASS))


def _exponential(log_x: jax.Array) -> Tails:
    """The standard exponential law at exp(`log_x`)."""
    x = jnp.exp(jnp.clip(log_x, -40, 80))
    upper = x > math.log(2)
    return upper, jnp.where(upper, -x, log_x + jnp.log(-jnp.expm1(-x) / x))


def _soft_laplace(d: Any, z: jax.Array) -> jax.Array:
    x = jnp.exp(jnp.maximum(z, -40))
    return z + jnp.log(2 / jnp.pi * jnp.arctan(x) / x)


def _gumbel(d: Any, x: jax.Array) -> Tails:
    lower, logs = _exponential((d.loc - x) / d.scale)
    return ~lower, logs


def _student(d: Any, z: jax.Array) -> jax.Array:
    """The incomplete beta function, as continued fractions of a fixed depth.

    With t = -z and g = (1 + t²/ν) pdf(t), the tail is g F(ν/2, ½, ν/t²)/t, and the mass between 0
    and t is g F(½, ν/2, t²/ν) t, where F(a, b, w) = ₂F₁(1 - b, 1; a + 1; -w). JAX's `betainc` is
    slower, underflows, and has no derivative in ν.
    """
    half, ratio = d.df / 2, z**2 / d.df
    far = z**2 > 12 * d.df / (12 + d.df)
    a, b = jnp.where(far, half, 0.5), jnp.where(far, 0.5, half)
    t = jnp.where(far, -z, 1)
    w = jnp.where(far, d.df / t**2, ratio)

    def deepen(rest: jax.Array, n: jax.Array) -> tuple[jax.Array, None]:
        c = a + 2 * n
        rest = 1 + (n + 1) * (a + b + n) * w / ((c + 1) * (c + 2) * rest)
        return 1 + (a + n) * (n + 1 - b) * w / (c * (c + 1) * rest), None

    levels = jnp.arange(_DEPTH // 2, dtype=float)
    inverse = jax.lax.scan(deepen, jnp.ones_like(w), levels, reverse=True)[0]
    log_g = log_student_peak(half) + (0.5 - half) * jnp.log1p(ratio)
    near = 0.5 + jnp.exp(jnp.where(far, 0, log_g)) * z / inverse
    return jnp.where(far, log_g, 0) + jnp.log(jnp.where(far, 1 / (t * inverse), near))


def log_student_peak(half: jax.Array) -> jax.Array:
    """The log density at zero. Where the log-gammas would cancel, it is Stirling's series."""
    exact = log_gamma(half + 0.5) - log_gamma(half) - jnp.log(half) / 2
    series = (1 / (24 * half**2) - 1) / (8 * half)
    return jnp.where(half < 200, exact, series) - math.log(2 * math.pi) / 2


_FAMILIES: dict[str, Callable[[Any, jax.Array], Tails]] = {
    "Normal": _symmetric(lambda d, z: log_ndtr(z)),
    "Logistic": _symmetric(lambda d, z: z - jnp.log1p(jnp.exp(z))),
    "Laplace": _symmetric(lambda d, z: z - math.log(2)),
    "SoftLaplace": _symmetric(_soft_laplace),
    "Cauchy": _symmetric(lambda d, z: jnp.log(jnp.arctan2(1, -z) / jnp.pi)),
    "StudentT": _symmetric(_student),
    "Gumbel": _gumbel,
    "Exponential": lambda d, x: of_positive(x, lambda y: _exponential(y + jnp.log(d.rate))),
    "Weibull": lambda d, x: of_positive(
        x, lambda y: _exponential(d.concentration * (y - jnp.log(d.scale)))
    ),
}
