"""The mass that a scalar law puts in each bin, in log space."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.distributions.blend import Blend
from jaxbound.distributions.finite import Table
from jaxbound.distributions.law import Law
from jaxbound.divergences import deterministic
from jaxbound.divergences.problem import Problem
from jaxbound.divergences.tails import LEAST_MASS, has_tails, log_tails


def log_bin_masses(law: Law, edges: jax.Array, dtype: str) -> tuple[jax.Array, jax.Array]:
    """For the bins between `edges`, closed on the left and open-ended; and whether it converged.

    The laws in `tails` and their mixtures come from the CDF, however far away they lie. Any other
    law is integrated, which is differentiable in every parameter, down to masses of 1e-300.
    """
    if has_tails(law):
        return _from_tails(law, edges), jnp.array(True)
    if isinstance(law, Blend) and all(map(has_tails, law.stacks)):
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

    problem = Problem((law, edges), log_densities, terms, [law], breaks=edges)
    sums, converged = deterministic.solve(problem, None, dtype)
    return jnp.log(sums.values + LEAST_MASS), converged


def _from_tails(law: Law, edges: jax.Array) -> jax.Array:
    upper, logs = log_tails(law, edges)
    upper = jnp.pad(upper, 1, constant_values=(False, True))
    logs = jnp.pad(logs, 1, constant_values=-jnp.inf)
    # A bin on one side of the median is the difference of two tails, and one across it is the rest.
    a, b, across = logs[:-1], logs[1:], upper[1:] & ~upper[:-1]
    outer, inner = jnp.where(upper[:-1], a, b), jnp.where(upper[:-1], b, a)
    share = -jnp.expm1(jnp.where(across, a, inner - outer)) - jnp.where(across, jnp.exp(b), 0)
    return jnp.where(across, 0, outer) + jnp.log(jnp.maximum(share, LEAST_MASS))
