"""Negative transfer: when predictors that fit the source better do worse on the target."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc
from numpyro.distributions import Distribution

from jaxbound.core import (
    OPEN_UNIT,
    Result,
    Status,
    import_extra,
    is_concrete,
    merge,
    poison,
    result,
    static,
    table,
)
from jaxbound.core.staging import in_float64
from jaxbound.distributions.boxes import Box, box_distribution, group_alike
from jaxbound.divergences.api import raise_if_invalid
from jaxbound.epistemic import columns, margins
from jaxbound.epistemic.tasks import Tasks, require_tasks
from jaxbound.epistemic.terms import Answer, Question, ask, measure, repeat

_ROUNDING = 1e-6


@result
class TransferCurve(Result):
    """One entry for each predictor in a sequence.

    Attributes:
        error: The mean of e over the target tasks.
        stderr: Its standard error, from numerical error and the sampling of target tasks.
        to_source: The distance from the predictor to the source barycenter.
        looseness: B + C + D - error. It can be negative, since it leaves out the tasks' spread.
        negative: Whether some earlier predictor is both further from the source and better on the
            target, beyond Monte Carlo error.
        onset: The index of the first such predictor, or -1.
        status: `Status` bits.
        labels: A name for each predictor.
    """

    error: jax.Array
    stderr: jax.Array
    to_source: jax.Array
    looseness: jax.Array
    negative: jax.Array
    onset: jax.Array
    status: jax.Array
    labels: tuple[Any, ...] = static()

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each predictor."""
        pandas = import_extra("pandas", "frames")
        names = ("error", "stderr", "to_source", "looseness", "negative")
        index = pandas.Index(self.labels, name="predictor", tupleize_cols=False)
        return pandas.DataFrame({name: np.asarray(getattr(self, name)) for name in names}, index)

    def __str__(self) -> str:
        if not is_concrete(self):
            return "Transfer curve (traced)"
        entries = (self.error, self.stderr, self.to_source, self.looseness, self.negative)
        rows = zip(map(repr, self.labels), *(jnp.moveaxis(a, -1, 0) for a in entries), strict=True)
        header = ("predictor", "error", "stderr", "to source", "looseness", "negative")
        notes = [f"Status: {self.message}."]
        if self.onset.ndim == 0:
            notes.append(self._finding())
        return table("Transfer curve", [header, *rows], notes)

    def _finding(self) -> str:
        if self.onset >= 0:
            return f"Transfer turns negative at {self.labels[self.onset]!r}."
        if np.isinf(np.asarray(self.stderr)).any():
            return "One sampled task allows no test. To ask about it alone, use population=True."
        return "No negative transfer beyond Monte Carlo error."


def transfer_curve(
    predictors: Iterable[Distribution],
    source: Tasks,
    target: Tasks,
    *,
    best: Distribution | None = None,
    labels: Iterable[Any] | None = None,
    confidence: Any = 0.95,
    key: jax.Array | None = None,
    num_samples: int | None = None,
) -> TransferCurve:
    """Follows a learner, such as one given ever more source data, and finds negative transfer.

    Two predictors are compared task by task, with a one-sided paired t-test that is corrected for
    the number of pairs. Differences within three numerical errors do not count. A population of
    target tasks needs no test, and a sample of one task allows none. The finding is about these
    predictors: it does not average over the data that they were trained on.

    Args:
        predictors: The predictors, in the order of learning.
        source: The source tasks.
        target: The target tasks.
        best: As in `decompose`. Only the looseness depends on it.
        labels: A name for each predictor, such as its sample size. By default, its index.
        confidence: The chance of reporting no negative transfer when there is none.
        key: As in `decompose`.
        num_samples: As in `decompose`, for each predictor.
    """
    require_tasks("target", target)
    if isinstance(predictors, Distribution):
        raise TypeError("predictors must be a list of distributions, one for each step.")
    predictors = list(predictors)
    labels = columns.plain(range(len(predictors)) if labels is None else labels)
    if not predictors or len(labels) != len(predictors):
        raise ValueError(f"There are {len(predictors)} predictors and {len(labels)} labels.")
    confidence, status = OPEN_UNIT.scalar("confidence", confidence, Status.INVALID_DELTA)
    question = ask(predictors[0], source, target, best, key, num_samples)
    boxes = [box_distribution("predictor", predictor) for predictor in predictors]
    found, status = _curve(question, boxes, status, confidence, target.population)
    raise_if_invalid(status, {f"predictors[{i}]": b for i, b in enumerate(boxes)} | question.boxes)
    return TransferCurve(**found, status=status, labels=labels)


def _measure_each(question: Question, predictors: list[Box]) -> Answer:
    """An answer for each predictor, along a leading axis. Like predictors share one program."""

    def one(row: Any) -> Answer:
        found = measure(question.about(predictor=row[1]), ("pairs", "errors"))
        return dataclasses.replace(found, least_probability=None, method="")  # These may differ.

    def many(members: list[int]) -> Answer:
        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(predictors[i] for i in members))
        return repeat(one, (jnp.array(members), stack), question)  # A box may have no leaves.

    alike = group_alike(predictors)
    order = np.argsort(np.concatenate(alike))
    return jax.tree.map(lambda *rows: jnp.concatenate(rows)[order], *map(many, alike))


@jax.jit
def _curve(question: Question, predictors: list[Box], status: Any, *args: Any) -> Any:
    def curve(steps: Answer, confidence: jax.Array, population: Any) -> Any:
        terms, weights = steps.terms, steps.weights[0] / steps.weights[0].sum()
        errors, to_source = terms.errors, terms.predictor_to_source
        error, numerical = errors @ weights, steps.stderr.errors @ weights
        centred, share = jax.lax.stop_gradient(
            (errors - error[:, None], margins.new_task_weight(weights, False))
        )
        freedom = jnp.maximum(1 / share - 1, 1e-9)
        covariance = jax.lax.stop_gradient(centred * weights @ centred.T) / freedom
        own, testable = jnp.diag(covariance), freedom > 1e-6

        def beyond(values: jax.Array, errors: jax.Array) -> jax.Array:
            """By how much value j surely exceeds value i, in row i and column j."""
            gaps = values - values[:, None] - 3 * (errors + errors[:, None]) - _ROUNDING
            return jax.lax.stop_gradient(gaps)

        worse = beyond(error, numerical)
        closer = beyond(-to_source, steps.stderr.predictor_to_source)
        variance = freedom * jnp.maximum(own + own[:, None] - 2 * covariance, 1e-30)
        chance = betainc(freedom / 2, 0.5, variance / (variance + worse**2)) / 2
        pairs = len(error) * (len(error) - 1) / 2
        significant = population | (testable & (chance * pairs <= 1 - confidence))
        negative = jnp.triu((worse > 0) & (closer > 0) & significant, 1).any(0)
        sampling = jnp.where(population, 0, jnp.where(testable, own, jnp.inf))
        return {
            "error": error,
            "stderr": jax.lax.stop_gradient(jnp.sqrt(sampling + numerical**2)),
            "to_source": to_source,
            "looseness": terms.bias + terms.convergence + terms.shift - error,
            "negative": negative,
            "onset": jnp.where(negative.any(), negative.argmax(), -1),
        }

    steps = _measure_each(question, predictors)
    status = status | merge(steps.status)
    return poison(in_float64(curve, steps, *args), status), status
