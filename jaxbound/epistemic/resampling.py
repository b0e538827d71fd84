"""How much the terms of a decomposition would vary with another sample of tasks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution

from jaxbound.core import (
    OPEN_UNIT,
    Result,
    Status,
    as_floats,
    merge,
    need_key,
    poison,
    result,
    table,
    whole_number,
)
from jaxbound.distributions import Mixture
from jaxbound.distributions.boxes import box, unbox
from jaxbound.divergences import tv
from jaxbound.epistemic.decomposition import Decomposition, decompose
from jaxbound.epistemic.tasks import Tasks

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
    asymptotic in the number of tasks, and do not remove the noise floor of histograms.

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
    points_key, tasks_key = jax.random.split(need_key(key, "resample tasks"))
    keys = jax.random.split(tasks_key, whole_number("replicates", replicates, least=20, most=10**6))
    confidence = as_floats("confidence", confidence, ndim=0)
    status = OPEN_UNIT.check("confidence", confidence, Status.INVALID_DELTA)
    d = decompose(predictor, source, target, best=best, key=points_key, num_samples=num_samples)
    sides = [side.unlabelled() for side in (source, target) if side is not None]
    if any(len(side) == 1 and not side.population for side in sides):
        raise ValueError(
            "One task cannot be resampled. If it is the only one, use population=True."
        )
    given = box(predictor), box(best), sides, points_key
    lower, upper, statuses = _resample(given, keys, _terms(d), confidence, num_samples)
    status = status | d.status | statuses
    lower, upper = poison((lower, upper), status)
    return Intervals(_terms(d), lower, upper, confidence, status)


def _terms(d: Decomposition) -> dict[str, jax.Array]:
    return {name: getattr(d, name) for name in TERMS}


@functools.partial(jax.jit, static_argnums=4)
def _resample(
    given: Any, keys: jax.Array, estimate: Any, confidence: jax.Array, num_samples: int | None
) -> Any:
    predictor, best, sides, points_key = given
    options: Any = {"key": points_key, "num_samples": num_samples}

    def replicate(key: jax.Array) -> Any:
        drawn = list(map(_redrawn, sides, jax.random.split(key, len(sides))))
        d = decompose(unbox(predictor), *drawn, best=unbox(best), **options)
        old, new = ([side.barycenter for side in both] for both in (sides, drawn))
        source_moves, gap_moves = tv(old[0], new[0], **options).value.mean(), jnp.zeros(())
        if len(sides) == 2:  # The change in source - target, as a distance between mixtures.
            crossed = Mixture([old[0], new[1]]), Mixture([new[0], old[1]])
            gap_moves = 2 * tv(*crossed, **options).value.mean()
        below = {"bias" if d.has_best else "convergence": source_moves, "shift": gap_moves}
        above = {"learner_shift": source_moves} if d.has_best and d.held_out else {}
        return _terms(d), below | {"learner_shift": gap_moves}, above, d.status

    terms, below, above, statuses = jax.lax.map(replicate, keys)
    lower, upper = {}, {}
    for name, value in estimate.items():
        moves = (jnp.maximum(jnp.abs(terms[name] - value), m.get(name, 0)) for m in (below, above))
        down, up = (jnp.quantile(move, confidence, method="higher") for move in moves)
        lower[name] = jnp.maximum(value - down, -1 if name == "learner_shift" else 0)
        upper[name] = jnp.minimum(value + up, 1)
    return lower, upper, merge(statuses)


def _redrawn(tasks: Tasks, key: jax.Array) -> Tasks:
    """As many draws, with replacement, as there are tasks of positive weight."""
    if tasks.population:
        return tasks
    size, alive = len(tasks), tasks.weights > 0
    picks = jnp.flatnonzero(alive, size=size)[jax.random.randint(key, (size,), 0, alive.sum())]
    counts = jnp.zeros(size).at[picks].add(1.0 * (jnp.arange(size) < alive.sum()))
    return tasks.reweighted(tasks.weights * counts)
