"""Fits a family of distributions by minimising the epistemic margin."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from numpyro.distributions import Distribution

from jaxbound.core import (
    NON_NEGATIVE,
    OPEN_UNIT,
    Result,
    Status,
    choose,
    flag,
    is_concrete,
    need_key,
    poison,
    result,
    static,
    table,
    whole_number,
)
from jaxbound.distributions.boxes import box, unbox
from jaxbound.divergences.api import raise_if_invalid
from jaxbound.epistemic import Decomposition, Tasks
from jaxbound.epistemic.decomposition import METHODS, decomposition_of
from jaxbound.epistemic.tasks import require_tasks, share_tasks
from jaxbound.epistemic.terms import ask
from jaxbound.training.losses import TAIL_METHODS, make_reference, near_noise_floor
from jaxbound.training.objective import Objective, Tail
from jaxbound.training.optimizers import MOST_STEPS
from jaxbound.training.routes import Outcome, Plan, train
from jaxbound.training.trees import pack_function, split_parameters


@result
class Fit(Result):
    """Fitted parameters, with their evidence.

    Attributes:
        params: The parameters, in the structure of the start.
        margin: The margin that was trained on, at `params`. It is a training loss. For a
            guarantee, take `decomposition.margin(delta)`, unless training read the target.
        decomposition: The fitted predictor's `Decomposition`.
        history: "loss", "margin", "convergence" (C) and "nll" at each step of the winning run,
            after any warm start. The last values repeat once it has converged.
        steps: The steps that the winning run took.
        skipped: The steps, in all runs, that were skipped because they were not finite.
        status: `Status` bits, such as `STALLED`. `message` puts them in words.
        notes: What a reader of these numbers must know.
    """

    params: Any
    margin: jax.Array
    decomposition: Decomposition
    history: dict[str, jax.Array]
    steps: jax.Array
    skipped: jax.Array
    status: jax.Array
    notes: tuple[str, ...] = static()

    def __str__(self) -> str:
        terms = self.decomposition
        rows: list[tuple[str, Any]] = [
            ("margin", self.margin),
            ("  of which C" if terms.has_best else "  of which B + C", terms.convergence),
            ("steps", self.steps),
            ("skipped", self.skipped),
            ("status", self.message if is_concrete(self.status) else self.status),
        ]
        return table("Fit to the epistemic margin", rows, self.notes)


def fit(
    family: Callable[..., Distribution],
    params: Any,
    source: Tasks,
    target: Tasks | None = None,
    *,
    key: jax.Array,
    delta: Any = 0.1,
    method: str = "cantelli",
    best: Distribution | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    nll: Callable[..., Any] | None = None,
    weight: Any = 1.0,
    warm_start: bool = True,
    restarts: int = 0,
    batch_size: int | None = None,
    task_batch: int | None = None,
    num_samples: int | None = None,
    progress: bool = False,
) -> Fit:
    """Minimises `margin_loss(family(params), ...)`, or `nll(params) + weight * margin`.

    It trains along two routes, after a warm start on KL and directly, and keeps the better. It
    compiles again only for a new or changed `family` or `nll`, or a new `optimizer`. It works under
    `jit`, and under `vmap` over `key`, `params` or `weight`. The fitted parameters are
    differentiable in the tasks.

    Args:
        family: Maps parameters to any numpyro distribution.
        params: The start: any pytree, such as a dict or a Flax NNX or Equinox model. Its floats
            are trained, except Flax's state, such as BatchNorm statistics, which stays as it is.
        source: The tasks to learn from.
        target: Other tasks. The default loss does not learn from them.
        key: A random key.
        delta: As in `margin_loss`.
        method: As in `margin_loss`.
        best: As in `margin_loss`.
        optimizer: Any optax optimiser. The default is BFGS in the units of the Fisher information,
            so parameters may have any scale. It is Adam past 20,000 parameters, or past 256 with
            minibatches.
        steps: The most steps in each run: 1,000 by default, or 4,000 with minibatches.
        nll: Another loss, `nll(params)`, which the margin then regularises.
        weight: The weight of the margin.
        warm_start: False takes only the direct route, which stalls from a far start.
        restarts: How many more starts to try, scattered at random around `params`.
        batch_size: Covariate points in each step. `family` and `nll` then get a second argument,
            the indices of some points along the tasks' first covariate axis.
        task_batch: Tasks in each step, with one stored point from each, as in `PreparedMargin`.
        num_samples: How many points to store, over all covariate points. Histograms need none.
        progress: Whether to show a progress bar.

    Example:
        >>> tasks = jb.Tasks(dist.Normal(jnp.array([2.0, 3.0, 4.0]), 1.0))
        >>> found = jb.fit(lambda mean: dist.Normal(mean, 1.0), 0.0, tasks, key=jax.random.key(0))
        >>> round(float(found.params), 1)
        3.0
    """
    nodes_key, train_key, report_key = _split(need_key(key, "train"))
    source = require_tasks("source", source)
    target = None if target is None else require_tasks("target", target)
    for name, function in (("family", family), ("nll", nll)):
        if not callable(function) and (name == "family" or function is not None):
            raise TypeError(f"{name} must be a function of the parameters, but got {function!r}.")
    choose("method", method, METHODS)
    delta, delta_status = OPEN_UNIT.scalar("delta", delta, Status.INVALID_DELTA)
    weight, weight_status = NON_NEGATIVE.scalar("weight", weight, Status.INVALID_SETTING)
    plan = _plan(optimizer, steps, warm_start, restarts, batch_size, task_batch, progress)
    if plan.noisy and method in TAIL_METHODS:
        raise ValueError(f"A minibatch would bias method={method!r}, which needs all the errors.")
    if batch_size is not None and source.barycenter.batch_shape == ():
        raise ValueError("batch_size counts covariate points, but the tasks have no such axis.")

    floats, rest = split_parameters(params)
    reference = make_reference(source, target, best, nodes_key, num_samples)
    tail = None
    if method in TAIL_METHODS:
        tail = Tail(source.unlabelled(), target and target.unlabelled(), delta, method)
    points = () if plan.batch_size is None else (np.zeros(plan.batch_size, int),)
    model, extra = (pack_function(function, floats, rest, *points) for function in (family, nll))
    objective = Objective(model, extra, rest, weight, reference, tail)
    outcome = train(objective, floats, train_key, plan)

    # The checks come last, so that these calls are queued while training runs.
    question = ask(unbox(outcome.predictor), source, target, best, report_key, None)
    terms = decomposition_of(question, source, target)
    margin = terms.margin(delta, method)
    statuses = delta_status | weight_status, terms.status
    floats, history, status = _summary(
        outcome, margin, terms.convergence, weight, statuses, method in TAIL_METHODS
    )
    if is_concrete(outcome.status) and int(outcome.status) & Status.INVALID_PARAMETERS:
        given = {"family(params)": outcome.predictor} | ({} if best is None else {"best": best})
        raise_if_invalid(outcome.status, {name: box(unbox(d)) for name, d in given.items()})
        raise ValueError("The loss or its gradient is not finite at params. Check nll and family.")
    raise_if_invalid(terms.status, question.boxes)

    if tail:
        status |= flag(near_noise_floor(terms.tasks), Status.NEAR_NOISE_FLOOR)
    seen = False
    if target is not None and not target.population:
        seen = method in TAIL_METHODS or share_tasks(source, target)
    terms = dataclasses.replace(terms, trained_on=seen)
    notes = ("It was trained on the target tasks, so no margin on them is a guarantee.",) * seen
    run = outcome.descent
    return Fit(rest.unpack(floats), margin, terms, history, run.taken, run.skipped, status, notes)


def best_approximation(
    family: Callable[..., Distribution],
    params: Any,
    source: Tasks,
    *,
    key: jax.Array,
    **options: Any,
) -> Fit:
    """The member of a family that is closest in TV to the source barycenter.

    Pass `family(found.params)` to `decompose` as `best`, to tell B from C. Here
    `found.decomposition.convergence` is that B. Arguments and `options` are as in `fit`.
    """
    if fixed := {"target", "best", "method", "nll"} & set(options):
        raise TypeError(f"best_approximation takes no {' or '.join(sorted(fixed))}. Use fit.")
    return fit(family, params, source, key=key, **options)


@jax.jit
def _split(key: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(key, 3))


def _plan(
    optimizer: Any,
    steps: Any,
    warm_start: Any,
    restarts: Any,
    batch_size: Any,
    task_batch: Any,
    progress: Any,
) -> Plan:
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be like optax.adam(0.01), but got {optimizer!r}.")
    sizes = {"batch_size": batch_size, "task_batch": task_batch}
    batch_size, task_batch = (None if n is None else whole_number(k, n) for k, n in sizes.items())
    restarts = whole_number("restarts", restarts, least=0, most=10_000)
    if steps is None:
        steps = 4000 if batch_size or task_batch else 1000
    steps = whole_number("steps", steps, most=MOST_STEPS // (3 * restarts + 3))
    return Plan(
        optimizer, steps, bool(warm_start), restarts, batch_size, task_batch, bool(progress)
    )


@jax.jit(static_argnums=5)
def _summary(
    outcome: Outcome, margin: Any, convergence: Any, weight: Any, statuses: Any, tail: bool
) -> Any:
    """The parameters, the history with the margin's constant terms put back, and the status."""
    run, offset = outcome.descent, 0 if tail else margin - convergence
    history = run.terms | {"loss": run.losses + weight * offset}
    history["margin"] += offset
    status = statuses[0] | statuses[1] | outcome.status
    return poison(run.params, status), history, status
