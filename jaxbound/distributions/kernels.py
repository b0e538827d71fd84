"""The hot loop: log Σₖ wₖ exp(lₖ(x)) for N points and K components, without holding N × K."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbound.core.gradients import graft, moving, partial_grad, partial_jvp, safe_log, slope_along
from jaxbound.core.staging import unfused
from jaxbound.distributions.law import VANISHING

# (parameters, a block of points) -> each component's weighted log density at each point, K × block.
Terms = Callable[[Any, Any], jax.Array]


class Tuning(NamedTuple):
    """The choices that depend on the device. They change speed and memory, never the result."""

    block: int  # Entries in one K × points block.
    wide_products: bool  # Whether float64 matrix products beat float32 differences.


TUNINGS = {
    "cpu": Tuning(block=600_000, wide_products=True),  # A block stays in the cache.
    "accelerator": Tuning(block=2**24, wide_products=False),  # Few launches; float64 is slow.
}


def tuning() -> Tuning:
    """Read while tracing. `lax.platform_dependent` would trace every kernel once for each entry."""
    return TUNINGS["cpu" if jax.default_backend() == "cpu" else "accelerator"]


def map_blocks(function: Callable[[Any], Any], points: Any, cost: int) -> Any:
    """Applies `function` to blocks of rows, each of `cost` entries, and joins the results.

    The backward pass recomputes each block, so it stores none of them.
    """
    count = len(jax.tree.leaves(points)[0])
    if (size := block_size(count, cost)) == count:
        return function(points)
    out = jax.lax.map(jax.checkpoint(function, prevent_cse=False), _split(points, size))
    return _join(out, count)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def summed_blocks(function: Callable[..., Any], cost: int, params: Any, points: Any) -> jax.Array:
    """`map_blocks` of `function(params, rows)`, where only the sum has the right derivatives.

    Each block then gives its part of the gradient at once, and is never recomputed.
    """
    return map_blocks(functools.partial(function, params), points, cost)


@functools.partial(summed_blocks.defjvp, symbolic_zeros=True)
def _summed_blocks_jvp(function: Callable[..., Any], cost: int, primals: Any, tangents: Any) -> Any:
    (params, points), tangents = primals, moving(tangents)
    count = len(jax.tree.leaves(points)[0])
    size = block_size(count, cost)

    def step(total: Any, block: Any) -> Any:
        start, rows = block

        def counted(params: Any, rows: Any) -> jax.Array:
            out = function(params, rows)
            return jnp.where(start + jnp.arange(size) < count, out, 0)

        out, (by_params, by_rows) = partial_grad(counted, (params, rows), tangents)
        return jax.tree.map(jnp.add, total, by_params), (out, by_rows)

    zeros = jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype), tangents[0])
    by_params, rows = jax.lax.scan(step, zeros, (jnp.arange(0, count, size), _split(points, size)))
    out, by_rows = _join(rows, count)
    return out, jnp.full_like(out, slope_along((by_params, by_rows), tangents) / count)


def block_size(count: int, cost: int) -> int:
    """Rows in each block. XLA vectorises a loop that it shares among threads only if it is even."""
    blocks = -(-count // max(tuning().block // max(cost, 1), 32))
    return count if blocks <= 1 else -(-count // (16 * blocks)) * 16


def _split(points: Any, size: int) -> Any:
    def split(rows: jax.Array) -> jax.Array:
        padding = jnp.broadcast_to(rows[:1], (-len(rows) % size, *rows.shape[1:]))
        return jnp.concatenate([rows, padding]).reshape(
            -(-len(rows) // size), size, *rows.shape[1:]
        )

    return jax.tree.map(split, points)


def _join(blocks: Any, count: int) -> Any:
    return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2)[:count], blocks)


def settled(row: jax.Array) -> jax.Array:
    """`row`, computed once. Otherwise XLA repeats the steps that made it for each component.

    XLA drops `optimization_barrier` before it fuses, but it never repeats a division. So divide by
    ones that it cannot foresee.
    """
    return row / jnp.where(row == row, 1, 2).astype(row.dtype)


def log_add(logs: jax.Array) -> jax.Array:
    """log Σ exp over the first axis, with a zero derivative where every term is -inf."""
    peak = jax.lax.stop_gradient(logs.max(0))
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    return peak + safe_log(jnp.exp(logs - peak).sum(0))


def weigh(components: Any, weights: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
    """The components, offsets and presences from which `log_mix` gives a mixture with `weights`.

    Each weight is presence × exp(offset). One of zero has presence 0 and offset 0, and through that
    offset it keeps its one-sided derivative. Its component's own parameters have none.
    """
    used = weights > 0
    scale = jnp.where(used, weights, 1 + weights)

    def held(leaf: jax.Array) -> jax.Array:
        rows = jnp.expand_dims(used, range(1, leaf.ndim))
        return graft(leaf, jnp.where(rows, leaf, jax.lax.stop_gradient(leaf)))

    return jax.tree.map(held, components), jnp.log(scale), jnp.where(used, 1, weights / scale)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def log_mix(terms: Terms, dtype: str, params: Any, presence: jax.Array, points: Any) -> jax.Array:
    """log Σₖ presenceₖ exp(termsₖ) at each point of a block, with exponentials in `dtype`."""
    return _shares(terms(params, points), presence, dtype)[0]


@functools.partial(log_mix.defjvp, symbolic_zeros=True)
def _log_mix_jvp(terms: Terms, dtype: str, primals: Any, tangents: Any) -> Any:
    """d = Σₖ rₖ dlₖ, where rₖ = exp(lₖ - out) is component k's share of the point."""
    params, presence, points = primals
    d_params, _, d_points = moving(tangents)
    fixed_params, fixed_points = jax.tree.map(lambda _: None, (params, points))
    logs, d_logs = partial_jvp(terms, (params, points), (d_params, fixed_points))
    if jax.tree.leaves(d_points):
        moved = partial_jvp(terms, (params, points), (fixed_params, d_points))[1]
        d_logs += jnp.where(presence[:, None] > 0, moved, 0)
    out, shares, total = _shares(logs, presence, dtype)
    total = jnp.where(out > VANISHING / 2, total, jnp.inf)
    return out, ((shares * d_logs).sum(0) / total).astype(out.dtype)


def _shares(logs: jax.Array, presence: jax.Array, dtype: str) -> tuple[Any, Any, Any]:
    """The mixture's log density, and the terms and their total relative to the largest."""
    absent = jnp.where(presence > 0, 0, -jnp.inf).astype(logs.dtype)
    peak = jax.lax.stop_gradient(logs + absent[:, None]).max(0)
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    shares = jnp.exp(jnp.minimum((logs - settled(peak)).astype(dtype), 40))
    total = unfused(jnp.matmul(presence.astype(dtype), shares, precision="highest"))
    return (peak + safe_log(total)).astype(presence.dtype), shares, total
