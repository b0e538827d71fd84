"""Bayesian transfer: bounds on the lack of convergence C from the posterior."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution

from jaxbound.core import UNIT, Status, as_floats, poison
from jaxbound.distributions import Mixture
from jaxbound.divergences import Estimate, tv
from jaxbound.divergences.api import raise_if_invalid
from jaxbound.epistemic.decomposition import Decomposition, require_decomposition
from jaxbound.epistemic.tasks import Tasks
from jaxbound.epistemic.terms import Question, ask, measure


def parameter_convergence(
    posterior: Distribution,
    best: Distribution,
    *,
    key: jax.Array | None = None,
    num_samples: int | None = None,
) -> Estimate:
    """C^Θ = TV(posterior, best), between distributions of the parameters. It bounds C.

    It is 1 for a point mass against a continuous posterior. There, use `expected_convergence`.

    Args:
        posterior: The posterior over the parameters, as one distribution with no batch axes.
        best: The parameter distribution whose predictive is the best approximation.
        key: A random key, for parameters in several dimensions.
        num_samples: The budget of points.
    """
    names = [getattr(d, "_names", None) for d in (posterior, best)]
    if all(names) and names[0] != names[1]:
        raise ValueError(f"posterior has the columns {names[0]}, but best has {names[1]}.")
    found = tv(posterior, best, key=key, num_samples=num_samples)
    if found.value.ndim:
        raise ValueError(
            f"The parameter distributions have batch shape {found.value.shape}, but C^Θ is between "
            "joint distributions. Use .to_event() to join independent parameters."
        )
    return dataclasses.replace(found, name="parameter_convergence")


def expected_convergence(
    predictor: Mixture,
    best: Distribution,
    *,
    key: jax.Array | None = None,
    num_samples: int | None = None,
) -> Estimate:
    """E_posterior TV(P_θ, best), over the draws of a posterior predictive. It bounds C.

    Unlike C^Θ, it tends to zero as the posterior contracts on the best parameters.

    Args:
        predictor: The posterior predictive, from `predictive`.
        best: The best approximation, a distribution of the outcome.
        key: A random key, for outcomes in several dimensions.
        num_samples: The budget of points.
    """
    question = ask(best, Tasks.from_mixture(predictor), None, None, key, num_samples)
    found = _mean_error(question)
    raise_if_invalid(
        found.status, {"best": question.boxes["predictor"], "predictor": question.boxes["source"]}
    )
    return found


@jax.jit
def _mean_error(question: Question) -> Estimate:
    found = measure(question, ("errors",))
    value, stderr = ((found.weights * terms.errors).sum() for terms in (found.terms, found.stderr))
    return Estimate(value, stderr, found.status, "expected_convergence", found.method)


def bayesian_transfer(decomposition: Decomposition, convergence: Any) -> Decomposition:
    """The same decomposition, with a Bayesian bound in place of C in every decomposed margin.

    The "quantile" and "cvar" margins come from the errors themselves, so they do not change.

    Args:
        decomposition: From `decompose`, with `best`.
        convergence: From `parameter_convergence` or `expected_convergence`, or a number. Both are
            at least C, so where numerical error puts it below C, C is kept.
    """
    d = require_decomposition(decomposition)
    if not d.has_best:
        raise ValueError("A bound on C needs C apart from B: call decompose with best=.")
    value = as_floats("convergence", getattr(convergence, "value", convergence))
    fault = UNIT.check("convergence", value, Status.INVALID_SETTING)
    statuses = d.status, getattr(convergence, "status", 0), fault
    if value.shape != d.convergence.shape:
        raise ValueError(f"convergence must have shape {d.convergence.shape}, not {value.shape}.")
    errors = d.stderr.convergence, getattr(convergence, "stderr", 0)
    value, error, status = _greater((value, d.convergence), errors, statuses)
    stderr = d.stderr._replace(convergence=error)
    return dataclasses.replace(d, convergence=value, stderr=stderr, status=status, bayesian=True)


@jax.jit
def _greater(values: Any, errors: Any, statuses: Any) -> tuple[jax.Array, ...]:
    status = statuses[0] | statuses[1] | statuses[2]
    return poison(jnp.maximum(*values), status), jnp.maximum(*errors), status
