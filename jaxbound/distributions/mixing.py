"""The hot loop: log Σₖ wₖ exp(lₖ(x)) for K components and one block of points."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxbound.core import result, static
from jaxbound.core.devices import tuning
from jaxbound.core.gradients import graft, hold_if, moving, partial_jvp
from jaxbound.core.jaxlib_faults import unfused
from jaxbound.core.staging import cast, largest
from jaxbound.distributions.kernels import KEPT, settled
from jaxbound.distributions.law import VANISHING, VAST

LONG_ROW = 48  # From this many components, a product is faster with a row for each point.
_LARGE = 2**17  # Entries in a table that is worth compiling a shortcut for.


@result
class Form:
    """One way to compute the log densities of K components: `terms(params, points)`, K × block.

    `levels` are zeros that carry the derivatives of any constants that `terms` holds fixed. They
    join the weights, which saves the backward pass one sum over the points.
    """

    params: Any
    levels: jax.Array | None
    terms: Callable[[Any, Any], jax.Array] = static()
    cost: int = static()  # The entries that one point takes.
    # The terms as block × K, if one is quicker to compute than to store.
    by_point: Callable[[Any, Any], jax.Array] | None = static(default=None)
    # (params, points) -> J × K coefficients and J × block features, if the terms are their product.
    factorise: Callable[[Any, Any], tuple[jax.Array, jax.Array]] | None = static(default=None)
    # (log densities, points) -> the same, with stand-ins for infinity read as such.
    finish: Callable[[jax.Array, Any], jax.Array] = static(default=lambda out, points: out)

    def rows(self, points: Any) -> jax.Array:
        """The terms as block × K, for a form that has `by_point` or `factorise`."""
        if self.by_point:
            return self.by_point(self.params, points)
        assert self.factorise
        return held_if_vast(product(*reversed(self.factorise(self.params, points))))

    def log_densities(self, points: Any) -> jax.Array:
        """The terms, with all of their derivatives."""
        logs = self.finish(self.terms(self.params, points), points)
        return logs if self.levels is None else graft(logs, logs + self.levels[:, None])


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left.T @ right`, for coefficients and features."""
    return jnp.matmul(unfused(left.T), right, precision="highest")


def held_if_vast(logs: jax.Array) -> jax.Array:
    """Log densities, with no derivative where they are `VAST`."""
    return hold_if(jnp.abs(logs) > VAST, logs)


