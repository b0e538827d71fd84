"""How much the terms of a decomposition would vary with another sample of tasks."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from jaxbound.core import (
    OPEN_UNIT,
    Result,
    Status,
    is_concrete,
    merge,
    need_key,
    poison,
    result,
    table,
    whole_number,
)
from jaxbound.core.staging import in_float64
from jaxbound.distributions import Mixture
from jaxbound.distributions.boxes import box, unbox
from jaxbound.divergences import tv
from jaxbound.divergences.api import raise_if_invalid
from jaxbound.epistemic import margins
from jaxbound.epistemic.tasks import Tasks
from jaxbound.epistemic.terms import Question, ask, measure, repeat

TERMS = ("bias", "convergence", "shift", "learner_shift", "dispersion", "mean_error")


@result
class Intervals(Result):
    """Approximate intervals for the terms. Each dict is keyed by fields of `Decomposition`.

    Attributes:
        estimate: The terms on the tasks as they were given.
        lower: The lower ends.
        upper: The upper ends.
        confidence: Their nominal level.
        status: `Status` bits.
    """

    estimate: dict[str, jax.Array]
    lower: dict[str, jax.Array]
    upper: dict[str, jax.Array]
    confidence: jax.Array
    status: jax.Array

    def __str__(self) -> str:
        rows = [(name, self.estimate[name], self.lower[name], self.upper[name]) for name in TERMS]
        header = ("", "estimate", "lower", "upper")
        notes = [f"Status: {self.message}.", "The intervals are approximate, and no guarantee."]
        return table(
            "Bootstrap over tasks", [header, *rows, ("confidence", self.confidence)], notes
        )


def bootstrap(
    predictor: Distribution,
    source: Tasks,
    target: Tasks | None = None,
    *,
    key: jax.Array,
    best: Distribution | None = None,
    confidence: Any = 0.95,
    replicates: int = 500,
    num_samples: int | None = None,
) -> Intervals:
    """Bootstrap intervals for the terms of `decompose`, by resampling whole tasks.

    Each is the estimate ± a quantile of the replicates' distance from it, clipped to the term's
    range. That alone fails near zero, where a distance to a sampled barycenter is biased upward, so
    its lower end also allows for the whole distance that resampling moves the barycenters.
    The predictor and `best` stay fixed, and a population is not resampled. The intervals are
    asymptotic in the number of tasks: with ten or so they cover well under their level, and that
    of the dispersion least. They do not remove the noise floor of histograms.

    Args:
        predictor: As in `decompose`.
        source: As in `decompose`.
        target: As in `decompose`.
        key: A random key.
        best: As in `decompose`.
        confidence: The nominal level of each interval.
        replicates: How many resamples to decompose.
        num_samples: As in `decompose`, for each of them.
    """
    key = need_key(key, "resample tasks")
    replicates = whole_number("replicates", replicates, least=20, most=10**6)
    confidence, status = OPEN_UNIT.scalar("confidence", confidence, Status.INVALID_DELTA)
    question = ask(predictor, source, target, best, key, num_samples)
    sides = [side for side in (source, target) if side is not None]
    if any(not side.population and _living(side) == 1 for side in sides):
        raise ValueError(
            "One task cannot be resampled. If it is the only one, use population=True."
        )
    populations = tuple(side.population for side in sides)
    found = _resample(question, confidence, status, populations, replicates)
    raise_if_invalid(found.status, question.boxes)
    return found


def _living(tasks: Tasks) -> int:
    weights = tasks.raw_weights
    return int(np.count_nonzero(np.asarray(weights))) if is_concrete(weights) else len(tasks)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _resample(
    question: Question,
    confidence: jax.Array,
    status: Any,
    populations: tuple[bool, ...],
    replicates: int,
) -> Intervals:
    points_key, tasks_key = jax.random.split(question.key)
    question = dataclasses.replace(question, key=points_key)
    options: Any = {"key": points_key, "num_samples": question.options.budget}
    given, has_best = measure(question), "best" in question.boxes
    summary = given.terms.summary(given.weights)
    estimate = {name: summary[name] for name in TERMS}
    names = ("source", "target")[: len(populations)]
    old = [unbox(question.boxes[name]) for name in names]

    def replicate(keys: jax.Array) -> Any:
        new = list(map(_redrawn, old, populations, keys))
        boxes = dict(zip(names, map(box, new), strict=True))
        found = measure(question.about(**boxes), ("pairs", "deviations"))
        terms = found.terms._replace(errors=given.terms.errors).summary(found.weights)
        source_moves, gap_moves = tv(old[0], new[0], **options).value.mean(), jnp.zeros(())
        if len(names) == 2:  # The change in source - target, as a distance between mixtures.
            crossed = Mixture([old[0], new[1]]), Mixture([new[0], old[1]])
            gap_moves = 2 * tv(*crossed, **options).value.mean()
        below = {"bias" if has_best else "convergence": source_moves}
        below |= {"shift": gap_moves, "learner_shift": gap_moves}
        above = {"learner_shift": source_moves} if has_best and len(names) == 2 else {}
        moves = [
            [
                jnp.maximum(jnp.abs(terms[name] - estimate[name]), least.get(name, 0))
                for name in TERMS
            ]
            for least in (below, above)
        ]
        return jnp.array(moves), found.status

    keys = jax.random.split(tasks_key, (replicates, len(names)))
    moves, statuses = repeat(replicate, keys, question)
    downs, ups = in_float64(_quantiles, moves, confidence)
    lower, upper = {}, {}
    for name, down, up in zip(TERMS, downs, ups, strict=True):
        lower[name] = jnp.maximum(estimate[name] - down, -1 if name == "learner_shift" else 0)
        upper[name] = jnp.minimum(estimate[name] + up, 1)
    status = status | given.status | merge(statuses)
    lower, upper = poison((lower, upper), status)
    return Intervals(estimate, lower, upper, confidence, status)


def _quantiles(moves: jax.Array, confidence: jax.Array) -> jax.Array:
    """Along the first axis, as NumPy's method "higher" gives them."""
    count = len(moves)
    equal, delta = jnp.full(count, 1 / count), (1 - confidence) * (count - 1) / count
    one = functools.partial(margins.quantile, weights=equal, unseen=jnp.zeros(()), delta=delta)
    return jnp.apply_along_axis(one, 0, moves)


def _redrawn(barycenter: Mixture, population: bool, key: jax.Array) -> Mixture:
    """As many draws, with replacement, as there are tasks of positive weight."""
    if population:
        return barycenter
    tasks = Tasks.from_mixture(barycenter)
    size, alive = len(tasks), tasks.weights > 0
    # The remainder's bias is under size/2³², and `randint` takes twice the bits to remove it.
    ranks = jax.random.bits(key, (size,), jnp.uint32) % alive.sum().astype(jnp.uint32)
    picks = jnp.flatnonzero(alive, size=size)[ranks]
    counts = jnp.zeros(size).at[picks].add(1.0 * (jnp.arange(size) < alive.sum()))
    return tasks.reweighted(tasks.weights * counts).barycenter
