"""The classifier that tells two samples apart. With labels in [0, 1] it also models a loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxbound.optimize.basis import Basis, fit_basis
from jaxbound.optimize.logistic import Logistic, dot, fit_logistic

_OFF = 1e9
# Penalties to choose from: on the quadratic, Fourier and random blocks, and on the features that
# stand out alone, whatever their block. The first choice is the linear model.
_RIDGES = (
    (_OFF, _OFF, _OFF, _OFF),
    (_OFF, _OFF, _OFF, 0.3),
    (10.0, _OFF, _OFF, 1.0),
    (1000.0, 3.0, _OFF, 0.3),
    (100.0, 30.0, 10.0, 1.0),
    (1.0, 0.03, 0.3, 0.03),
)
_TUNING_ROWS = 8192


class Classifier(NamedTuple):
    """A logistic model, on nonlinear features if it has a basis. Calling it gives logits."""

    basis: Basis | None
    logistic: Logistic

    @property
    def converged(self) -> jax.Array:
        return self.logistic.converged

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.logistic(x if self.basis is None else self.basis(x))


def is_second(sizes: tuple[int, int]) -> jax.Array:
    """Which rows of two stacked samples belong to the second."""
    return jnp.arange(sum(sizes)) >= sizes[0]


def balance(second: jax.Array, seen: jax.Array) -> jax.Array:
    """Row weights that give both samples the same total, so that odds are a density ratio.

    The total is the number of equally weighted rows that would carry as much information.
    """
    n, m = jnp.sum(seen & ~second, dtype=float), jnp.sum(seen & second, dtype=float)
    return seen * 2 * jnp.where(second, n, m) / (n + m)


def fit_two_samples(
    x: jax.Array, sizes: tuple[int, int], seen: jax.Array, key: jax.Array, model: str
) -> Classifier:
    """Fits log(second density / first density) to the rows `seen` of two stacked samples."""
    second = is_second(sizes)
    labels, weights = second.astype(x.dtype), balance(second, seen)
    if model == "linear":
        return Classifier(None, fit_logistic(x, labels, weights))
    validation_key, tuning_key = jax.random.split(key)
    validation = jax.random.bernoulli(validation_key, 1 / 3, seen.shape)
    basis, ridge, _ = _tune(x, labels, weights, validation, tuning_key, cautious=False)
    return Classifier(basis, fit_logistic(basis(x), labels, weights, ridge))


class Folds(NamedTuple):
    """Each fit's logits on every row, whether each converged, and whether they are nonlinear."""

    logits: jax.Array
    converged: jax.Array
    nonlinear: jax.Array


def predict_folds(
    x: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    validation: jax.Array,
    key: jax.Array,
    model: str,
) -> Folds:
    """One fit for each row of `weights`. The form of the model is chosen on the first fit's rows.

    Args:
        x: Features, shape (N, d).
        labels: In [0, 1], shape (N,).
        weights: Shape (fits, N), with zero for the rows that a fit must not see.
        validation: The rows to hold back while choosing the form, shape (N,).
        key: A random key.
        model: "linear", "nonlinear", or "auto" for linear unless that is clearly worse.
    """

    def fit_each(design: jax.Array, ridge: jax.Array) -> tuple[jax.Array, jax.Array]:
        def fit(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
            logistic = fit_logistic(design, labels, weights, ridge)
            return logistic(design), logistic.converged

        return jax.lax.map(fit, weights)

    def linear() -> tuple[jax.Array, jax.Array]:
        return fit_each(x, jnp.zeros(0))

    if model == "linear":
        return Folds(*linear(), jnp.asarray(False))
    basis, ridge, bent = _tune(x, labels, weights[0], validation, key, cautious=model == "auto")
    logits, converged = jax.lax.cond(bent, lambda: fit_each(basis(x), ridge), linear)
    return Folds(logits, converged, bent)


def _tune(
    x: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    validation: jax.Array,
    key: jax.Array,
    *,
    cautious: bool,
) -> tuple[Basis, jax.Array, jax.Array]:
    """A basis, the penalties that predict best on validation rows, and whether they are nonlinear.

    If `cautious`, nonlinear terms must gain 0.005 nats a row and one standard error more.
    """
    basis_key, rows_key = jax.random.split(key)
    basis = fit_basis(x, weights, basis_key)
    fixed, x, labels, weights = jax.lax.stop_gradient((basis, x, labels, weights))
    if len(x) > _TUNING_ROWS:
        # Systematic sampling in proportion to weight keeps a small sample's rows.
        total = jnp.cumsum(weights)
        spots = (jnp.arange(_TUNING_ROWS) + jax.random.uniform(rows_key)) / _TUNING_ROWS
        rows = jnp.searchsorted(total, spots * total[-1])
        x, labels, validation = x[rows], labels[rows], validation[rows]
        weights = (weights[rows] > 0) * jnp.minimum(total[-1] / _TUNING_ROWS, 1)
    design = fixed(x)

    def penalties(ridge: jax.Array, weights: jax.Array) -> jax.Array:
        stands_out = _stands_out(design[:, x.shape[1] :], labels, weights)
        return jnp.where(stands_out, ridge[3], fixed.spread_over_blocks(ridge[:3]))

    def row_losses(ridge: jax.Array) -> jax.Array:
        training = weights * ~validation
        fit = fit_logistic(design, labels, training, penalties(ridge, training))
        # One far outlier must not decide the choice.
        return optax.sigmoid_binary_cross_entropy(jnp.clip(fit(design), -8, 8), labels)

    ridges = jnp.array(_RIDGES, x.dtype)
    losses = jax.lax.map(row_losses, ridges)
    share = weights * validation / jnp.maximum(jnp.sum(weights * validation), 1e-30)
    gains = losses[0] - losses
    gain = dot(gains, share)
    best = jnp.argmax(jnp.nan_to_num(gain))
    if cautious:
        stderr = jnp.linalg.norm((gains[best] - gain[best]) * share)
        best = jnp.where(gain[best] > 0.005 + stderr, best, 0)
    return basis, penalties(ridges[best], weights), best > 0


def _stands_out(features: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
    """Whether each feature's covariance with the labels is three standard errors from zero."""
    share = weights / jnp.maximum(jnp.sum(weights), 1e-30)
    residuals = share * (labels - dot(share, labels))
    centred = features - dot(share, features)
    return dot(residuals, centred) ** 2 > 9 * dot(residuals**2, centred**2)
