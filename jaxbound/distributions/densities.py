"""A family's log density and CDF: numpyro's, unless that is slow or has a wrong derivative."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxbound.core.gradients import clamp, graft
from jaxbound.distributions import supports, tails
from jaxbound.distributions.draws import builtin_name
from jaxbound.distributions.gammas import FORMULAS, log_gamma_mass

CORNER = 1e-5  # A kink in a log density is rounded over this share of the scale.


def log_prob(d: Any, x: jax.Array, rounded: bool = False) -> jax.Array:
    """The log density of one member `d` at the rows of `x`, which lie in its support.

    If `rounded`, its derivatives are those of a rounded corner.
    """
    name = builtin_name(d)
    if mass := _mass_of_base(d):
        return log_prob(d.base_dist, x, rounded) - mass(*supports.ends(d.support))
    if name == "HurdleProbs":
        return _hurdle(d, x)
    if name in FORMULAS:
        return FORMULAS[name](d, x * 1.0)
    if name == "MultivariateNormal":  # numpyro solves for every point.
        whiten = solve_triangular(d.scale_tril, jnp.eye(x.shape[-1]), lower=True)
        peak = jnp.log(jnp.diag(whiten)).sum() - len(whiten) * math.log(2 * math.pi) / 2
        return peak - (((x - d.loc) @ whiten.T) ** 2).sum(-1) / 2
    if rounded and (kink := corner(d)):
        loc, width = kink  # The log density is two straight lines.
        radius = rounded_abs(x - loc, width)
        if name == "Laplace":
            return d.log_prob(loc) - radius / d.scale
        return (
            d.log_prob((loc + x + radius) / 2)
            + d.log_prob((loc + x - radius) / 2)
            - d.log_prob(loc)
        )
    return d.log_prob(x)


def cdf(d: Any, x: jax.Array) -> jax.Array:
    """The distribution function of a scalar `d`, at points inside its support."""
    if mass := _mass_of_base(d):
        low, high = supports.ends(d.support)
        return jnp.exp(jax.vmap(mass, (None, 0))(low, x) - mass(low, high))
    if tails.has_tails(d) and builtin_name(d) != "Normal":  # Its own is right, and faster.
        upper, logs = tails.log_tails(d, x)
        return jnp.where(upper, -jnp.expm1(logs), jnp.exp(logs))
    return d.cdf(x)


def rounded_abs(x: jax.Array, width: Any) -> jax.Array:
    """|x|, with the derivatives of a rounded corner, so that quadrature sees the second one."""
    most = float(jnp.finfo(x.dtype).max) ** 0.5 / 2
    return graft(jnp.abs(x), jnp.sqrt(clamp(x, -most, most) ** 2 + width**2))


def corner(d: Any) -> tuple[Any, Any] | None:
    """Where a Laplace density, truncated or not, has its kink, and the width to round it by."""
    core = getattr(d, "base_dist", d) if builtin_name(d) else d
    kinked = builtin_name(core) in (
        "Laplace",
        "AsymmetricLaplace",
        "AsymmetricLaplaceQuantile",
    )
    return (1.0 * core.loc, CORNER * jax.lax.stop_gradient(core.scale)) if kinked else None


def _hurdle(d: Any, k: jax.Array) -> jax.Array:
    """Each count takes the log of its own side of the gate, since the other may be zero."""
    if hasattr(d, "gate_logits"):
        gate = jax.nn.log_sigmoid(jnp.where(k == 0, d.gate_logits, -d.gate_logits))
    else:
        gate = jnp.log(jnp.where(k == 0, d.gate, 1 - d.gate))
    logs = log_prob(d.base_dist, jnp.append(jnp.maximum(k, 1), 0))
    return gate + jnp.where(k == 0, 0, logs[:-1] - jnp.log(-jnp.expm1(logs[-1])))


def _mass_of_base(d: Any) -> Callable[[Any, Any], jax.Array] | None:
    """For a truncation, the log mass of its base between two points.

    numpyro's own has a wrong or NaN derivative at a cut through the centre, or at an end.
    """
    if "Truncated" not in builtin_name(d) or not hasattr(d, "base_dist"):
        return None
    gamma = builtin_name(d.base_dist) == "Gamma"
    if not (gamma or tails.has_tails(d.base_dist)):
        return None
    mass = log_gamma_mass if gamma else _log_mass
    return lambda low, high: mass(d.base_dist, jnp.array([low, high], float))


def _log_mass(d: Any, ends: jax.Array) -> jax.Array:
    """The log mass between two ends, which may be infinite."""
    finite = jnp.isfinite(ends)
    upper, logs = tails.log_tails(d, jnp.where(finite, ends, d.loc))
    upper, logs = jnp.where(finite, upper, ends > 0), jnp.where(finite, logs, -jnp.inf)
    return tails.log_masses(upper, logs)[0]
