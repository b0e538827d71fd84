"""The compiled part of `fit`: every route from the start to a minimum, and the choice among them.

TV has no gradient far from the tasks, so one route first minimises KL. But KL is drawn to outliers
and can leave a good start for a worse basin, so another route goes directly. Both are runs of the
same loop, which is compiled once.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import Status, flag
from jaxbound.core.gradients import refuse_gradient
from jaxbound.distributions.boxes import box
from jaxbound.optimize.loop import (
    Descent,
    Stepper,
    cut_short,
    descend,
    optax_stepper,
    select,
    until,
)
from jaxbound.optimize.quasi_newton import quasi_newton
from jaxbound.training.objective import Objective, as_minimiser
from jaxbound.training.optimizers import FEW, MANY, Floats, default_adam, scaled_adam
from jaxbound.training.progress import watcher
from jaxbound.training.scouting import SCOUTING_STEPS, after_scouting

_PILOT = 512  # Covariate points.


class Plan(NamedTuple):
    """The static choices of a fit."""

    optimizer: Any
    steps: int
    warm_start: bool
    restarts: int
    batch_size: int | None
    task_batch: int | None
    progress: bool

    @property
    def noisy(self) -> bool:
        """Whether steps use minibatches."""
        return self.batch_size is not None or self.task_batch is not None

    def runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each run: its start's number, whether it is warm, and whether it follows one."""
        warm = np.tile([True, False, False] if self.warm_start else [False], self.restarts + 1)
        starts = np.arange(len(warm)) * (self.restarts + 1) // len(warm)
        return starts, warm, np.roll(warm, 1)


class Outcome(NamedTuple):
    """The winning run, its boxed predictor on all covariate points, and a status."""

    descent: Descent
    predictor: Any
    status: jax.Array


class _Minimum(NamedTuple):
    """The best point on which a run has converged. A later run need not converge on it again."""

    floats: Floats
    value: Any

    def is_near(self, tolerance: Any, floats: Floats, value: jax.Array, grad: Floats) -> jax.Array:
        """Whether a point is no better, and the loss barely changes on any direct way from it."""
        way = sum(abs(g * (a - b)).sum() for g, a, b in zip(grad, floats, self.floats, strict=True))
        return (value >= self.value) & (value - self.value + way < tolerance)


