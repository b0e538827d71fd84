"""The density ratio of target to source, from a classifier."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import Result, Status, choose, flag, need_key, poison, result, table
from jaxbound.optimize.classifier import Classifier, fit_two_samples, misses_shift
from jaxbound.optimize.tables import Encoding, read_tables
from jaxbound.risk.diagnostics import MISSED_SHIFT, status_note

_LARGEST_LOGIT = 30.0  # Squares and sums of the weights stay finite in float32.


def odds(logits: jax.Array) -> jax.Array:
    """The density ratio that a balanced classifier's logits stand for."""
    return jnp.exp(jnp.minimum(logits, _LARGEST_LOGIT))


@result
class DensityRatio(Result):
    """A fitted ratio ŵ(x) of target to source density. Call it on a feature table.

    Attributes:
        encoding: How a table becomes numbers.
        classifier: Its logit is log ŵ.
        status: See `Status`. It has `SHIFT_MISSED`, with `RATIO_ERROR_REFUTED`, if the samples
            plainly differ in a way that the model misses.
    """

    encoding: Encoding
    classifier: Classifier
    status: jax.Array

    def __call__(self, x: Any) -> jax.Array:
        """The weight of each row of `x`, or of `x` itself if it is one row.

        Data frames are matched by column name, and arrays by position.
        """
        features, status = self.encoding.encode(x)
        return _weigh(self.classifier, features, status)

    def __str__(self) -> str:
        rows = [
            ("model", "linear" if self.classifier.basis is None else "nonlinear"),
            ("columns", str(len(self.encoding.levels))),
        ]
        return table("Density ratio of target to source", rows, status_note(self))


@jax.jit
def _weigh(classifier: Classifier, features: jax.Array, status: Any) -> jax.Array:
    return poison(odds(classifier(features)), status)


def density_ratio(source_x: Any, target_x: Any, *, key: Any, model: str = "linear") -> DensityRatio:
    """Fits the ratio of target to source density, as the odds of a regularised classifier.

    Both samples get the same total weight in the fit, so the odds estimate the ratio whatever
    their sizes. Features are scaled for you. For `target_risk` to keep its guarantee, fit the
    ratio on other rows than those that you evaluate.

    Args:
        source_x: Source features: an array of shape (n,) or (n, d), a data frame, or a dict of
            columns. Text and categorical columns are one-hot encoded.
        target_x: Target features, with the same columns and any number of rows.
        key: A random key, for the nonlinear model's features and validation rows.
        model: "linear" is logistic regression, which sees shifts in the mean. "nonlinear" adds
            quadratic and Fourier features, and also sees shifts in spread, shape and dependence.

    Returns:
        A `DensityRatio`: a pytree that maps features to weights.
    """
    choose("model", model, ("linear", "nonlinear"))
    key = need_key(key, "fit a density ratio")
    tables = read_tables(source_x=source_x, target_x=target_x)
    classifier, status = _fit(tables.x, tables.status, key, tables.sizes, model)
    return DensityRatio(tables.encoding, classifier, status)


@jax.jit(static_argnames=("sizes", "model"))
def _fit(
    x: jax.Array, status: Any, key: jax.Array, sizes: tuple[int, int], model: str
) -> tuple[Classifier, jax.Array]:
    classifier = fit_two_samples(x, sizes, jnp.ones(len(x), bool), key, model)
    missed = misses_shift(x, sizes, lambda rows: classifier(x[rows]))
    warnings = flag(~classifier.converged, Status.NOT_CONVERGED)
    return poison(classifier, status), status | warnings | flag(missed, MISSED_SHIFT)
