"""The epistemic margin as a loss, for any training loop."""

import contextlib
import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from jaxbound.core import (
    OPEN_UNIT,
    UNIT,
    Rule,
    Status,
    choose,
    is_concrete,
    need_key,
    optional_key,
    poison,
    result,
    whole_number,
)
from jaxbound.distributions.batch import common_shape
from jaxbound.distributions.boxes import Box, box, box_distribution, unbox
from jaxbound.distributions.law import CONTINUOUS
from jaxbound.divergences import tv
from jaxbound.divergences.api import options_for, raise_if_invalid
from jaxbound.epistemic import Decomposition, Tasks, decompose, noise_floor
from jaxbound.epistemic.binning import are_coded, shared_edges
from jaxbound.epistemic.decomposition import METHODS, decomposition_of
from jaxbound.epistemic.tasks import require_tasks
from jaxbound.epistemic.terms import Question, ask
from jaxbound.training.reference import Reference, reference_to

TAIL_METHODS = ("quantile", "cvar")


def margin_loss(
    predictor: Distribution,
    source: Tasks,
    target: Tasks | None = None,
    *,
    delta: Any = 0.1,
    method: str = "cantelli",
    best: Distribution | None = None,
    key: jax.Array | None = None,
    num_samples: int | None = None,
) -> jax.Array:
    """The margin α + B + C + D as a scalar loss, differentiable in every argument.

    It is `decompose(predictor, source, target, best=best).margin(delta, method)`, up to numerical
    error. Only C depends on the predictor, so the loss pulls it toward `best`, or else the source
    barycenter. If a compiled step closes over continuous tasks, α + B + D is computed only once.

    Pass all the tasks: the distance to a minibatch's barycenter is biased. Far from the tasks the
    gradient of TV is zero. `prepare_margin` solves both, and is faster when the tasks are fixed.

    Args:
        predictor: The model's distribution. It is binned if the tasks are histograms. Its batch
            axes are the tasks' covariate points.
        source: The tasks that it learns from.
        target: Other tasks, whose shift and spread enter the margin.
        delta: The probability that a new task's error exceeds the margin.
        method: "cantelli", "markov" or "published" give the margin above. "cvar" and "quantile"
            train on the tail of the errors, which chases outliers and small histograms' noise.
            They read the errors on `target`, which is then no longer held out. They warn if the
            histograms differ by little more than that noise, unless the tasks are traced.
        best: The best approximation, as in `decompose`.
        key: A random key. Only multivariate distributions need one.
        num_samples: The whole budget of points.
    """
    delta, method = OPEN_UNIT.read("delta", delta, ndim=0), choose("method", method, METHODS)
    if method not in TAIL_METHODS and _pays_to_split(predictor, source):
        centre = source.barycenter if best is None else best
        offset = _at_centre(centre, source, target, best, key, num_samples).margin(delta, method)
        convergence = tv(predictor, centre, key=key, num_samples=num_samples).value
        if convergence.shape == source.barycenter.batch_shape:  # Or else `decompose` says why not.
            return offset + convergence.mean()
    question = ask(predictor, source, target, best, key, num_samples)
    tasks = source if target is None else target
    margin, status = _margin(question, delta, method, tasks.population)
    raise_if_invalid(status, question.boxes)
    if method in TAIL_METHODS and is_concrete(tasks) and _known_to_be_noise(tasks):
        warnings.warn(
            f"The tasks' errors are near the noise floor, so method={method!r} trains on the "
            "sampling noise of their histograms. Use the default method, or fewer bins.",
            stacklevel=2,
        )
    return margin


@functools.partial(jax.jit, static_argnums=(2, 3))
def _margin(question: Question, delta: Any, method: str, population: bool) -> Any:
    """The margin and the status, in one call. `population` is that of the tasks in the margin."""
    sides = {
        name: Tasks.from_mixture(unbox(question.boxes[name]), population=population)
        for name in {"source", "target"} & set(question.boxes)
    }
    terms = decomposition_of(question, sides["source"], sides.get("target"))
    return terms.margin(delta, method), terms.status


def _pays_to_split(predictor: Any, source: Any) -> bool:
    """Whether it pays to integrate C alone, which spares the gradient a pass over every task."""
    p, q = box_distribution("predictor", predictor), require_tasks("source", source).barycenter
    alike = (predictor.batch_shape, predictor.event_shape) == (q.batch_shape, q.event_shape)
    shares_points = q.batch_shape and q.event_shape  # Among covariate points, in `decompose`.
    return alike and not shares_points and q._kinds == {CONTINUOUS} and not is_concrete(p)


def _at_centre(
    centre: Distribution, source: Tasks, target: Any, best: Any, key: Any, num_samples: Any
) -> Decomposition:
    """The terms when C is zero. For fixed tasks they are computed now, not at each step."""
    fixed = is_concrete(source, target, box(best))
    with jax.core.eval_context() if fixed else contextlib.nullcontext():
        key = jax.random.key(0) if fixed and not is_concrete(key) else key
        return decompose(centre, source, target, best=best, key=key, num_samples=num_samples)


