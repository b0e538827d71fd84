"""Log densities that are made of gamma functions.

numpyro's clamp their chances, or have NaN derivatives at an end. JAX's `betaln` and `gammainc`
take seconds to compile, and `gammainc` has no second derivative.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core.gradients import graft
from jaxbound.core.log_gamma import log_gamma
from jaxbound.distributions.law import VAST
from jaxbound.distributions.tails import log_student_peak

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(48)
_FALL = 36  # An integrand is followed until its log has fallen by this much.


def log_beta(a: Any, b: Any) -> jax.Array:
    """log B(a, b). Where two log-gammas would cancel, Stirling's series gives their difference."""
    less, more = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    alone, near, far = log_gamma(jnp.stack([less, more, less + more]))
    series = (more - 0.5) * jnp.log1p(less / more) + less * (jnp.log(less + more) - 1)
    return alone - jnp.where(more < 1e4, far - near, series - less / (less + more) / more / 12)


def _log_power(base: Any, count: jax.Array) -> jax.Array:
    """count × log(base). Unlike that of `xlogy`, its derivative is zero where both are zero."""
    return count * jnp.log(jnp.where(count == 0, 1.0, base))


def _log_ways(chosen: jax.Array, others: Any) -> jax.Array:
    """The log of a binomial coefficient."""
    return log_gamma(chosen + others + 1) - log_gamma(chosen + 1) - log_gamma(others + 1)


def _binomial(d: Any, k: jax.Array) -> jax.Array:
    rest = d.total_count - k
    failures = rest * jnp.log1p(jnp.where(rest == 0, 0, -d.probs))
    return _log_ways(k, rest) + _log_power(d.probs, k) + failures


def _binomial_logits(d: Any, k: jax.Array) -> jax.Array:
    rest, logits = d.total_count - k, 1.0 * d.logits
    # Only the count on the less likely side pays the log odds.
    against = jnp.where(logits < 0, k, rest)
    odds = jnp.where(logits < 0, logits, -logits)
    likely = d.total_count * jnp.log1p(jnp.exp(odds))
    return _log_ways(k, rest) + against * jnp.where(against == 0, 0, odds) - likely


def _multinomial(d: Any, k: jax.Array) -> jax.Array:
    probs = d.probs / d.probs.sum()  # The count multiplies any rounding in their sum.
    return log_gamma(d.total_count + 1.0) + (_log_power(probs, k) - log_gamma(k + 1)).sum(-1)


def _log_multisets(kinds: Any, k: jax.Array) -> jax.Array:
    """The log of Γ(kinds + k) / (Γ(kinds) k!)."""
    return -log_beta(kinds, k + 1) - jnp.log(kinds + k)


def _gamma_poisson(d: Any, k: jax.Array) -> jax.Array:
    powers = d.concentration * jnp.log1p(1 / d.rate) + k * jnp.log1p(jnp.where(k == 0, 0, d.rate))
    return _log_multisets(d.concentration, k) - powers


def _beta_moment(d: Any, ones: Any, zeros: Any) -> jax.Array:
    """log E[uᵒⁿᵉˢ (1 - u)ᶻᵉʳᵒˢ], where u has the beta law of `d`'s concentrations."""
    ones, zeros = (jnp.append(count, 0) for count in jnp.broadcast_arrays(ones, zeros))
    logs = log_beta(d.concentration1 + ones, d.concentration0 + zeros)
    return logs[:-1] - logs[-1]


def _beta_binomial(d: Any, k: jax.Array) -> jax.Array:
    return _log_ways(k, d.total_count - k) + _beta_moment(d, k, d.total_count - k)


def _beta(d: Any, x: jax.Array) -> jax.Array:
    a, b = d.concentration1, d.concentration0
    left = (a - 1) * jnp.log(jnp.where((x == 0) & (a == 1), 1, x))
    right = (b - 1) * jnp.log1p(jnp.where((x == 1) & (b == 1), 0, -x))
    return left + right - log_beta(1.0 * a, 1.0 * b)


def _gamma(d: Any, x: jax.Array) -> jax.Array:
    a = 1.0 * d.concentration
    power = (a - 1) * jnp.log(jnp.where((x == 0) & (a == 1), 1, x))
    return power - d.rate * x + (a * jnp.log(1.0 * d.rate) - log_gamma(a))


def _student(d: Any, x: jax.Array) -> jax.Array:
    fall = (d.df + 1) / 2 * jnp.log1p(((x - d.loc) / d.scale) ** 2 / d.df)
    return log_student_peak(d.df / 2) - jnp.log(1.0 * d.scale) - fall


FORMULAS: dict[str, Callable[[Any, jax.Array], jax.Array]] = {
    "Beta": _beta,
    "BetaBinomial": _beta_binomial,
    "BetaNegativeBinomial": lambda d, k: _log_multisets(d.n, k) + _beta_moment(d, k, d.n),
    "BinomialLogits": _binomial_logits,
    "BinomialProbs": _binomial,
    "Gamma": _gamma,
    "GammaPoisson": _gamma_poisson,
    "MultinomialProbs": _multinomial,
    "Poisson": lambda d, k: _log_power(d.rate, k) - log_gamma(k + 1) - d.rate,
    "StudentT": _student,
}


def log_gamma_mass(d: Any, ends: jax.Array) -> jax.Array:
    """The log mass of a gamma law between two ends, which may be 0 and ∞.

    In t = log(rate × x) the density is exp(a t - eᵗ) / Γ(a), which falls away from t = log a. So
    we integrate outward from the nearest t between the ends, on nodes that spread as it falls.
    """
    a, inner = 1.0 * d.concentration, (ends > 0) & (ends < jnp.inf)
    t = jnp.log(d.rate * jnp.where(inner, ends, 1))
    t = jnp.where(inner, t, jnp.where(ends > 0, jnp.inf, -jnp.inf))
    start, shape = jax.lax.stop_gradient((jnp.clip(jnp.log(a), *t), a))
    x, sides = jnp.exp(start), np.array([-1.0, 1.0])
    slope, bend = jnp.abs(shape - x), _FALL / x + jnp.sqrt(2 * _FALL / x)
    reach = jnp.minimum(_FALL / slope, jnp.stack([bend, jnp.log1p(bend)]))
    width = jnp.maximum(jnp.maximum(slope, jnp.sqrt(x)), 1) ** -1
    length = jnp.arcsinh(jnp.minimum(sides * (t - start), reach) / width)[:, None] / 2
    u = length * (1 + _NODES)
    step = sides[:, None] * width * jnp.sinh(u)
    total = (jnp.exp(a * step - x * jnp.expm1(step)) * jnp.cosh(u) * length * _WEIGHTS).sum()
    mass = a * start - x - log_gamma(a) + jnp.log(width * total)
    # A cut at zero removes nothing, until it moves.
    density = jnp.minimum(jnp.exp(-mass) * d.rate * 0.0 ** (a - 1), VAST)
    at_zero = jnp.where((ends[0] == 0) & (a <= 1), density, 0)
    return graft(mass, mass - jax.lax.stop_gradient(at_zero) * ends[0])
