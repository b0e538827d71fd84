"""Closed forms: those that are built in, and those that users register.

They run in float64, which is what keeps differences of log-gamma functions accurate.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr
from jax.scipy.stats import norm
from numpyro.distributions.transforms import ExpTransform

from jaxbound.core import choose
from jaxbound.core.gradients import safe_log, safe_sqrt
from jaxbound.core.log_gamma import log_gamma
from jaxbound.distributions.boxes import unbox
from jaxbound.distributions.draws import builtin_name
from jaxbound.distributions.family import Family
from jaxbound.distributions.finite import Table, sum_outcomes
from jaxbound.distributions.law import VANISHING, Law
from jaxbound.distributions.tails import log_student_peak
from jaxbound.distributions.wrappers import Image, Product
from jaxbound.divergences.integrands import ENTROPY, KL, SQUARED_HELLINGER, TV, Integrand

Rule = TypeVar("Rule", bound=Callable[..., Any])

REGISTERED: dict[tuple[Any, ...], Callable[..., Any]] = {}

# At a scale of one.
_STANDARD_ENTROPIES = {
    "Cauchy": math.log(4 * math.pi),
    "Gumbel": 1 + np.euler_gamma,
    "HalfCauchy": math.log(2 * math.pi),
    "HalfNormal": (1 + math.log(math.pi / 2)) / 2,
    "Laplace": 1 + math.log(2),
    "Logistic": 2.0,
    "Normal": (1 + math.log(2 * math.pi)) / 2,
}


def register_closed_form(divergence: str, p_type: type, q_type: type) -> Callable[[Rule], Rule]:
    """A decorator that gives a divergence a closed form for one pair of classes.

    The rule takes the two distributions, with float64 parameters, and returns the value over their
    broadcast batch. It is used by the methods "auto" and "exact", ahead of any built-in rule, when
    the two arguments have exactly these classes. Functions that are already compiled keep their
    old rule.

    Args:
        divergence: "tv", "kl" or "squared_hellinger". The symmetric ones also serve the pair
            reversed, and "squared_hellinger" also serves `hellinger`.
        p_type: The class of the first distribution.
        q_type: The class of the second.
    """
    choose("divergence", divergence, ("tv", "kl", "squared_hellinger"))
    for name, cls in (("p_type", p_type), ("q_type", q_type)):
        if not isinstance(cls, type):
            raise TypeError(f"{name} must be a class, such as dist.BernoulliProbs; got {cls!r}.")

    def register(rule: Rule) -> Rule:
        if divergence != "kl":
            REGISTERED[divergence, q_type, p_type] = lambda q, p: rule(p, q)
        REGISTERED[divergence, p_type, q_type] = rule
        return rule

    return register


def closed_form(integrand: Integrand, laws: list[Law]) -> Callable[..., jax.Array] | None:
    """The built-in formula `(integrand, *laws) -> value` for these families, if there is one."""
    families = set(map(_family, laws))
    for members, integrands, formula in _FORMULAS:
        if families <= members and integrand in integrands:
            return formula
    return None


def _family(law: Law) -> str:
    if isinstance(law, Product):
        return f"Independent {_family(law.factors)}"
    if isinstance(law, Image) and type(unbox(law.bijection)) is ExpTransform:
        return f"Exp {_family(law.base)}"
    return builtin_name(law.dist) if isinstance(law, Family) else type(law).__name__


def _tables(integrand: Integrand, *tables: Table) -> jax.Array:
    size = max(len(table.probs) for table in tables)

    def padded(values: jax.Array, fill: float) -> jax.Array:
        return jnp.pad(values, (0, size - len(values)), constant_values=fill)

    probs = [padded(tables[i].probs, 0) for i in (0, -1)]
    logs = [padded(tables[i].log_probs, -jnp.inf) for i in (0, -1)]
    return sum_outcomes(functools.partial(_of_masses, integrand), *probs, *logs)


def _of_masses(
    integrand: Integrand, p: jax.Array, q: jax.Array, a: jax.Array, b: jax.Array
) -> jax.Array:
    """The integrand at masses p and q, with logs a and b. So a zero keeps its derivative."""
    if integrand is TV:
        return jnp.sign(p - q) * (p - q) / 2
    if integrand is SQUARED_HELLINGER:
        return integrand.pointwise((a, b), jnp.zeros(()))
    if integrand is ENTROPY:
        return -p * jnp.where(a > -jnp.inf, a, 0)
    lacking = jnp.where((a > VANISHING / 2) & (b == -jnp.inf), jnp.inf, 0)
    return p * jnp.where(jnp.minimum(a, b) > -jnp.inf, a - b - 1, 0) + q + lacking


def _normal(integrand: Integrand, *laws: Family) -> jax.Array:
    p, q = laws[0].dist, laws[-1].dist
    # In the units of q: p = N(gap, ratio) and q = N(0, 1).
    gap, ratio = (p.loc - q.loc) / q.scale, p.scale / q.scale
    excess, log_ratio = (ratio - 1) * (ratio + 1), jnp.log(ratio)
    if integrand is KL:
        return (gap**2 + excess) / 2 - log_ratio
    if integrand is SQUARED_HELLINGER:
        widths = jnp.log1p((ratio - 1) ** 2 / (2 * ratio)) / 2
        return -jnp.expm1(-widths - gap**2 / (4 * (1 + ratio**2)))
    # The densities cross at the roots of a x² + 2 b x + c. As the scales meet, one root leaves
    # for infinity, so take the pair in the form that does not cancel.
    same = (gap == 0) & (ratio == 1)
    gap = jnp.where(same, 1, gap)
    a, b, c = excess, gap, -(gap**2) - 2 * ratio**2 * log_ratio
    pivot = -b - jnp.where(b < 0, -1, 1) * ratio * jnp.sqrt(gap**2 + 2 * excess * log_ratio)
    finite = jnp.abs(a) > 1e-30 * jnp.abs(pivot)
    roots = jnp.stack([c / pivot, jnp.where(finite, pivot / jnp.where(finite, a, 1), 1e30)])
    differences = ndtr((roots - gap) / ratio) - ndtr(roots)
    return jnp.where(same, 0, jnp.abs(differences[0] - differences[1]))


def _log_normal(integrand: Integrand, law: Any) -> jax.Array:
    return _scalar_entropy(integrand, law.base) + law.base.dist.loc


def _laplace_or_normal(integrand: Integrand, *laws: Family) -> jax.Array:
    """KL, as a moment of p less its entropy. In the units of q, p has a `gap` and a `ratio`."""
    p, q = (law.dist for law in laws)
    gap, ratio = (p.loc - q.loc) / q.scale, p.scale / q.scale
    distance = jnp.where(gap < 0, -gap, gap)
    if builtin_name(q) == "Normal":
        cross = gap**2 / 2 + ratio**2 + math.log(2 * math.pi) / 2
    elif builtin_name(p) == "Normal":
        z = distance / ratio
        cross = distance + 2 * ratio * (norm.pdf(z) - z * ndtr(-z)) + math.log(2)
    else:
        cross = distance + ratio * jnp.exp(-distance / ratio) + math.log(2)
    return cross - jnp.log(ratio) - _STANDARD_ENTROPIES[builtin_name(p)]


def _scalar_entropy(integrand: Integrand, law: Family) -> jax.Array:
    d, name = law.dist, builtin_name(law.dist)
    if name == "Uniform":
        return jnp.log(1.0 * d.high - d.low)
    if name == "Weibull":
        standard = 1 + np.euler_gamma * (1 - 1 / d.concentration) - jnp.log(1.0 * d.concentration)
    elif name == "StudentT":  # The peak's slope in ν/2 is a difference of digammas.
        peak, slope = jax.value_and_grad(log_student_peak)(d.df / 2)
        standard = (d.df + 1) / 2 * (slope + 1 / d.df) - peak
    else:
        standard = _STANDARD_ENTROPIES[name]
    return standard + jnp.log(1.0 * d.scale)


def _loc_and_factor(law: Any) -> tuple[jax.Array, jax.Array]:
    if isinstance(law, Product):
        return _loc_and_factor(law.factors)
    d = law.dist
    factor = d.scale_tril if d.event_shape else jnp.diag(d.scale)
    return jnp.broadcast_to(1.0 * d.loc, len(factor)), 1.0 * factor


def _gaussian(integrand: Integrand, *laws: Law) -> jax.Array:
    p, q = _loc_and_factor(laws[0]), _loc_and_factor(laws[-1])
    dims = len(p[0])
    if integrand is ENTROPY:
        return jnp.log(jnp.diag(p[1])).sum() + dims * (1 + math.log(2 * math.pi)) / 2
    gap, ratio = (solve_triangular(q[1], a, lower=True) for a in (p[0] - q[0], jnp.tril(p[1])))
    log_ratio = jnp.log(jnp.diag(ratio)).sum()
    if integrand is KL:
        return ((gap**2).sum() + (ratio**2).sum() - dims) / 2 - log_ratio
    middle = jnp.linalg.cholesky((ratio @ ratio.T + jnp.eye(dims)) / 2)
    distance = (solve_triangular(middle, gap, lower=True) ** 2).sum()
    return -jnp.expm1(log_ratio / 2 - jnp.log(jnp.diag(middle)).sum() - distance / 8)


def _gamma(integrand: Integrand, *laws: Family) -> jax.Array:
    def log_normaliser(concentration: jax.Array, rate: jax.Array) -> jax.Array:
        return log_gamma(concentration) - concentration * jnp.log(rate)

    params = [(getattr(law.dist, "concentration", 1), law.dist.rate) for law in laws]
    return _exponential_family(integrand, log_normaliser, params, (1, 0))


def _beta(integrand: Integrand, *laws: Family) -> jax.Array:
    def log_normaliser(a: jax.Array, b: jax.Array) -> jax.Array:
        return log_gamma(a) + log_gamma(b) - log_gamma(a + b)

    params = [(law.dist.concentration1, law.dist.concentration0) for law in laws]
    return _exponential_family(integrand, log_normaliser, params, (1, 1))


def _dirichlet(integrand: Integrand, *laws: Family) -> jax.Array:
    def log_normaliser(concentration: jax.Array) -> jax.Array:
        return log_gamma(concentration).sum() - log_gamma(concentration.sum())

    params = [(law.dist.concentration,) for law in laws]
    return _exponential_family(integrand, log_normaliser, params, (1,))


def _exponential_family(
    integrand: Integrand, log_normaliser: Callable[..., jax.Array], params: list[Any], flat: Any
) -> jax.Array:
    """KL is the Bregman divergence of the log normaliser, and log(1 - H²) is its Jensen gap.

    The parameters `flat` give a constant density, and the entropy is a Bregman divergence to that.
    """
    p, q = (tuple(jnp.asarray(a, float) for a in params[i]) for i in (0, -1))
    if integrand is SQUARED_HELLINGER:
        middle = jax.tree.map(lambda a, b: (a + b) / 2, p, q)
        return -jnp.expm1(log_normaliser(*middle) - (log_normaliser(*p) + log_normaliser(*q)) / 2)
    step = jax.tree.map(jnp.subtract, q if integrand is KL else flat, p)
    at_p, slope = jax.jvp(log_normaliser, p, step)
    return log_normaliser(*q) - at_p - slope if integrand is KL else at_p + slope


def _poisson(integrand: Integrand, *laws: Family) -> jax.Array:
    p, q = (jnp.asarray(law.dist.rate, float) for law in laws)
    if integrand is KL:
        return _of_masses(KL, p, q, safe_log(p), safe_log(q))
    return -jnp.expm1(-((safe_sqrt(p) - safe_sqrt(q)) ** 2) / 2)


_SMOOTH = (KL, SQUARED_HELLINGER, ENTROPY)
_FORMULAS: list[tuple[set[str], tuple[Integrand, ...], Callable[..., jax.Array]]] = [
    ({"Table"}, (TV, *_SMOOTH), _tables),
    ({"Normal"}, (TV, KL, SQUARED_HELLINGER), _normal),
    ({"Normal", "Laplace"}, (KL,), _laplace_or_normal),
    ({*_STANDARD_ENTROPIES, "StudentT", "Uniform", "Weibull"}, (ENTROPY,), _scalar_entropy),
    ({"Exp Normal"}, (ENTROPY,), _log_normal),
    ({"MultivariateNormal", "LowRankMultivariateNormal", "Independent Normal"}, _SMOOTH, _gaussian),
    ({"Gamma", "Exponential"}, _SMOOTH, _gamma),
    ({"Beta"}, _SMOOTH, _beta),
    ({"Dirichlet"}, _SMOOTH, _dirichlet),
    ({"Poisson"}, (KL, SQUARED_HELLINGER), _poisson),
]