def near_noise_floor(tasks: Tasks) -> Any:
    """Whether histograms are little more dispersed than those of identical tasks would be."""
    if tasks.counts is None:
        return False
    dispersion = decompose(tasks.barycenter, tasks).dispersion
    return dispersion < 1.25 * noise_floor(tasks).dispersion


@functools.lru_cache(maxsize=4)
def _known_to_be_noise(tasks: Tasks) -> bool:
    with jax.core.eval_context():  # Now, even inside the user's `jit`.
        return bool(near_noise_floor(tasks))


@result
class PreparedMargin:
    """The margin as a function of the predictor alone, from `prepare_margin`. It is a pytree.

    Attributes:
        offset: α + B + D, the part of the margin that the predictor cannot change.
        reference: The best approximation or the source barycenter, evaluated on fixed points.
    """

    offset: jax.Array
    reference: Reference

    def __call__(
        self,
        predictor: Distribution,
        *,
        warm: Any = False,
        points: Any = None,
        task_batch: int | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """The loss `offset + C`. Minibatches leave its value and its gradient unbiased.

        Args:
            predictor: The model's distribution, on `points` if they are given.
            warm: True replaces C by log(1 + KL(reference‖predictor)), whose gradient survives
                far away. Use it for the first steps: `warm=step < 200`. A number between 0 and 1
                blends the two. It may be traced.
            points: The indices of a minibatch, along the tasks' first covariate axis.
            task_batch: Use only this many of the stored points, each from a random task. It saves
                time for a costly predictor. Histograms are summed beforehand, and ignore it.
            key: A new random key for each step, which `task_batch` needs.
        """
        warm, status = UNIT.scalar("warm", warm, Status.INVALID_SETTING)
        reference = self.reference
        if points is not None:
            reference = reference.at(_indices(points, reference.shape))
        if task_batch is not None:
            count = whole_number("task_batch", task_batch)
            reference = reference.thinned(count, need_key(key, "draw a minibatch of tasks"))
        return _loss(self.offset, reference, box_distribution("predictor", predictor), warm, status)


@jax.jit
def _loss(offset: jax.Array, reference: Reference, boxed: Box, warm: Any, status: Any) -> jax.Array:
    found = reference.compare(unbox(boxed))
    return poison(offset + (1 - warm) * found.tv() + warm * found.warm_loss(), status)


def prepare_margin(
    source: Tasks,
    target: Tasks | None = None,
    *,
    delta: Any = 0.1,
    method: str = "cantelli",
    best: Distribution | None = None,
    key: jax.Array | None = None,
    num_samples: int | None = None,
) -> PreparedMargin:
    """Does the work on the tasks once, and returns `margin_loss` as a function of the predictor.

    A step then costs the same for any number of tasks. For histograms and categorical tasks the
    loss is exact. Otherwise C is a mean over points that are drawn here, with `key`, so report
    margins from `decompose`. Arguments are as in `margin_loss`, less the tail methods.

    Example:
        >>> tasks = jb.Tasks(dist.Normal(jnp.array([-1.0, 0.0, 1.0]), 1.0))
        >>> margin = jb.prepare_margin(tasks, key=jax.random.key(0))
        >>> slope = jax.grad(lambda mean: margin(dist.Normal(mean, 1.0)))(0.5)
    """
    if method in TAIL_METHODS:
        raise ValueError(
            f"method={method!r} needs every task's error at each step, so it cannot be prepared. "
            "Use margin_loss."
        )
    centre = require_tasks("source", source).barycenter if best is None else best
    offset = margin_loss(centre, source, target, delta=delta, method=method, best=best, key=key)
    return PreparedMargin(offset, make_reference(source, target, best, key, num_samples))


def make_reference(
    source: Tasks, target: Tasks | None, best: Any, key: Any, num_samples: int | None
) -> Reference:
    """What C measures the distance to: `best`, or else the source barycenter."""
    centre = box_distribution("best", source.barycenter if best is None else best)
    sides = [tasks.barycenter.batch_shape for tasks in (source, target) if tasks is not None]
    shape = common_shape(source=sides[0], target=sides[-1])
    edges, options = shared_edges(source, target), options_for("auto", num_samples)
    reference = reference_to(centre, edges, optional_key(key), shape, options)
    return dataclasses.replace(reference, coded=are_coded(source, target))


def _indices(points: Any, shape: tuple[int, ...]) -> Any:
    points = points if isinstance(points, jax.Array) else np.asarray(points)
    if points.ndim != 1 or points.size == 0 or not jnp.issubdtype(points.dtype, jnp.integer):
        raise ValueError(f"points must be a one-dimensional array of indices, but got {points!r}.")
    if shape:  # Traced indices that are out of range give NaN, through `jnp.take`.
        rule = Rule(lambda i: (i >= 0) & (i < shape[0]), f"from 0 to {shape[0] - 1}")
        rule.check("points", points, Status.INVALID_SETTING)
    return points
