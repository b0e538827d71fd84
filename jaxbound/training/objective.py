"""What `fit` minimises, as a function of the floats that it trains."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from numpyro.distributions import Distribution

from jaxbound.core import result, static
from jaxbound.distributions.boxes import box_distribution
from jaxbound.epistemic import Tasks, decompose
from jaxbound.optimize.loop import descend
from jaxbound.optimize.quasi_newton import quasi_newton
from jaxbound.training.optimizers import Floats, fisher_scales
from jaxbound.training.reference import Comparison, Reference
from jaxbound.training.trees import Packed

_POLISHING_STEPS = 200


@result
class Tail:
    """A margin from the tail of the errors. Unlike the others, it needs every task at each step."""

    source: Tasks
    target: Tasks | None
    delta: jax.Array
    method: str = static()

    def margin(self, predictor: Distribution, key: Any) -> jax.Array:
        """The predictor's margin."""
        terms = decompose(predictor, self.source, self.target, key=key)
        return terms.margin(self.delta, self.method)


@result
class Objective:
    """`nll + weight * margin`, less the part of the margin that the parameters cannot change."""

    family: Packed
    nll: Packed
    rest: Packed  # The leaves of the parameters that are not trained.
    weight: jax.Array
    reference: Reference
    tail: Tail | None

    def on(self, reference: Reference) -> "Objective":
        """The objective on a minibatch of the reference."""
        return dataclasses.replace(self, reference=reference)

    def predictor(self, floats: Floats) -> Distribution:
        """The model's distribution."""
        predictor = self._call(self.family, floats)
        box_distribution("family(params)", predictor)
        return predictor

    def compare(self, floats: Floats) -> Comparison:
        """The model beside the reference."""
        return self.reference.compare(self.predictor(floats))

    def loss(self, floats: Floats, warm: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The loss, or if `warm` that of the warm start, and its terms."""
        predictor = self.predictor(floats)
        found = self.reference.compare(predictor)
        terms = {"convergence": found.tv(), "margin": found.tv(), "nll": self._nll(floats)}
        if self.tail is not None:
            margin = functools.partial(self.tail.margin, predictor, self.reference.key)
            terms["margin"] = jax.lax.cond(warm, found.tv, margin)
        trained = jnp.where(warm, found.warm_loss(), terms["margin"])
        return terms["nll"] + self.weight * trained, terms

    def scales(self, floats: Floats, warm: Any) -> Floats:
        """How far each parameter must move to change the distribution."""

        def log_ratio(floats: Floats) -> tuple[jax.Array, jax.Array]:
            return (found := self.compare(floats)).log_ratio, found.weights

        logs, pull_back, weights = jax.vjp(log_ratio, floats, has_aux=True)
        # Outliers have huge scores, but TV ignores them.
        weights *= jnp.where(warm, 1, jnp.exp(jnp.clip(logs, -60, 0)))
        return fisher_scales(pull_back, weights, floats)

    def _nll(self, floats: Floats) -> jax.Array:
        if self.nll.unpack() is None:
            return jnp.zeros(())
        value = jnp.asarray(self._call(self.nll, floats), float)
        if value.shape != ():
            raise ValueError(f"nll must return a scalar, but its result has shape {value.shape}.")
        return value

    def _call(self, function: Packed, floats: Floats) -> Any:
        points = () if self.reference.points is None else (self.reference.points,)
        return function.unpack()(self.rest.unpack(floats), *points)


@jax.custom_jvp
def as_minimiser(floats: Floats, objective: Objective) -> Floats:
    """`floats`, with the derivative that a minimiser of `objective` has in the objective's data.

    That is -H⁻¹ ∂g, for the gradient g and the Hessian H. A minimiser of TV lies on kinks, where
    neither exists, so they are taken with the kinks rounded off.
    """
    return floats


@as_minimiser.defjvp
def _as_minimiser_jvp(primals: Any, tangents: Any) -> Any:
    floats, objective = primals
    found = objective.compare(floats)
    if objective.tail is not None or found.exact_tv is not None:
        raise NotImplementedError(
            "Fitted parameters have no derivative for a tail method or a support that moves."
        )
    width = (0.01 if objective.reference.is_table else 0.05) * found.tv() + 1e-4

    def smooth(floats: Floats, objective: Objective) -> jax.Array:
        distance = objective.compare(floats).smooth_tv(width)
        return objective._nll(floats) + objective.weight * distance

    stepper = quasi_newton(functools.partial(objective.scales, warm=False))
    near = descend(lambda x, _: (smooth(x, objective), ()), floats, stepper, _POLISHING_STEPS)
    x, unravel = ravel_pytree(near.params)
    gradient = jax.grad(lambda x, objective: smooth(unravel(x), objective))
    hessian = jax.jacfwd(gradient)(x, objective)
    change = jax.jvp(functools.partial(gradient, x), (objective,), (tangents[1],))[1]
    unit = jnp.abs(jnp.diag(hessian)).clip(1e-30) ** -0.5
    inverse = jnp.linalg.pinv(unit[:, None] * hessian * unit, rtol=1e-5, hermitian=True)
    return floats, unravel(-unit * jnp.matmul(inverse, unit * change, precision="highest"))
