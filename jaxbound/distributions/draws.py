"""Points from uniforms, family by family. None of these needs TensorFlow Probability."""

import copy
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtr
from numpy.polynomial import chebyshev
from scipy.special import ndtri

from jaxbound.core.logarithm import polynomial
from jaxbound.distributions import counts, supports

# Families whose own `icdf` is a closed form.
_WITH_QUANTILES = [
    "AsymmetricLaplace",
    "AsymmetricLaplaceQuantile",
    "Cauchy",
    "Dagum",
    "DoublyTruncatedPowerLaw",
    "Exponential",
    "Gompertz",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "Laplace",
    "Levy",
    "Logistic",
    "LowerTruncatedPowerLaw",
    "SoftLaplace",
    "Uniform",
]
_GAMMA_POISSON = ("GammaPoisson", "NegativeBinomialLogits")

Recipe = tuple[int, Callable[[Any, jax.Array, jax.Array], Any]]


def family_of(d: Any) -> type:
    """The class that defines the density of `d`: Gamma for a Chi2, unless it overrides that."""
    return next(cls for cls in type(d).__mro__ if "log_prob" in vars(cls))


def builtin_name(d: Any) -> str:
    """The name of the family of `d` if it is numpyro's, and "" if it is a user's."""
    family = family_of(d)
    return family.__name__ if family.__module__.startswith("numpyro.") else ""


def quantile_function(d: Any) -> Callable[[Any], Any] | None:
    """The inverse CDF of a scalar `d`, where it has a closed form."""
    name = builtin_name(d)
    if name == "Weibull":
        return lambda u: d.scale * (-jnp.log1p(-u)) ** (1 / d.concentration)
    if name == "Kumaraswamy":
        a, b = d.concentration1, d.concentration0
        return lambda u: (-jnp.expm1(jnp.log1p(-u) / b)) ** (1 / a)
    return d.icdf if name in _WITH_QUANTILES else None


def recipe(d: Any) -> Recipe | None:
    """How many uniforms a point of `d` takes, and the map `(d, uniforms, key) -> point`."""
    size = d.event_shape[-1] if d.event_shape else 1
    name = builtin_name(d)
    if quantile_function(d):
        return 1, lambda d, u, key: quantile_function(d)(u[0])  # type: ignore[misc]
    if "Truncated" in name and hasattr(d, "base_dist"):
        return 1, lambda d, u, key: _quantile(d, u[0])
    recipes: dict[str, Recipe] = {
        "Normal": (1, lambda d, u, key: d.loc + d.scale * normal(u[0])),
        "StudentT": (2, lambda d, u, key: d.loc + d.scale * _student(d.df, u)),
        "Gamma": (2, lambda d, u, key: jnp.exp(_log_gamma(d.concentration, u, key)) / d.rate),
        "Beta": (4, _beta),
        "Dirichlet": (2 * size, lambda d, u, key: _dirichlet(d.concentration, u, key)),
        "MultivariateNormal": (size, lambda d, u, key: d.loc + d.scale_tril @ normal(u)),
        "GaussianCopula": (size, _copula),
        "MultivariateStudentT": (size + 2, _multivariate_student),
    }
    return recipes.get(name)


