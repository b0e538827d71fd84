"""Closed forms: those that are built in, and those that users register.

They run in float64, which is what keeps differences of log-gamma functions accurate.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import digamma, gammaln, ndtr

from jaxbound.core import choose
from jaxbound.core.gradients import safe_log, safe_sqrt
from jaxbound.distributions.draws import builtin_name
from jaxbound.distributions.family import Family
from jaxbound.distributions.finite import Table
from jaxbound.distributions.law import Law
from jaxbound.distributions.wrappers import Product
from jaxbound.divergences.integrands import ENTROPY, KL, SQUARED_HELLINGER, TV, Integrand

Rule = TypeVar("Rule", bound=Callable[..., Any])

REGISTERED: dict[tuple[Any, ...], Callable[..., Any]] = {}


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


def closed_form(integrand: Integrand, *laws: Law) -> jax.Array | None:
    """The value by a built-in formula, if there is one for these laws."""
    for read, formula in _FORMULAS:
        params = [read(law) for law in laws]
        if (
            all(p is not None for p in params)
            and (value := formula(integrand, *params)) is not None
        ):
            return value
    return None


def _family(law: Law, *names: str) -> Any:
    return law.dist if isinstance(law, Family) and builtin_name(law.dist) in names else None


def _tables(integrand: Integrand, *tables: Table) -> jax.Array:
    size = max(len(table.probs) for table in tables)

    def padded(values: jax.Array, fill: float) -> jax.Array:
        return jnp.pad(values, (0, size - len(values)), constant_values=fill)

    if integrand is TV:  # From the probabilities, so that a zero keeps its derivative.
        gap = padded(tables[0].probs, 0) - padded(tables[1].probs, 0)
        return (jnp.sign(gap) * gap).sum() / 2
    logs = jnp.stack([padded(table.log_probs, -jnp.inf) for table in tables])
    return integrand.pointwise(logs, jnp.zeros(size)).sum()


def _normal(integrand: Integrand, p: Any, q: Any = None) -> jax.Array:
    if integrand is ENTROPY:
        return jnp.log(1.0 * p.scale) + (1 + math.log(2 * math.pi)) / 2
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


def _read_gaussian(law: Law) -> tuple[jax.Array, jax.Array] | None:
    if isinstance(law, Product) and (d := _family(law.factors, "Normal")):
        return 1.0 * d.loc, jnp.diag(1.0 * d.scale)
    d = _family(law, "MultivariateNormal", "LowRankMultivariateNormal")
    return d and (jnp.broadcast_to(1.0 * d.loc, d.event_shape), 1.0 * d.scale_tril)


def _gaussian(integrand: Integrand, p: Any, q: Any = None) -> jax.Array | None:
    dims = len(p[0])
    if integrand is ENTROPY:
        return jnp.log(jnp.diag(p[1])).sum() + dims * (1 + math.log(2 * math.pi)) / 2
    if integrand is TV:
        return None
    gap, ratio = (solve_triangular(q[1], a, lower=True) for a in (p[0] - q[0], jnp.tril(p[1])))
    log_ratio = jnp.log(jnp.diag(ratio)).sum()
    if integrand is KL:
        return ((gap**2).sum() + (ratio**2).sum() - dims) / 2 - log_ratio
    middle = jnp.linalg.cholesky((ratio @ ratio.T + jnp.eye(dims)) / 2)
    distance = (solve_triangular(middle, gap, lower=True) ** 2).sum()
    return -jnp.expm1(log_ratio / 2 - jnp.log(jnp.diag(middle)).sum() - distance / 8)


def _read_gamma(law: Law) -> jax.Array | None:
    d = _family(law, "Gamma", "Exponential")
    return d and jnp.array([getattr(d, "concentration", 1), d.rate], float)


def _read_dirichlet(law: Law) -> jax.Array | None:
    if d := _family(law, "Beta"):
        return jnp.array([d.concentration1, d.concentration0], float)
    d = _family(law, "Dirichlet")
    return d and 1.0 * d.concentration


def _exponential_family(
    log_normaliser: Callable[[jax.Array], jax.Array], entropy: Callable[[jax.Array], jax.Array]
) -> Callable[..., jax.Array | None]:
    """KL is the Bregman divergence of the log normaliser, and log(1 - H²) is its Jensen gap."""

    def formula(integrand: Integrand, p: jax.Array, q: Any = None) -> jax.Array | None:
        if integrand is KL:
            at_p, slope = jax.jvp(log_normaliser, (p,), (q - p,))
            return log_normaliser(q) - at_p - slope
        if integrand is SQUARED_HELLINGER:
            ends = (log_normaliser(p) + log_normaliser(q)) / 2
            return -jnp.expm1(log_normaliser((p + q) / 2) - ends)
        return log_normaliser(p) + entropy(p) if integrand is ENTROPY else None

    return formula


_gamma = _exponential_family(
    lambda p: gammaln(p[0]) - p[0] * jnp.log(p[1]),
    lambda p: p[0] - (p[0] - 1) * (digamma(p[0]) - jnp.log(p[1])),
)
_dirichlet = _exponential_family(
    lambda p: gammaln(p).sum() - gammaln(p.sum()),
    lambda p: -((p - 1) * (digamma(p) - digamma(p.sum()))).sum(),
)


def _poisson(integrand: Integrand, p: Any, q: Any = None) -> jax.Array | None:
    if integrand is KL:
        return KL.pointwise(safe_log(jnp.array([p.rate, q.rate], float)), jnp.zeros(()))
    if integrand is SQUARED_HELLINGER:
        return -jnp.expm1(-((safe_sqrt(1.0 * p.rate) - safe_sqrt(1.0 * q.rate)) ** 2) / 2)
    return None


_FORMULAS: list[tuple[Callable[[Law], Any], Callable[..., jax.Array | None]]] = [
    (lambda law: law if isinstance(law, Table) else None, _tables),
    (lambda law: _family(law, "Normal"), _normal),
    (_read_gaussian, _gaussian),
    (_read_gamma, _gamma),
    (_read_dirichlet, _dirichlet),
    (lambda law: _family(law, "Poisson"), _poisson),
]
