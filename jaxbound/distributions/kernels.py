"""The hot loop: log Σₖ wₖ exp(lₖ(x)) for N points and K components, without holding N × K."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbound.core.gradients import safe_log
from jaxbound.core.staging import flatten

# (parameters, K offsets, a block of points) -> each component's log density plus its offset at
# each point, K × block. A form folds the offsets into its own constants, which saves a pass.
Terms = Callable[[Any, jax.Array, Any], jax.Array]


class Tuning(NamedTuple):
    """The choices that depend on the device. They change speed and memory, never the result."""

    block: int  # Entries in one K × points block.
    wide_products: bool  # Whether float64 matrix products beat float32 differences.


TUNINGS = {
    "cpu": Tuning(block=2**18, wide_products=True),  # A block stays in the L2 cache.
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
    blocks = -(-count // max(tuning().block // max(cost, 1), 32))
    if blocks <= 1:
        return function(points)
    size = -(-count // (16 * blocks)) * 16
    blocks = -(-count // size)

    def split(rows: jax.Array) -> jax.Array:
        padding = jnp.broadcast_to(rows[:1], (blocks * size - count, *rows.shape[1:]))
        return jnp.concatenate([rows, padding]).reshape(blocks, size, *rows.shape[1:])

    out = jax.lax.map(jax.checkpoint(function, prevent_cse=False), jax.tree.map(split, points))
    return jax.tree.map(lambda a: a.reshape(blocks * size, *a.shape[2:])[:count], out)


def settled(row: jax.Array, like: jax.Array | None = None) -> jax.Array:
    """`row`, computed once. Otherwise XLA repeats the steps that made it for each component.

    XLA drops `optimization_barrier` before it fuses, but it never repeats a division. So divide by
    ones that it cannot foresee, made from `like` if `row` is a tangent.
    """
    like = row if like is None else like
    return row / jnp.where(like == like, 1, 2).astype(row.dtype)


def log_add(logs: jax.Array) -> jax.Array:
    """log Σ exp over the first axis, with a zero derivative where every term is -inf."""
    peak = jax.lax.stop_gradient(logs.max(0))
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    return peak + safe_log(jnp.exp(logs - peak).sum(0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def log_mix(
    terms: Terms, cost: int, params: Any, weights: jax.Array, points: Any, known: Any = None
) -> jax.Array:
    """log Σₖ weightsₖ exp(termsₖ) at each point. `cost` is the entries that one point takes.

    A caller that wants only derivatives passes the value as `known`.
    """
    if known is not None:
        return known
    log_weights = jnp.log(weights)

    def block(points: Any) -> jax.Array:
        return log_add(terms(params, log_weights, points)).astype(weights.dtype)

    return map_blocks(block, points, cost)


def _log_mix_jvp(terms: Terms, cost: int, primals: Any, tangents: Any) -> Any:
    """d = Σₖ rₖ (dlₖ + dwₖ/wₖ), where rₖ = wₖ exp(lₖ - out) is component k's share of the point.

    Knowing `out` saves autodiff's second pass for the maximum. A weight of zero keeps its
    one-sided derivative, exp(lₖ - out).
    """
    params, weights, points, _ = primals
    out = log_mix(terms, cost, *primals)
    used = weights > 0
    scale = jnp.where(used, weights, 1)
    d_params, d_weights, d_points = jax.tree.map(_nonzero, tangents[:3])
    d_params = jax.tree.map(lambda d: jnp.where(used, d.T, 0).T, d_params)
    offsets, d_offsets = jnp.log(scale), None if d_weights is None else d_weights / scale
    fixed_params, fixed_points = jax.tree.map(lambda _: None, (params, points))

    def block(rows: Any) -> jax.Array:
        points, d_points, out = rows
        args = (params, offsets, points)
        logs, d_logs = _partial_jvp(terms, args, (d_params, d_offsets, fixed_points))
        if jax.tree.leaves(d_points):
            moved = _partial_jvp(terms, args, (fixed_params, None, d_points))[1]
            d_logs += jnp.where(used[:, None], moved, 0)
        shares = jnp.exp(jnp.minimum(logs - settled(out.astype(logs.dtype)), 40))
        return settled((shares * d_logs).sum(0), out).astype(weights.dtype)

    rows = (points, d_points, jnp.where(jnp.isfinite(out), out, jnp.inf))
    return out, map_blocks(block, rows, cost)


log_mix.defjvp(_log_mix_jvp, symbolic_zeros=True)


def _nonzero(tangent: Any) -> Any:
    return None if isinstance(tangent, jax.custom_derivatives.SymbolicZero) else tangent


def _partial_jvp(function: Callable[..., Any], args: Any, tangents: Any) -> Any:
    """`jax.jvp` in only those leaves whose tangent is not None."""
    leaves, tree = flatten(args)
    moving = {i: t for i, t in enumerate(tree.flatten_up_to(tangents)) if t is not None}

    def restricted(values: dict[int, Any]) -> Any:
        return function(*tree.unflatten([values.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(restricted, ({i: leaves[i] for i in moving},), (moving,))