def split_weights(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Constant offsets, and presences of 1 or 0, such that each weight is presence × exp(offset).

    Offsets join the components' constants. Presences carry the derivatives, even at a weight of 0.
    """
    scale = jax.lax.stop_gradient(jnp.where(weights > 0, weights, 1))
    return jnp.log(scale), weights / scale


def log_mix(form: Form, presence: jax.Array, points: Any, dtype: str) -> jax.Array:
    """log Σₖ presenceₖ exp(termsₖ), with the exponentials in `dtype`."""
    large = len(presence) >= LONG_ROW and len(presence) * len(points[0]) >= _LARGE
    scalar = points[0].size == len(points[0]) and (form.factorise or form.by_point)
    hopeful = tuning().fused and large and scalar
    return (_by_one_peak if hopeful else _by_peaks)(dtype, form, presence, points)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_one_peak(dtype: str, form: Form, presence: jax.Array, points: Any) -> jax.Array:
    """Most points have densities of one magnitude, so the first point's peak may do for them all.

    That takes one pass and stores nothing. If a sum leaves the range of floats, we start again.
    """
    first = jax.tree.map(lambda a: a[:1], points)
    peak = _present(form.terms(form.params, first)[:, 0], presence).max()
    shift = settled(jnp.where(presence > 0, peak, jnp.inf))
    total = jnp.exp((form.rows(points) - shift).astype(dtype)).sum(1)
    out = form.finish((peak + jnp.log(total)).astype(presence.dtype), points)
    again = functools.partial(_by_peaks, dtype, form, presence, points)
    return jax.lax.cond(largest(~((total > 1e-25) & (total < 1e25)).all()), again, lambda: out)


@functools.partial(_by_one_peak.defjvp, symbolic_zeros=True)
def _by_one_peak_jvp(dtype: str, primals: Any, tangents: Any) -> Any:
    return partial_jvp(functools.partial(_by_peaks, dtype), primals, moving(tangents))


def _by_peaks(dtype: str, form: Form, presence: jax.Array, points: Any) -> jax.Array:
    """Each point's terms are taken relative to their largest, so that none is lost."""

    def afresh(params: Any, factors: jax.Array, points: Any, peak: jax.Array) -> jax.Array:
        return (factors[:, None] * _shares(form.terms(params, points), peak, dtype)).sum(0)

    factors = presence.astype(dtype) * (1 if form.levels is None else jnp.exp(form.levels))
    if tuning().streaming:
        present = _present(form.terms(form.params, points), presence[:, None])
        peak, total = (checkpoint_name(row, KEPT) for row in _peak_and_sum(present, dtype))
        recomputed = jax.checkpoint(afresh, prevent_cse=form.by_point is not None)
        total = graft(total, recomputed(form.params, factors, points, peak))
    elif form.factorise and len(factors) >= LONG_ROW:
        coefficients, features = form.factorise(form.params, points)
        logs = form.rows(points)
        peak = checkpoint_name(_present(logs, presence).max(1), KEPT)
        if form.by_point:  # Otherwise XLA would store the terms, to use them twice.
            logs = form.by_point(*jax.lax.optimization_barrier((form.params, points)))
        shares = _shares(logs, peak[:, None], dtype)
        total = checkpoint_name(_row_totals(shares, factors, coefficients, features), KEPT)
        total = hold_if(jnp.abs(peak) > VAST, total)
    else:
        logs = form.terms(form.params, points)
        peak = checkpoint_name(_present(logs, presence[:, None]).max(0), KEPT)
        total = unfused(jnp.matmul(factors, _shares(logs, peak, dtype), precision="highest"))
        total = checkpoint_name(total, KEPT)
    regular = jnp.abs(peak.astype(presence.dtype)) < -VANISHING / 2
    out = peak + jnp.log(jnp.where(regular, total, 1))
    return form.finish(out.astype(presence.dtype), points)


def log_mix_columns(logs: jax.Array, weights: jax.Array) -> jax.Array:
    """log Σₖ weightsₖ exp(logsₖ) over the first axis. Each column may have its own weights."""
    offsets, presence = cast(split_weights(weights), logs.dtype)
    logs += offsets
    peak = _present(logs, presence).max(0)
    total = unfused((presence * _shares(logs, peak, logs.dtype.name)).sum(0))
    return peak + jnp.log(jnp.where((jnp.abs(peak) > VAST) & ~jnp.isnan(total), 1, total))


def _present(logs: jax.Array, presence: jax.Array) -> jax.Array:
    ceiling = jnp.where(presence > 0, jnp.inf, -jnp.inf).astype(logs.dtype)
    return jnp.minimum(jax.lax.stop_gradient(logs), ceiling)


def _shares(logs: jax.Array, peak: jax.Array, dtype: str) -> jax.Array:
    gaps = (logs - settled(jnp.where(jnp.isfinite(peak), peak, 0))).astype(dtype)
    # Only an absent term can lie far above the peak, and 0 × inf must not arise.
    return jnp.exp(graft(jnp.minimum(gaps, 40), gaps))


@jax.custom_jvp
def _row_totals(shares: jax.Array, factors: jax.Array, c: jax.Array, f: jax.Array) -> jax.Array:
    """`shares @ factors`, where each row of shares is in proportion to that of exp(fᵀc)."""
    return unfused((shares * factors).sum(1))


@functools.partial(_row_totals.defjvp, symbolic_zeros=True)
def _row_totals_jvp(primals: Any, tangents: Any) -> Any:
    """c and f stand for the shares' tangent, so the backward pass writes no block × K array."""
    shares, factors, c, f = primals
    d_factors, d_c, d_f = moving(tangents[1:])

    def mixed(coefficients: jax.Array, features: jax.Array) -> jax.Array:
        means = jnp.einsum("jk,nk->jn", unfused(coefficients), shares, precision="highest")
        return (unfused(means) * features).sum(0).astype(shares.dtype)

    slope = jnp.zeros(len(shares), shares.dtype)
    if d_c is not None or d_factors is not None:
        d_factors = jnp.zeros_like(factors) if d_factors is None else d_factors
        moved = jnp.vstack([jnp.zeros_like(c) if d_c is None else factors * d_c, d_factors])
        slope += mixed(moved, jnp.vstack([f, jnp.ones_like(f[0])]))
    if d_f is not None:
        slope += mixed(factors * c, d_f)
    return _row_totals(*primals), slope


def _peak_and_sum(logs: jax.Array, dtype: str) -> tuple[jax.Array, jax.Array]:
    """Each column's largest entry, and the sum of exp(entry - largest), in one pass."""

    def merge(a: Any, b: Any) -> Any:
        (peak_a, sum_a), (peak_b, sum_b) = a, b
        gap = jnp.where(peak_a == peak_b, 0, peak_a - peak_b)  # Both may be infinite.
        ratio = jnp.exp(-jnp.abs(gap).astype(dtype))
        total = jnp.where(peak_a > peak_b, sum_a + ratio * sum_b, sum_b + ratio * sum_a)
        return jnp.maximum(peak_a, peak_b), total

    start = jnp.array(-jnp.inf, logs.dtype), jnp.zeros((), logs.dtype)
    peak, total = jax.lax.reduce((logs, jnp.ones_like(logs)), start, merge, (0,))
    return peak, total.astype(dtype)
