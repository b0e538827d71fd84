"""The mass that a scalar law puts in each bin, in log space."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr

from jaxbound.distributions.blend import Blend
from jaxbound.distributions.draws import builtin_name
from jaxbound.distributions.family import Family
from jaxbound.distributions.finite import Table
from jaxbound.distributions.law import Law
from jaxbound.divergences import deterministic
from jaxbound.divergences.problem import Problem

# The log CDF of the standard member, for location-scale families that are symmetric about zero.
_LOG_CDFS: dict[str, Any] = {
    "Normal": log_ndtr,
    "Logistic": jax.nn.log_sigmoid,
    "Laplace": lambda z: jnp.where(
        z < 0, z - jnp.log(2), jnp.log1p(-jnp.exp(-jnp.where(z < 0, 0, z)) / 2)
    ),
    "Cauchy": lambda z: jnp.log(jnp.arctan2(1, -z) / jnp.pi),
}


def log_bin_masses(law: Law, edges: jax.Array, dtype: str) -> tuple[jax.Array, jax.Array]:
    """For the bins between `edges`, closed on the left and open-ended; and whether it converged.

    Normal, logistic, Laplace and Cauchy laws and their mixtures come from the CDF, however far away
    they lie. Any other law is integrated, which needs no CDF and is differentiable in every
    parameter, down to masses of 1e-300.
    """
    if _is_symmetric(law):
        return _symmetric(law, edges), jnp.array(True)
    if isinstance(law, Blend) and all(map(_is_symmetric, law.stacks)):
        logs = [jax.vmap(_symmetric, (0, None))(stack, edges) for stack in law.stacks]
        tables: list[Law] = [Table.from_logits(rows) for rows in logs]
        mixed: Any = Blend.of(tables, list(law.sizes), law.weights, dtype).simplified()
        return mixed.log_probs, jnp.array(True)
    if not deterministic.is_solvable([law]):
        raise ValueError("A transformed distribution on infinitely many atoms cannot be binned.")

    def terms(params: Any, logs: jax.Array, log_weight: jax.Array, x: jax.Array) -> jax.Array:
        index = (x >= params[1][:, None]).sum(0)
        return jnp.exp(logs) * (index == jnp.arange(len(edges) + 1)[:, None])

    def log_densities(params: Any, x: jax.Array, kind: int) -> jax.Array:
        return params[0].log_density(x, kind)[None]

    problem = Problem((law, edges), log_densities, terms, [law], breaks=edges)
    sums, converged = deterministic.solve(problem, None, dtype)
    return jnp.log(sums.values + 1e-300), converged


def _is_symmetric(law: Law) -> bool:
    return isinstance(law, Family) and builtin_name(law.dist) in _LOG_CDFS


def _symmetric(law: Any, edges: jax.Array) -> jax.Array:
    z = (edges - law.dist.loc) / law.dist.scale
    log_cdf = _LOG_CDFS[builtin_name(law.dist)]
    below, above = log_cdf(z), log_cdf(-z)
    # Subtract in whichever tail the bin lies, where both terms are small and keep their digits.
    right = z[:-1] + z[1:] > 0
    larger, smaller = (
        jnp.where(right, above[:-1], below[1:]),
        jnp.where(right, above[1:], below[:-1]),
    )
    inner = larger + jnp.log(-jnp.expm1(jnp.minimum(smaller - larger, -1e-300)))
    return jnp.concatenate([below[:1], inner, above[-1:]])
