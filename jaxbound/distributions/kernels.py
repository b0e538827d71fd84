"""Work on N points and K components in blocks that suit the device, without holding N × K."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core.devices import tuning
from jaxbound.core.gradients import graft, moving, partial_grad, safe_log, slope_along

KEPT = "jaxbound_row"  # The `checkpoint_name` for an array with one entry for each point.


def map_blocks(function: Callable[[Any], Any], points: Any, cost: int) -> Any:
    """Applies `function` to blocks of rows, each of `cost` entries, and joins the results.

    The backward pass recomputes each block, and stores only what is named `KEPT`.
    """
    count = len(jax.tree.leaves(points)[0])
    if (size := block_size(count, cost)) == count:
        return function(points)
    policy = jax.checkpoint_policies.save_only_these_names(KEPT)
    recomputed = functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)

    @recomputed  # Otherwise each branch of a `switch` would keep its own copy of the blocks.
    def every_block(points: Any) -> Any:
        return _join(jax.lax.map(recomputed(function), _split(points, size)), count)

    return every_block(points)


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

    Before 0.11, XLA drops the barrier before it fuses, but it never repeats a division. So divide
    by ones that it cannot foresee.
    """
    divided = row / jnp.where(row == row, 1, 2).astype(row.dtype)
    return graft(jax.lax.optimization_barrier(jax.lax.stop_gradient(divided)), divided)


def log_add(logs: jax.Array) -> jax.Array:
    """log Σ exp over the first axis, with a zero derivative where every term is -inf."""
    peak = jax.lax.stop_gradient(logs.max(0))
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    return peak + safe_log(jnp.exp(logs - peak).sum(0))
