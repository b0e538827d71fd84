"""The mass that a scalar law puts in each bin, in log space."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions.transforms import ExpTransform

from jaxbound.distributions import tails
from jaxbound.distributions.blend import Blend
from jaxbound.distributions.boxes import unbox
from jaxbound.distributions.family import Family
from jaxbound.distributions.finite import Table
from jaxbound.distributions.law import Law
from jaxbound.distributions.nudges import with_every_outcome
from jaxbound.distributions.wrappers import Image
from jaxbound.divergences import deterministic
from jaxbound.divergences.problem import Problem


def log_bin_masses(law: Law, edges: jax.Array, dtype: str) -> tuple[jax.Array, jax.Array]:
    """For the bins between `edges`, closed on the left and open-ended; and whether it converged.

    The laws in `tails` and their mixtures come from the CDF, however far away they lie. Any other
    law is integrated, which is differentiable in every parameter, down to masses of 1e-300.
    """
    if _has_tails(law):
        return _from_tails(law, edges), jnp.array(True)
    if isinstance(law, Blend) and all(map(_has_tails, law.stacks)):
        logs = [jax.vmap(_from_tails, (0, None))(stack, edges) for stack in law.stacks]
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

    problem = Problem((with_every_outcome(law), edges), log_densities, terms, [law], breaks=edges)
    sums, converged = deterministic.solve(problem, None, dtype)
    return jnp.log(sums.values + tails.LEAST_MASS), converged


def _has_tails(law: Law) -> bool:
    if isinstance(law, Image):
        return type(unbox(law.bijection)) is ExpTransform and _has_tails(law.base)
    return isinstance(law, Family) and tails.has_tails(law.dist)


def _log_tails(law: Any, x: jax.Array) -> tails.Tails:
    if isinstance(law, Image):
        return tails.of_positive(x, lambda log_x: _log_tails(law.base, log_x))
    return tails.log_tails(law.dist, x)


def _from_tails(law: Law, edges: jax.Array) -> jax.Array:
    upper, logs = _log_tails(law, edges)
    upper = jnp.pad(upper, 1, constant_values=(False, True))
    return tails.log_masses(upper, jnp.pad(logs, 1, constant_values=-jnp.inf))
