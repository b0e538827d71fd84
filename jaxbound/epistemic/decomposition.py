"""The decomposition of epistemic error, and the margins that follow from it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution

from jaxbound.core import (
    FINITE,
    OPEN_UNIT,
    Result,
    Status,
    as_floats,
    choose,
    is_concrete,
    need_key,
    result,
    static,
    table,
)
from jaxbound.core.gradients import spoil
from jaxbound.core.staging import in_float64
from jaxbound.distributions.boxes import box_distribution
from jaxbound.divergences.api import options_for, raise_if_invalid
from jaxbound.epistemic import margins
from jaxbound.epistemic.binning import shared_edges
from jaxbound.epistemic.tasks import Tasks, require_tasks
from jaxbound.epistemic.terms import Terms, measure

METHODS = ("quantile", "cvar", "cantelli", "markov")


@result
class Decomposition(Result):
    """A predictor's error on new tasks, split into its causes. All distances are in TV.

    Attributes:
        bias: B, from the best approximation to the source barycenter. Zero without `best`.
        convergence: C, from the predictor to the best approximation. Without `best` it is the
            distance to the source barycenter, and stands for B + C.
        shift: D, between the source and target barycenters.
        learner_shift: D_learner, the best approximation's distance to the target barycenter less B.
        predictor_to_source: The distance from the predictor to the source barycenter.
        errors: e, from the predictor to each target task, or with no target each source task.
        deviations: T, from the barycenter of those tasks to each of them.
        dispersion: M2, the mean of T².
        stderr: The numerical error of each distance. It leaves out the sampling of tasks and rows.
        status: `Status` bits. `message` puts them in words.
        tasks: The tasks that `errors` refers to.
        held_out: Whether those are target tasks, which the predictor has not seen.
        has_best: Whether B and C were told apart.
    """

    bias: jax.Array
    convergence: jax.Array
    shift: jax.Array
    learner_shift: jax.Array
    predictor_to_source: jax.Array
    errors: jax.Array
    deviations: jax.Array
    dispersion: jax.Array
    stderr: Terms
    status: jax.Array
    tasks: Tasks
    held_out: bool = static()
    has_best: bool = static()

    def margin(self, delta: Any, method: str = "quantile") -> jax.Array:
        """An m with Pr(e > m) ≤ delta for a new task. It is not clipped; 1 or more is vacuous.

        Args:
            delta: A level, or an array of levels, strictly between 0 and 1.
            method: "quantile", "cvar", "cantelli" or "markov".
        """
        delta = as_floats("delta", delta)
        if is_concrete(delta):
            OPEN_UNIT.check("delta", delta, Status.INVALID_DELTA)
        return _evaluate(self._unlabelled(), delta, choose("method", method, METHODS), False)

    def tail_probability(self, margin: Any, method: str = "quantile") -> jax.Array:
        """A bound on Pr(e > margin) for a new task: the inverse of `margin`."""
        margin = as_floats("margin", margin)
        if is_concrete(margin):
            FINITE.check("margin", margin, Status.INVALID_SETTING)
        return _evaluate(self._unlabelled(), margin, choose("method", method, METHODS), True)

    def _unlabelled(self) -> "Decomposition":
        return dataclasses.replace(self, tasks=self.tasks.unlabelled())

    def __str__(self) -> str:
        rows = [("B", self.bias), ("C", self.convergence), ("D", self.shift)]
        return table("Epistemic error", [*rows, ("90% margin", self.margin(0.1))])


def decompose(
    predictor: Distribution,
    source: Tasks,
    target: Tasks | None = None,
    *,
    best: Distribution | None = None,
    key: jax.Array | None = None,
    num_samples: int | None = None,
) -> Decomposition:
    """Splits a predictor's error on new tasks as e ≤ B + C + D + T.

    Every density is evaluated once on shared points, so the cost is linear in the number of tasks.
    Batch axes after the task axis are covariate points, and distances are averaged over them.

    Args:
        predictor: The learner's predictive distribution. It is binned if the tasks are histograms.
        source: The tasks that it learnt from.
        target: Tasks that it has not seen. None means no shift, and then the default margin holds
            even for a predictor that was fitted to `source`.
        best: The closest member of the model class to the source barycenter, as from
            `best_approximation`. Without it, B and C cannot be told apart.
        key: A random key. Only multivariate distributions need one.
        num_samples: The whole budget of points.
    """
    given = {
        "predictor": predictor,
        "best": best,
        "source": require_tasks("source", source).barycenter,
    }
    if target is not None:
        given["target"] = require_tasks("target", target).barycenter
    boxes = {
        name: box_distribution(name, d)
        for name, d in given.items()
        if name != "best" or d is not None
    }
    key = None if key is None else need_key(key, "sample")
    tasks = source if target is None else target
    edges, options = shared_edges(source, target), options_for("auto", num_samples)
    terms, stderr, status = measure(boxes, edges, key, options)
    raise_if_invalid(status, boxes)
    learner_shift, dispersion = _derived(terms, tasks.unlabelled())
    return Decomposition(
        bias=terms.bias,
        convergence=terms.convergence,
        shift=terms.shift,
        learner_shift=learner_shift,
        predictor_to_source=terms.predictor_to_source,
        errors=terms.errors,
        deviations=terms.deviations,
        dispersion=dispersion,
        stderr=stderr,
        status=status,
        tasks=tasks,
        held_out=target is not None,
        has_best=best is not None,
    )


@jax.jit
def _derived(terms: Terms, tasks: Tasks) -> tuple[jax.Array, jax.Array]:
    return terms.best_to_target - terms.bias, (tasks.weights * terms.deviations**2).sum()


@functools.partial(jax.jit, static_argnums=(2, 3))
def _evaluate(d: Decomposition, at: jax.Array, method: str, tail: bool) -> jax.Array:
    """The margin at each level in `at`, or if `tail` the level of each margin."""

    def one(d: Decomposition, at: jax.Array) -> jax.Array:
        weights = d.tasks.weights / d.tasks.weights.sum()
        if method == "quantile":
            unseen = margins.new_task_weight(weights, d.tasks.population)
            rule = margins.quantile_tail if tail else margins.quantile
            value = rule(_scores(d, unseen), weights, unseen, at)
        elif method == "cvar":
            value = (margins.cvar_tail if tail else margins.cvar)(d.errors, weights, at)
        else:
            mean = weights @ d.deviations * (method == "cantelli")
            centre, spread = (
                d.bias + d.convergence + d.shift + mean,
                weights @ (d.deviations - mean) ** 2,
            )
            moment = margins.moment_tail if tail else margins.moment_margin
            value = moment(centre, spread, at, method == "cantelli")
        bad = ~(FINITE if tail else OPEN_UNIT).holds(at) | jnp.isnan(d.errors).any()
        return spoil(value, bad, (d.convergence, d.errors, d.deviations, at))

    def many(d: Decomposition, at: jax.Array) -> jax.Array:
        if d.errors.ndim > 1:  # A batch of results from vmap, whose axes come first.
            return jax.vmap(many, (0, None))(d, at)
        return jnp.vectorize(functools.partial(one, d))(at)

    return in_float64(many, d, at)


def _scores(d: Decomposition, unseen: jax.Array) -> jax.Array:
    """What the quantile is taken of: the errors, unless the predictor may have seen these tasks.

    Then it is TV(predictor, barycenter) + T (n + 1)/(n - 1), which bounds e for any predictor.
    """
    if d.held_out or d.tasks.population:
        return d.errors
    several = unseen < 1 - 1e-9
    growth = (1 + unseen) / jnp.where(several, 1 - unseen, 1)
    return jnp.where(several, d.predictor_to_source + growth * d.deviations, 1.0)
