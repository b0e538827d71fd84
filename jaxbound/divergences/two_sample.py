"""Total variation from two samples, with no densities."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import (
    OPEN_UNIT,
    Result,
    Status,
    choose,
    flag,
    is_concrete,
    need_key,
    poison,
    result,
    table,
)
from jaxbound.optimize.classifier import balance, fit_two_samples, is_second
from jaxbound.optimize.rows import shuffled
from jaxbound.optimize.tables import read_tables


@result
class SampleTV(Result):
    """An estimate of TV from samples, and a lower confidence bound. Samples give no upper bound.

    Attributes:
        value: How well the classifier separates held-out rows. It falls short of TV by whatever
            the classifier misses.
        stderr: The sampling error of `value` for the fitted classifiers, without that shortfall.
        lower: TV is at least this, with probability 1 − δ.
        delta: The probability that `lower` exceeds TV.
        status: See `Status`.
    """

    value: jax.Array
    stderr: jax.Array
    lower: jax.Array
    delta: jax.Array
    status: jax.Array

    def __str__(self) -> str:
        rows = [
            ("estimate", self.value),
            ("standard error", self.stderr),
            ("lower bound", self.lower),
            ("delta", self.delta),
        ]
        notes = ["Samples give no upper bound: TV may be larger than any classifier shows."]
        notes += [f"Status: {self.message}."] if is_concrete(self.status) else []
        return table("Total variation from two samples", rows, notes)


def tv_from_samples(
    x: Any, y: Any, *, key: Any, delta: Any = 0.05, model: str = "nonlinear"
) -> SampleTV:
    """Estimates TV(P, Q) from samples by a classifier, with a lower confidence bound.

    Every function h with values in [0, 1] has E_Q[h] − E_P[h] ≤ TV, with equality when h marks
    where Q is denser. A classifier fitted to a random half of each sample gives h, softened so that
    the estimate is differentiable in `x` and `y`. The other half measures the difference, and
    Hoeffding's inequality bounds it from below. Then the halves swap, each spending δ/2.

    The bound needs independent rows, in any order, and holds however poor the classifier is.
    Samples give no upper bound: distributions can differ on a finer scale than any sample shows.

    Args:
        x: Draws from P: an array of shape (n,) or (n, d), a data frame, or a dict of columns. Text
            and categorical columns are one-hot encoded.
        y: Draws from Q, with the same columns and any number of rows.
        key: A random key, for the halves and the classifier's features.
        delta: The probability that the lower bound exceeds TV.
        model: "nonlinear" sees differences in location, spread, shape and dependence. "linear" is
            faster, and sees little beyond the means.

    Returns:
        A `SampleTV`.
    """
    choose("model", model, ("nonlinear", "linear"))
    key = need_key(key, "hold out rows")
    delta, status = OPEN_UNIT.scalar("delta", delta, Status.INVALID_DELTA)
    tables = read_tables(x=x, y=y)
    if min(tables.sizes) < 2:
        raise ValueError(f"x and y need at least 2 rows each, but have {tables.sizes}.")
    return _estimate(tables.x, delta, status | tables.status, key, tables.sizes, model)


@partial(jax.jit, static_argnames=("sizes", "model"))
def _estimate(
    rows: jax.Array, delta: Any, status: Any, key: jax.Array, sizes: tuple[int, int], model: str
) -> SampleTV:
    x_key, y_key, model_key = jax.random.split(key, 3)
    rows = poison(rows, status)
    # Each half takes every other row of a shuffled sample. An odd one is padded with a blank.
    counts = (sizes[0] + 1) // 2, (sizes[1] + 1) // 2
    orders = shuffled(x_key, sizes[0]), sizes[0] + shuffled(y_key, sizes[1])
    padded = [jnp.pad(order, (0, len(order) % 2), constant_values=-1) for order in orders]
    halves, in_y = jnp.concatenate(padded).reshape(-1, 2).T, is_second(counts)

    def measure(pair: jax.Array) -> tuple[jax.Array, ...]:
        (seen, unseen), own = pair >= 0, rows[pair[0]]
        classifier = fit_two_samples(own, counts, seen, model_key, model)
        # The step at zero is softened on the scale of the logits, which costs about 1% of TV.
        size = jnp.average(jnp.tanh(classifier(own)) ** 2, weights=balance(in_y, seen))
        h = jax.nn.sigmoid(classifier(rows[pair[1]]) / (0.08 * jnp.sqrt(size + 1e-8)))
        held = unseen & ~in_y, unseen & in_y
        gap = jnp.mean(h, where=held[1]) - jnp.mean(h, where=held[0])
        variance = sum(jnp.var(h, where=part) / jnp.sum(part) for part in held)
        slack = jnp.sqrt(jnp.log(2 / delta) / 2 * sum(1 / jnp.sum(part) for part in held))
        return gap, jnp.asarray(variance), gap - slack, classifier.converged

    gap, variance, lower, converged = jax.lax.map(measure, jnp.stack([halves, halves[::-1]]))
    estimate = SampleTV(
        value=jnp.maximum(jnp.mean(gap), 0),
        stderr=jnp.sqrt(jnp.sum(variance) + 1e-20) / 2,
        lower=jnp.maximum(jnp.mean(lower), 0),
        delta=delta,
        status=status | flag(~jnp.all(converged), Status.NOT_CONVERGED),
    )
    return poison(estimate, status)
