"""Ridge logistic regression, solved to convergence and differentiable in its data."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

dot = partial(jnp.dot, precision="highest")

_MOST_STEPS = 100


class Logistic(NamedTuple):
    """The coefficients, with the intercept last, and whether the fit converged."""

    coefficients: jax.Array
    converged: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        return _logits(x, self.coefficients)


def fit_logistic(x: jax.Array, labels: jax.Array, weights: jax.Array, ridge: Any = ()) -> Logistic:
    """Minimises Σ weight · cross-entropy + ½ Σ ridge · coefficient².

    Args:
        x: Roughly centred features, shape (N, p).
        labels: In [0, 1], shape (N,).
        weights: Shape (N,). A row of weight zero is not seen.
        ridge: The penalties of the last columns. Each other column is penalised by its variance,
            which is a penalty of 1 on standardised features.
    """
    total = jnp.sum(weights)
    share = weights / jnp.maximum(total, 1e-30)
    square = jnp.sum(share[:, None] * x * x, axis=0)
    # The excess over the variance outweighs rounding, and pins a constant column to zero.
    variance = 1.0001 * square - dot(share, x) ** 2 + (square == 0)
    # The intercept's slight penalty keeps it finite when all labels agree.
    scaled = variance[: x.shape[1] - len(ridge)]
    penalty = jnp.concatenate([scaled, jnp.asarray(ridge, x.dtype), jnp.full(1, 1e-4, x.dtype)])

    def gradient(beta: jax.Array) -> jax.Array:
        return _pull(x, weights * (jax.nn.sigmoid(_logits(x, beta)) - labels)) + penalty * beta

    def solve(_: Any, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _newton(x, labels, weights, penalty, square, start)

    def tangent_solve(hessian_times: Any, vector: jax.Array) -> jax.Array:
        return _solve(jax.jacfwd(hessian_times)(jnp.zeros_like(penalty)), vector)

    start = jnp.zeros_like(penalty)
    beta, unfinished = jax.lax.custom_root(gradient, start, solve, tangent_solve, has_aux=True)
    return Logistic(beta, unfinished < 1)


def _logits(x: jax.Array, beta: jax.Array) -> jax.Array:
    return dot(x, beta[:-1]) + beta[-1]


def _pull(x: jax.Array, residuals: jax.Array) -> jax.Array:
    return jnp.append(dot(residuals, x), jnp.sum(residuals))


def _solve(hessian: jax.Array, vector: jax.Array) -> jax.Array:
    """Cholesky on a unit diagonal, so that the columns' units do not matter.

    Rounding can make the Hessian of collinear columns indefinite, so the diagonal is raised by
    about the least that restores a factor.
    """
    scale = jax.lax.rsqrt(jnp.diag(hessian))
    unit = hessian * scale * scale[:, None]

    def factor(matrix: jax.Array, jitter: jax.Array) -> jax.Array:
        return jnp.linalg.cholesky(matrix + jitter * jnp.eye(len(scale), dtype=scale.dtype))

    def fails(jitter: jax.Array) -> jax.Array:
        return jnp.isnan(factor(jax.lax.stop_gradient(unit), jitter / 2)[-1, -1]) & (jitter < 1)

    least = jnp.asarray(10 * jnp.finfo(scale.dtype).eps)
    jitter = jax.lax.while_loop(fails, lambda jitter: 8 * jitter, least)
    return scale * cho_solve((factor(unit, jitter), True), scale * vector)


def _newton(
    x: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    penalty: jax.Array,
    square: jax.Array,
    start: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Conjugate gradients on all rows, preconditioned by the Hessian of some thousands of them.

    On a small table this is Newton's method. On a large one it takes hardly more steps, at two
    products with `x` each. Returns the coefficients, and the last Newton decrement over its
    tolerance.
    """
    eps = float(jnp.finfo(x.dtype).eps)
    stride = max(1, len(x) // max(8192, 20 * len(start))) | 1
    few = jnp.pad(x[::stride], ((0, 0), (0, 1)), constant_values=1)
    few_weights = weights[::stride] * stride
    # A rare feature that those rows miss would look flat, and draw a huge step.
    unseen = jnp.append(square, 1) * jnp.sum(weights) - 2 * dot(few_weights, few**2)
    damping = jnp.diag(penalty + 0.02 * jnp.maximum(unseen, 0))

    def step(state: Any) -> Any:
        count, beta, logits, direction, old_gradient, old_decrement = state
        p = jax.nn.sigmoid(logits)
        gradient = _pull(x, weights * (p - labels)) + penalty * beta
        curvature = few_weights * (p * (1 - p))[::stride]
        newton = _solve(dot(few.T * curvature, few) + damping, gradient)
        memory = jnp.maximum(dot(newton, gradient - old_gradient) / old_decrement, 0) * (stride > 1)
        direction = memory * direction - newton
        direction = jnp.where(dot(direction, gradient) < 0, direction, -newton)
        change = _logits(x, direction)

        def along(length: jax.Array) -> tuple[jax.Array, jax.Array]:
            p = jax.nn.sigmoid(logits + length * change)
            pushed = penalty * direction
            slope = jnp.sum(weights * change * (p - labels)) + dot(
                pushed, beta + length * direction
            )
            return slope, jnp.sum(weights * change**2 * p * (1 - p)) + dot(pushed, direction)

        length = _line_search(along, dot(direction, gradient))
        moved = beta + length * direction, logits + length * change
        return count + 1, *moved, direction, gradient, dot(newton, gradient)

    # The decrement is the squared distance to the optimum, in standard errors.
    tolerance = 1e3 * eps * max(1, len(x) / 1e5)
    state = (0, start, jnp.zeros_like(weights), start, start, jnp.asarray(jnp.inf, x.dtype))
    state = jax.lax.while_loop(lambda s: (s[0] < _MOST_STEPS) & (s[-1] > tolerance), step, state)
    return state[1], state[-1] / tolerance


def _line_search(along: Any, first_slope: jax.Array) -> jax.Array:
    """The minimum of a convex function from its slope and curvature, by Newton within a bracket."""

    def refine(state: Any) -> Any:
        count, length, low, high, _ = state
        slope, curvature = along(length)
        low, high = jnp.where(slope < 0, length, low), jnp.where(slope < 0, high, length)
        guess = jnp.minimum(length - slope / (curvature + 1e-30), 4 * length)
        guess = jnp.where((guess >= low) & (guess <= high), guess, (low + high) / 2)
        return count + 1, guess, low, high, slope

    def unfinished(state: Any) -> jax.Array:
        return (state[0] < 25) & (jnp.abs(state[-1]) > 0.2 * jnp.abs(first_slope))

    one = jnp.ones_like(first_slope)
    return jax.lax.while_loop(unfinished, refine, (0, one, 0 * one, 100 * one, first_slope))[1]
