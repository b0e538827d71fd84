"""Integrals with no randomness: quadrature for the continuous part and sums for the atoms."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxbound.distributions.law import ATOM, CONTINUOUS, Law
from jaxbound.divergences.problem import Problem, Sums
from jaxbound.divergences.quadrature import integrate
from jaxbound.divergences.summation import sum_lattice, sum_listed

# How rough a panel may be, relative to its mass. The error is usually hundreds of times smaller.
_TOLERANCE = {"float32": 1e-4, "float64": 1e-7}
ACCEPTED_ERROR = 3e-4  # Past this, as a share of any value over one, a result has not converged.


def is_discrete(laws: Sequence[Law]) -> bool:
    """Whether all the mass is on atoms."""
    return all(law.traits.kinds == {ATOM} for law in laws)


def is_solvable(laws: Sequence[Law]) -> bool:
    """Whether `solve` can take these laws: on the real line, or on atoms that can be listed."""
    listed = all(law.traits.atoms is not None for law in laws)
    return listed and (laws[0].traits.event_shape == () or is_discrete(laws))


def solve(problem: Problem, budget: int | None, dtype: str) -> tuple[Sums, jax.Array]:
    """The problem's integrals, and whether they converged.

    Each density must integrate to one, so mass that was missed is seen, and joins the error.
    """
    traits = [law.traits for law in problem.laws]
    lattice = any(trait.lattice for trait in traits)
    parts = []
    if any(CONTINUOUS in trait.kinds for trait in traits):
        parts.append(integrate(problem, budget, _TOLERANCE[dtype]))
    if lattice:
        parts.append(sum_lattice(problem, budget))
    if any(trait.atoms for trait in traits):
        parts.append(sum_listed(problem, skip_integers=lattice))
    sums = functools.reduce(Sums.plus, parts)
    missed, size = jax.lax.stop_gradient((jnp.abs(sums.masses - 1).max(), jnp.abs(sums.values)))
    errors = sums.errors + missed * jnp.maximum(size, 1)
    return sums._replace(errors=errors), (errors <= ACCEPTED_ERROR * jnp.maximum(size, 1)).all()