@functools.partial(jax.jit, static_argnums=3)
def train(given: Objective, floats: Floats, key: jax.Array, plan: Plan) -> Outcome:
    """Minimises the objective from `floats`."""
    if plan.batch_size is not None:
        given = given.on(given.reference.at(jnp.arange(len(given.reference.nodes.weights))))
    whole, floats = jax.lax.stop_gradient((given, floats))
    pilot_key, start_key, batch_key = jax.random.split(key, 3)
    pilot = _pilot(whole, pilot_key, plan)

    size = sum(leaf.size for leaf in floats)
    bfgs = plan.optimizer is None and size <= (FEW if plan.noisy else MANY)
    starts, warms, follows = plan.runs()
    count = len(warms) + (bfgs and plan.noisy)

    def run(start: Floats, stepper: Stepper, number: Any, warm: Any, noisy: bool) -> Descent:
        def loss(floats: Floats, step: jax.Array) -> Any:
            step_key = jax.random.fold_in(batch_key, number * plan.steps + step)
            return (_minibatch(whole, step_key, plan) if noisy else pilot).loss(floats, warm)

        watch = watcher(number, count, plan.steps) if plan.progress else None
        return descend(loss, start, stepper, plan.steps, watch)

    def route(carry: tuple[Floats, _Minimum], settings: Any) -> tuple[Any, Any]:
        (previous, known), (number, start, warm, follows) = carry, settings
        if bfgs:
            stepper = quasi_newton(functools.partial(pilot.scales, warm=warm), smooth=warm)
            stepper = after_scouting(stepper, warm * min(SCOUTING_STEPS, plan.steps // 4))
            stepper = until(stepper, functools.partial(known.is_near, ~warm * 1e-4 * whole.weight))
        else:
            optimizer = plan.optimizer or default_adam(plan.steps)
            stepper = optax_stepper(optimizer, keep_best=not plan.noisy)
        fresh = _scattered(floats, start_key, start) if plan.restarts else floats
        noisy = plan.noisy and not bfgs
        found = run(select(follows, previous, fresh), stepper, number, warm, noisy)
        if noisy:
            score = pilot.loss(found.params, warm)[0]
        else:
            score = found.losses[-1] if bfgs else jnp.nanmin(found.losses)
        score = jnp.where(warm | jnp.isnan(score), jnp.inf, score)
        better = (score < known.value) & (found.taken < plan.steps)
        return (found.params, select(better, _Minimum(found.params, score), known)), (found, score)

    settings = np.arange(len(warms)), starts, warms, follows
    _, (runs, scores) = jax.lax.scan(route, (floats, _Minimum(floats, jnp.inf)), settings)
    # On a tie, the first route wins: the warm one from the user's own start.
    winner = jnp.argmax(scores <= scores.min() + 1e-7 * (1 + jnp.abs(scores.min())))
    found = jax.tree.map(lambda a: a[winner], runs)._replace(skipped=runs.skipped.sum())
    status = flag(~(scores < jnp.inf).any(), Status.INVALID_PARAMETERS)
    if bfgs and plan.noisy:
        stepper = optax_stepper(scaled_adam(pilot.scales(found.params, False), plan.steps))
        found = run(found.params, stepper, count - 1, False, True)

    unfinished = jax.vmap(cut_short)(runs) & (not plan.noisy)
    vouched = jnp.any(warms & ~unfinished)
    status |= flag(unfinished[winner], Status.NOT_CONVERGED)
    status |= flag(found.skipped > 0, Status.SKIPPED_STEPS)
    status |= flag(_stalled(pilot, found.params, vouched), Status.STALLED)
    reason = "To differentiate a fit in a value that family closes over, use jax.tree_util.Partial."
    floats = as_minimiser(refuse_gradient(found.params, reason), given)
    return Outcome(found._replace(params=floats), box(given.predictor(floats)), status)


def _pilot(whole: Objective, key: jax.Array, plan: Plan) -> Objective:
    """The objective on one fixed batch, large enough to compare routes and to measure scales."""
    if plan.batch_size is None or whole.reference.shape[0] <= _PILOT:
        return whole
    points = jax.random.choice(key, whole.reference.shape[0], (_PILOT,), replace=False)
    return whole.on(whole.reference.at(points))


def _minibatch(whole: Objective, key: jax.Array, plan: Plan) -> Objective:
    reference, (points_key, tasks_key) = whole.reference, jax.random.split(key)
    if plan.batch_size is not None:
        points = jax.random.randint(points_key, (plan.batch_size,), 0, reference.shape[0])
        reference = reference.at(points)
    if plan.task_batch is not None:
        reference = reference.thinned(plan.task_batch, tasks_key)
    return whole.on(reference)


def _scattered(floats: Floats, key: jax.Array, start: jax.Array) -> Floats:
    """Start 0 is the user's. Later ones add noise of each leaf's own size, or of 1 if it is 0."""

    def scatter(leaf: jax.Array, key: jax.Array) -> jax.Array:
        size = jnp.where(leaf.any(), jnp.sqrt(jnp.mean(leaf**2)), 1)
        return leaf + (start > 0) * size * jax.random.normal(key, leaf.shape, leaf.dtype)

    return list(map(scatter, floats, jax.random.split(jax.random.fold_in(key, start), len(floats))))


def _stalled(objective: Objective, floats: Floats, vouched: jax.Array) -> jax.Array:
    """Whether the predictor misses the tasks, or lies on a plateau that KL has not vouched for."""
    found = objective.compare(floats)
    flat = (found.live_mass() < 1e-3 * found.tv()) & (found.tv() > 0.01)
    return (found.tv() > 0.99) | (flat & ~vouched)
