"""The classifier that tells two samples apart. With labels in [0, 1] it also models a loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxbound.core.staging import largest
from jaxbound.optimize.basis import Basis, fit_basis
from jaxbound.optimize.fence import fit_fence
from jaxbound.optimize.logistic import Logistic, dot, fit_logistic
from jaxbound.optimize.loop import select
from jaxbound.optimize.rows import at_most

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
_TUNING_ROWS = 8192  # Or a sixteenth of all rows, so that a larger table reveals a fainter bend.
_CHECKED_ROWS = 2048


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
    basis, ridge, start, *_ = _tune(x, labels, weights, validation, tuning_key)
    return Classifier(basis, fit_logistic(basis(x), labels, weights, ridge, start=start))


def misses_shift(
    x: jax.Array, sizes: tuple[int, int], logits_at: Callable[[np.ndarray], jax.Array]
) -> jax.Array:
    """Whether two stacked samples plainly still differ in spread or dependence, given the logits.

    It is a score test, at five standard errors, for each quadratic feature on some of the rows.
    """
    counts = min(sizes[0], _CHECKED_ROWS), min(sizes[1], _CHECKED_ROWS)
    first, second = (np.arange(k) * size // k for k, size in zip(counts, sizes, strict=True))
    rows, labels = np.concatenate([first, sizes[0] + second]), is_second(counts)
    x, p = jax.lax.stop_gradient((x[rows], jax.nn.sigmoid(logits_at(rows))))
    weights = balance(labels, jnp.ones_like(labels))
    fence = fit_fence(x[:: len(x) // 256 | 1], True)
    features = fit_basis(x, weights, fence, jax.random.key(0)).blocks(fence(x))[0]  # Not random.
    # Far values add only noise to the test of the others' mean.
    inside = (x >= fence.low) & (x <= fence.high)
    x = fence(x) - jnp.mean(fence(x), axis=0, where=inside)
    features = jnp.hstack([features, jnp.where(inside, x, 0)])
    features -= jnp.mean(features, axis=0)
    residuals = weights * (labels.astype(p.dtype) - p)
    # A few residuals can all be small, so the variance is at least what the model expects.
    variance = jnp.maximum(dot(residuals**2, features**2), dot(weights * p * (1 - p), features**2))
    return jnp.any(dot(residuals, features) ** 2 > 25 * variance + 1)


class Folds(NamedTuple):
    """Fits of one form of model or two.

    Attributes:
        logits: Shape (forms, fits, N). The last form is the one that predicts best.
        converged: Shape (forms, fits).
        nonlinear: Whether each form has nonlinear terms.
        clearly_better: Whether the last form is better than a linear one beyond doubt.
    """

    logits: jax.Array
    converged: jax.Array
    nonlinear: jax.Array
    clearly_better: jax.Array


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
        model: "linear", "nonlinear", or "auto" for both forms in that order.
    """

    def fit_each(design: jax.Array, ridge: jax.Array, start: Any, wanted: Any = True) -> Any:
        def fit(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
            logistic = fit_logistic(design, labels, weights, ridge, start=start)
            return logistic(design), logistic.converged

        return jax.lax.map(fit, jnp.where(wanted, weights, 0))

    def linear() -> tuple[jax.Array, jax.Array]:
        return fit_each(x, jnp.zeros(0), None)

    if model == "linear":
        return _stacked([(*linear(), False)], False)
    basis, ridge, start, bent, clear = _tune(x, labels, weights[0], validation, key)
    if model == "nonlinear":
        return _stacked([(*fit_each(basis(x), ridge, start), bent)], clear)
    straight = linear()

    def curved() -> tuple[jax.Array, jax.Array]:
        """Under `vmap`, a member that stays linear fits no rows here, which ends at once."""
        return select(bent, fit_each(basis(x), ridge, bent * start, bent), straight)

    best = jax.lax.cond(largest(bent), curved, lambda: straight)
    return _stacked([(*straight, False), (*best, bent)], clear)


def _stacked(forms: list[tuple[Any, ...]], clear: Any) -> Folds:
    logits, converged, nonlinear = map(jnp.array, zip(*forms, strict=True))
    return Folds(logits, converged, nonlinear, jnp.asarray(clear))


def _tune(
    x: jax.Array, labels: jax.Array, weights: jax.Array, validation: jax.Array, key: jax.Array
) -> tuple[Basis, jax.Array, jax.Array, jax.Array, jax.Array]:
    """A basis, the penalties that predict best on validation rows, and their rough coefficients.

    Then come whether they are nonlinear, and whether clearly so: by 0.005 nats a row and one
    standard error more.
    """
    basis_key, rows_key = jax.random.split(key)
    basis = fit_basis(x, weights, fit_fence(x, weights > 0), basis_key)
    fixed, x, labels, weights = jax.lax.stop_gradient((basis, x, labels, weights))
    count = max(_TUNING_ROWS, len(x) // 16)
    if len(x) > count:
        # Systematic sampling in proportion to weight keeps a small sample's rows.
        total = jnp.cumsum(weights)
        spots = (jnp.arange(count) + jax.random.uniform(rows_key)) / count
        rows = jnp.searchsorted(total, spots * total[-1])
        x, labels, validation = x[rows], labels[rows], validation[rows]
        weights = (weights[rows] > 0) * jnp.minimum(total[-1] / count, 1)
    design = fixed(x)

    rows, used = at_most(min(len(x), 2 * len(x) // 3 + 100), (weights > 0) & ~validation)
    training = design[rows], labels[rows], weights[rows] * used

    def penalties(ridges: jax.Array, design: jax.Array, *rest: jax.Array) -> jax.Array:
        stands_out = _stands_out(design[:, x.shape[1] :], *rest)
        return jnp.where(stands_out, ridges[..., 3:], fixed.spread_over_blocks(ridges))

    def attempt(start: jax.Array, ridge: jax.Array) -> tuple[jax.Array, Any]:
        fit = fit_logistic(*training, ridge, start=start, rough=True)
        # One far outlier must not decide the choice.
        losses = optax.sigmoid_binary_cross_entropy(jnp.clip(fit(design), -8, 8), labels)
        return fit.coefficients, (fit.coefficients, losses)

    ridges, zeros = jnp.array(_RIDGES, x.dtype), jnp.zeros(design.shape[1] + 1, x.dtype)
    _, (fits, losses) = jax.lax.scan(attempt, zeros, penalties(ridges, *training))
    share = weights * validation / jnp.maximum(jnp.sum(weights * validation), 1e-30)
    gains = losses[0] - losses
    gain = dot(gains, share)
    best = jnp.argmax(jnp.nan_to_num(gain))
    stderr = jnp.linalg.norm((gains[best] - gain[best]) * share)
    chosen = penalties(ridges[best], design, labels, weights)
    return basis, chosen, fits[best], best > 0, gain[best] > 0.005 + stderr


def _stands_out(features: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
    """Whether each feature's covariance with the labels is three standard errors from zero."""
    share = weights / jnp.maximum(jnp.sum(weights), 1e-30)
    residuals = share * (labels - dot(share, labels))
    centred = features - dot(share, features)
    return dot(residuals, centred) ** 2 > 9 * dot(residuals**2, centred**2)