def uniform(key: jax.Array, shape: tuple[int, ...], dtype: str = "float32") -> jax.Array:
    """Independent numbers in (0, 1), at least as fine as `dtype` needs."""
    if dtype == "float64":
        return jax.random.uniform(key, shape, minval=1e-16)
    # JAX makes 64 bits for each word that it is asked for, so use both halves.
    count = math.prod(shape)
    pairs = jax.random.bits(key, (-(-count // 2),), jnp.uint64)
    words = jnp.concatenate([pairs >> 32, pairs]).astype(jnp.uint32)
    return as_uniforms(words[:count].reshape(shape))


def as_uniforms(words: jax.Array) -> jax.Array:
    """A number in (0, 1) from each 32-bit word."""
    return ((words >> 1).astype(jnp.int32).astype(float) + 0.5) * 2.0**-31


def normal(u: jax.Array) -> jax.Array:
    """The standard normal quantile, to single precision, faster and further out than `erf_inv`.

    It is 2u - 1 times a function of s = √(2 - log 4u(1 - u)) that a polynomial fits.
    """
    product = jnp.maximum(4 * u * (1 - u), math.exp(-_FARTHEST)).astype(jnp.float32)
    offset, slope = map(float, _STRETCH.mapparms())
    t = offset + slope * jnp.sqrt(2 - jnp.log(product))
    return (2 * u - 1) * polynomial(chebyshev.cheb2poly(_STRETCH.coef), t).astype(float)


def _stretch(s: np.ndarray) -> np.ndarray:
    centred = np.sqrt(-np.expm1(2 - s**2))
    return -ndtri(np.exp(2 - s**2) / (1 + centred) / 2) / centred


_FARTHEST = 21  # The greatest -log 4u(1 - u), a little beyond any of `as_uniforms`.
_STRETCH = chebyshev.Chebyshev.interpolate(_stretch, 15, np.sqrt([2, 2 + _FARTHEST]))


def sample(d: Any, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
    """Draws by the family's own sampler, unless that is biased, slow or needs a concrete count."""
    name, size = builtin_name(d), (*shape, *d.batch_shape)
    if name == "Poisson":
        return counts.poisson(key, jnp.full(size, d.rate, float))
    if name in _GAMMA_POISSON:
        return counts.gamma_poisson(key, d.concentration, jnp.full(size, d.rate, float))
    if name == "BetaNegativeBinomial":
        return counts.beta_negative_binomial(key, d, size)
    if name == "HurdleProbs" and builtin_name(d.base_dist) in ("Poisson", *_GAMMA_POISSON):
        return counts.hurdle(key, d.gate, d.base_dist, size)
    if "Multinomial" in name:
        probs = d._dirichlet.sample(key, shape) if name == "DirichletMultinomial" else d.probs
        probs = jnp.broadcast_to(probs, (*shape, *d.event_shape))
        return jax.random.multinomial(jax.random.fold_in(key, 1), d.total_count, probs)
    if name in ("BinomialProbs", "BinomialLogits", "BetaBinomial"):  # These index by the count.
        d = copy.copy(d)
        d.total_count = jnp.asarray(d.total_count).astype(int)
    return d.sample(key, shape)


def _student(df: Any, u: jax.Array) -> jax.Array:
    """Bailey's polar form: a radius and an angle."""
    return jnp.sqrt(df * jnp.expm1(-2 * jnp.log(u[0]) / df)) * jnp.cos(jnp.pi * u[1])


def _multivariate_student(d: Any, u: jax.Array, key: jax.Array) -> jax.Array:
    spread = jnp.sqrt(d.df / 2) * jnp.exp(-_log_gamma(d.df / 2, u[-2:], key) / 2)
    return d.loc + spread * (d.scale_tril @ normal(u[:-2]))


def _beta(d: Any, u: jax.Array, key: jax.Array) -> jax.Array:
    return _dirichlet(jnp.array([d.concentration1, d.concentration0], float), u, key)[0]


def _dirichlet(concentration: jax.Array, u: jax.Array, key: jax.Array) -> jax.Array:
    return jax.nn.softmax(_log_gamma(concentration, u.reshape(2, -1), key))


def _log_gamma(shape: Any, u: jax.Array, key: jax.Array) -> jax.Array:
    """The log of a Gamma(shape, 1) draw, by Marsaglia and Tsang's rejection method.

    The first proposal comes from `u[0]`. At least 95% are accepted, so most of the evenness of
    Sobol points survives. A shape below 1 is raised by one, and `u[1]` scales the draw back.
    """
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3

    def propose(state: Any) -> Any:
        attempt, done, value = state
        fresh = jax.random.uniform(jax.random.fold_in(key, attempt), (2, *d.shape), jnp.float32)
        z = normal(jnp.where(attempt == 0, u[0], fresh[0]))
        cube = (1 + z / jnp.sqrt(9 * d)) ** 3
        log_cube = jnp.log(jnp.abs(cube))
        rejected = (cube <= 0) | (jnp.log(fresh[1]) >= z**2 / 2 + d * (1 - cube + log_cube))
        return attempt + 1, done | ~rejected, jnp.where(done, value, log_cube)

    start = (0, jnp.zeros(d.shape, bool), jnp.zeros(d.shape))
    log_cube = jax.lax.while_loop(lambda s: ~s[1].all() & (s[0] < 64), propose, start)[2]
    return jnp.log(d) + log_cube + jnp.where(shape < 1, jnp.log(u[1]) / shape, 0)


def _copula(d: Any, u: jax.Array, key: jax.Array) -> jax.Array:
    return _quantile(d.marginal_dist, ndtr(d.base_dist.scale_tril @ normal(u)))


def _quantile(d: Any, u: jax.Array) -> jax.Array:
    """`d.icdf(u)`, by bisection for the families, truncated or not, that have no closed form."""
    core = getattr(d, "base_dist", d) if "Truncated" in builtin_name(d) else d
    if not isinstance(core, dist.StudentT | dist.Gamma | dist.Beta):
        return (quantile_function(d) or d.icdf)(u)
    # Halve on a scale that is logarithmic in the distance from the centre.
    centre, width = (core.loc, core.scale) if isinstance(core, dist.StudentT) else (0.0, 1e-40)

    def halve(_: Any, bracket: Any) -> Any:
        middle = (bracket[0] + bracket[1]) / 2
        below = d.cdf(centre + width * jnp.sinh(middle)) < u
        return jnp.where(below, middle, bracket[0]), jnp.where(below, bracket[1], middle)

    ends = (
        jnp.full_like(u, jnp.arcsinh((end - centre) / width)) for end in supports.ends(d.support)
    )
    bracket = tuple(jnp.clip(end, -150.0, 150.0) for end in ends)
    return centre + width * jnp.sinh(sum(jax.lax.fori_loop(0, 32, halve, bracket)) / 2)
