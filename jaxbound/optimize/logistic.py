"""Ridge logistic regression, solved to convergence and differentiable in its data."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import cho_solve

from jaxbound.core.devices import tuning
from jaxbound.core.gradients import graft
from jaxbound.core.jaxlib_faults import unfused

dot = partial(jnp.dot, precision="highest")

_SAMPLED_STEPS, _MOST_STEPS = 7, 60
_FEW_COLUMNS, _WIDE, _MANY_ROWS = 32, 64, 1024

# Under `vmap` these solve one system at a time. In jaxlib 0.10.2 a batch of triangular solves waits
# for the thread pool that it runs on, so several batches at once can hang.
_lu_solve = sequential_vmap(jnp.linalg.solve)
_cholesky_solve = sequential_vmap(lambda factor, vector: cho_solve((factor, True), vector))


class Logistic(NamedTuple):
    """The coefficients, with the intercept last, and whether the fit converged."""

    coefficients: jax.Array
    converged: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        return _logits(x, self.coefficients)


def fit_logistic(
    x: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    ridge: Any = (),
    *,
    start: jax.Array | None = None,
    rough: bool = False,
) -> Logistic:
    """Minimises Σ weight · cross-entropy + ½ Σ ridge · coefficient².

    Args:
        x: Roughly centred features, shape (N, p).
        labels: In [0, 1], shape (N,).
        weights: Shape (N,). A row of weight zero is not seen.
        ridge: The penalties of the last columns. The other d columns get max(1, d/4) as if
            standardised, so that the prior spread of the logits does not grow with d.
        start: Coefficients to start from. By default they are zero.
        rough: Whether to stop within a fraction of a standard error, as suffices to compare fits.
    """
    total = jnp.maximum(jnp.sum(weights), 1e-30)
    # The two sums share no product, which XLA would write out in full.
    mean, square = _pull(x, weights)[:-1] / total, _column_sums(weights / total, x, x)
    # The excess over the variance outweighs rounding, and pins a constant column to zero.
    variance = 1.0001 * square - mean**2 + (square == 0)
    # The intercept's slight penalty keeps it finite when all labels agree.
    d = x.shape[1] - len(ridge)
    scaled = variance[:d] * max(1, d / 4)
    penalty = jnp.concatenate([scaled, jnp.asarray(ridge, x.dtype), jnp.full(1, 1e-4, x.dtype)])

    def gradient(beta: jax.Array) -> jax.Array:
        logits = dot(x, beta[:-1]) + beta[-1]  # With `_logits`, the Jacobian would hold p × N × p.
        return _pull(x, weights * (jax.nn.sigmoid(logits) - labels)) + penalty * beta

    def solve(_: Any, beta: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = jnp.zeros_like(weights) if start is None else _logits(x, beta)
        # A batch of searches would take both sides of each branch, and wait for its slowest.
        newton = partial(_newton, rough=rough)
        newton = newton if tuning().lockstep else sequential_vmap(newton)
        return newton(x, labels, weights, penalty, square, (beta, logits))

    def tangent_solve(hessian_times: Any, vector: jax.Array) -> jax.Array:
        hessian = jax.jacfwd(hessian_times)(jnp.zeros_like(penalty))
        scale = jax.lax.rsqrt(jnp.diag(hessian))
        unit = hessian * scale * scale[:, None]

        def solve(_: Any, vector: jax.Array) -> jax.Array:
            return scale * _lu_solve(unit, scale * vector)

        return jax.lax.custom_linear_solve(partial(dot, hessian), vector, solve, symmetric=True)

    beta = jnp.zeros_like(penalty) if start is None else start
    beta, unfinished = jax.lax.custom_root(gradient, beta, solve, tangent_solve, has_aux=True)
    return Logistic(beta, unfinished < 1)


def _logits(x: jax.Array, beta: jax.Array) -> jax.Array:
    if tuning().fused and len(beta) > _WIDE:  # Four times as fast as `dot`.
        return (x * beta[:-1]).sum(-1) + beta[-1]
    return dot(x, beta[:-1]) + beta[-1]


def _pull(x: jax.Array, residuals: jax.Array) -> jax.Array:
    """Σ residual · (x, 1)."""
    residuals = unfused(residuals)  # Their cotangent is a narrow product with `x`.
    return jnp.append(_column_sums(residuals, x), jnp.sum(residuals))


def _column_sums(weights: jax.Array, *tables: jax.Array) -> jax.Array:
    """The weighted sum of each column of the tables' product.

    On a CPU, XLA's fused sum is three times as fast as its `dot`. But it is vectorised only along
    a row, so short rows are laid side by side, eight at a time.
    """
    sums = jnp.sum(reduce(jnp.multiply, tables, weights[:, None]), axis=0)
    whole, width = len(weights) // 8 * 8, len(sums)
    if width >= _FEW_COLUMNS or whole < _MANY_ROWS or not tuning().long_rows:
        return sums
    weights, x = jax.lax.stop_gradient((weights, reduce(jnp.multiply, tables)))
    pairs = unfused(dot(weights[:whole].reshape(-1, 8).T, x[:whole].reshape(-1, 8 * width)))
    rest = unfused(dot(weights[whole:], x[whole:]))
    return graft(jnp.trace(pairs.reshape(8, 8, width)) + rest, sums)


def _exact_pull(x: jax.Array, residuals: jax.Array) -> jax.Array:
    """`_pull`, block by block: one running sum over sorted labels loses digits."""
    size = min(len(x), 2048)

    def block(start: jax.Array) -> jax.Array:
        # The last block slides back to fit, so the rows that it repeats are masked.
        fresh = jnp.minimum(start, len(x) - size) + jnp.arange(size) >= start
        rows, part = (jax.lax.dynamic_slice_in_dim(a, start, size) for a in (x, residuals))
        return dot(part * fresh, rows)

    blocks = jax.lax.map(block, jnp.arange(0, len(x), size))
    return jnp.append(jnp.sum(blocks, axis=0), jnp.sum(residuals))


def _hessian(x: jax.Array, curvature: jax.Array) -> jax.Array:
    edge, weighted = _pull(x, curvature), x.T * curvature
    if tuning().fused:  # XLA is slower to transpose inside a product than before it.
        weighted = jax.lax.optimization_barrier(weighted)
    return jnp.vstack([jnp.column_stack([dot(weighted, x), edge[:-1]]), edge])


def _solve(hessian: jax.Array, vector: jax.Array) -> jax.Array:
    """Cholesky on a unit diagonal, so that the columns' units do not matter.

    Rounding can make the Hessian of collinear columns indefinite, so the diagonal is raised until
    a factor exists.
    """
    scale = jax.lax.rsqrt(jnp.diag(hessian))
    unit = hessian * scale * scale[:, None]

    def attempt(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        jitter = 8 * state[0]
        return jitter, jnp.linalg.cholesky(unit + jitter * jnp.eye(len(scale), dtype=scale.dtype))

    first = jnp.asarray(4 * jnp.finfo(scale.dtype).eps), jnp.full_like(unit, jnp.nan)
    _, factor = jax.lax.while_loop(lambda s: jnp.isnan(s[1][-1, -1]) & (s[0] < 1), attempt, first)
    return scale * _cholesky_solve(factor, scale * vector)


class _Search(NamedTuple):
    beta: jax.Array
    logits: jax.Array
    hessian: jax.Array
    hessians: Any  # How many have been computed.
    stale: Any  # Whether the last step used an earlier one's.
    before: jax.Array  # The decrement before the last.
    decrement: jax.Array  # The last step's squared distance to the optimum, in standard errors.


def _newton(
    x: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    penalty: jax.Array,
    square: jax.Array,
    start: tuple[jax.Array, jax.Array],
    rough: bool,
) -> tuple[jax.Array, jax.Array]:
    """Newton's method, whose first steps take the Hessian from some thousands of the rows.

    Those steps cost two products with `x` each, and usually suffice. `start` holds coefficients and
    their logits. A wide search keeps a Hessian while it gains fast. A `rough` one uses each twice,
    and ends early. Returns the coefficients, and the last decrement over the most allowed.
    """
    stride = max(1, len(x) // max(8192, 20 * len(penalty))) | 1
    few, few_weights = x[::stride], weights[::stride] * stride
    # Those rows misjudge a rare or heavy-tailed feature, which shows in its mean square.
    whole = square * jnp.sum(weights)
    typical = jnp.all(abs(dot(few_weights, few**2) - whole) <= whole / 2)

    # Rounding gives the decrement a floor, so a long search ends once it is small and stalls.
    size = max(1, len(x) / 1e5)
    exact, close = 1e4 * float(jnp.finfo(x.dtype).eps) * size, 0.05 * size
    # A step leaves about the square of the decrement, over the number of rows.
    enough = jnp.maximum(exact, rough * 0.1 * jnp.sqrt(jnp.sum(weights)))
    thrifty = rough or len(penalty) > _WIDE

    def step(s: _Search) -> _Search:
        p = jax.nn.sigmoid(s.logits)
        residuals, curvature = weights * (p - labels), weights * p * (1 - p)

        def fresh() -> tuple[jax.Array, jax.Array]:
            return jax.lax.cond(
                typical & (s.hessians < _SAMPLED_STEPS),
                lambda: (_pull(x, residuals), _hessian(few, curvature[::stride] * stride)),
                lambda: (_exact_pull(x, residuals), _hessian(x, curvature)),
            )

        gaining = (4 * s.decrement < s.before) & (s.decrement > enough)
        stale = (s.hessians > 0) & ~s.stale if rough else thrifty & gaining
        if thrifty:
            pull, hessian = jax.lax.cond(stale, lambda: (_pull(x, residuals), s.hessian), fresh)
        else:
            pull, hessian = fresh()
        gradient = pull + penalty * s.beta
        direction = -_solve(hessian + jnp.diag(penalty), gradient)
        change, pushed = _logits(x, direction), penalty * direction

        def along(length: jax.Array) -> tuple[jax.Array, jax.Array]:
            p, beta = jax.nn.sigmoid(s.logits + length * change), s.beta + length * direction
            return (
                jnp.sum(weights * change * (p - labels)) + dot(pushed, beta),
                jnp.sum(weights * change**2 * p * (1 - p)) + dot(pushed, direction),
            )

        slope = dot(direction, gradient)
        length = _line_search(along, slope)
        decrement = -slope * jnp.clip(length, 0.1, 1)
        moved = s.beta + length * direction, s.logits + length * change
        return _Search(*moved, hessian, s.hessians + ~stale, stale, s.decrement, decrement)

    def unfinished(s: _Search) -> jax.Array:
        stalled = (s.hessians > _SAMPLED_STEPS + 3) & (2 * s.decrement > s.before)
        goal = jnp.maximum(stalled * close, enough)
        # A stale Hessian can understate the decrement, so only a rough search ends on one.
        return (s.hessians < _MOST_STEPS) & ((s.decrement > goal) | (s.stale & (not rough)))

    # With no rows, only the penalty is left, and it is least at zero.
    far = jnp.where(weights.any() | start[0].any(), jnp.inf, 0).astype(x.dtype)
    first = _Search(*start, jnp.diag(penalty), 0, False, far, far)
    last = jax.lax.while_loop(unfinished, step, first)
    return last.beta, last.decrement / close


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
