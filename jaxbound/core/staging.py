"""Two things that JAX's own transformations cannot do, as one primitive.

- `in_float64` runs a function in double precision inside a float32 program. `jax.enable_x64` alone
  is not enough: `grad` and `vmap` rewrite the program after that context has closed, and truncate.
- `sum_over` adds up a number of terms known only at run time, and has a reverse-mode derivative,
  which `while_loop` lacks.

The derivative, transpose or batch of either call is another call of the same kind, on the
transformed function. So each rule below transforms the function with 64 bits on, and binds again.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxbound.core.gradients import fill, partial_jvp, pick
from jaxbound.core.jaxlib_faults import with_remedies

# How a call runs: "once"; "loop", summed over the range of its first argument; "rare", which is
# "once" until transposed; or "unless zero", skipped if its last argument, a cotangent, is zero.
_DERIVATIVE = {"unless zero": "once"}
_TRANSPOSE = {"unless zero": "once", "rare": "unless zero"}

_STAGED = contextvars.ContextVar("staged", default=False)


def in_float64(function: Callable[..., Any], *args: Any, rare: bool = False) -> Any:
    """`function(*args)` with its floats widened to 64 bits, and its results rounded back.

    `rare` says that its one result usually has a cotangent of zero, which the backward pass skips.
    """
    if _STAGED.get():
        return function(*cast(args, jnp.float64))
    kept = jax.enable_x64.value

    def rounded(*args: Any) -> Any:
        out = function(*cast(args, jnp.float64))
        return out if kept else jax.tree.map(_narrow, cast(out, jnp.float32))

    def staged(args: Any) -> Any:
        return _stage(rounded, args, mode="rare" if rare else "once")

    if axes := jax.sharding.get_abstract_mesh().explicit_axes:  # Let XLA share out the work.
        return jax.sharding.auto_axes(staged, axes=axes, out_sharding=jax.P())(args)
    return staged(args)


def sum_over(term: Callable[..., Any], count: jax.Array, *args: Any) -> Any:
    """The sum of `term(i, *args)` for i below `count`. Call it inside `in_float64`.

    Under `vmap` the loop runs to the largest count, so `term` must be zero past its own.
    """
    return _stage(term, (largest(count), *args), mode="loop")


@jax.custom_batching.custom_vmap
def largest(value: jax.Array) -> jax.Array:
    """An integer or boolean, or under `vmap` its largest value in the batch.

    A `cond` or `while_loop` on it stays a real branch, where a batched test would run every side.
    """
    return value


@largest.def_vmap
def _largest_in_batch(size: int, batched: Sequence[bool], value: jax.Array) -> tuple[Any, bool]:
    return largest(value.max(axis=0, initial=value.dtype.type(0))), False


def cast(tree: Any, dtype: Any) -> Any:
    """`tree` as arrays, with every float in `dtype`."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda a: a.astype(dtype) if _is_float(a) else a, arrays)


def varying_alike(tree: Any) -> Any:
    """`tree` as arrays that, inside `shard_map`, all vary over the same mesh axes."""
    arrays = jax.tree.map(jnp.asarray, tree)
    axes = frozenset().union(*map(_varying, jax.tree.leaves(arrays)))

    def vary(array: jax.Array) -> jax.Array:
        missing = tuple(axes - _varying(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(vary, arrays)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose structure type is hidden from type checkers."""
    return jax.tree.flatten(tree)


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """64 bits, and NumPy's usual promotion, however strict the caller's own code is."""
    with (
        contextlib.ExitStack() as stack,
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        stack.callback(_STAGED.reset, _STAGED.set(True))
        yield


def _narrow(array: jax.Array) -> jax.Array:
    return array.astype(jnp.int32) if array.dtype == jnp.int64 else array


def _varying(array: Any) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _with_varying(aval: Any, axes: frozenset[Any]) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def _is_float(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jnp.floating)


def _stage(function: Callable[..., Any], args: Any, *, mode: str) -> Any:
    """Traces `function` with 64 bits on, and binds it. Tracers it closes over become operands."""
    flat, tree = flatten(varying_alike(args))
    # The body sees one device's arrays, so its loops need not know what varies.
    plain = [_with_varying(jax.typeof(leaf), frozenset()) for leaf in flat]

    def on_leaves(*leaves: Any) -> Any:
        return function(*tree.unflatten(leaves))

    with _own_settings():
        closed, shapes = jax.make_jaxpr(on_leaves, return_shape=True)(*plain)
    traced = [isinstance(const, jax.core.Tracer) for const in closed.consts]
    if any(traced):
        fixed = [
            None if is_traced else c for c, is_traced in zip(closed.consts, traced, strict=True)
        ]

        def lifted(*operands: Any) -> Any:
            own, found = operands[: len(flat)], operands[len(flat) :]
            return jax.core.eval_jaxpr(closed.jaxpr, fill(fixed, traced, found), *own)

        out = _stage(lifted, (*flat, *pick(closed.consts, traced)), mode=mode)
    else:
        out = _call.bind(*flat, body=closed, mode=mode)
    return flatten(shapes)[1].unflatten(out)


def _run(*args: Any, body: Any, mode: str) -> Any:
    function = core.jaxpr_as_fun(body)
    with _own_settings():
        if mode in ("once", "rare"):
            return function(*args)
        zeros = [ad.zeros_like_aval(aval) for aval in body.out_avals]
        if mode == "unless zero":
            return jax.lax.cond((args[-1] != 0).any(), function, lambda *_: zeros, *args)

        def add(i: Any, total: Any) -> Any:
            return jax.tree.map(jnp.add, total, function(i, *args[1:]))

        return jax.lax.fori_loop(jnp.zeros_like(args[0]), args[0], add, zeros)


def _results(*avals: Any, body: Any, mode: str) -> Any:
    axes = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return [_with_varying(aval, axes) for aval in body.out_avals]


def _lower(context: Any, *args: Any, body: Any, mode: str) -> Any:
    context = with_remedies(context.replace(avals_in=body.in_avals))
    with _own_settings():
        return mlir.lower_fun(_run, multiple_results=True)(context, *args, body=body, mode=mode)


def _jvp(args: Any, tangents: Any, *, body: Any, mode: str) -> Any:
    moving = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
    floats = [_is_float(aval) for aval in body.out_avals]

    def derivative(args: Any, tangents: Any) -> Any:
        return pick(partial_jvp(core.jaxpr_as_fun(body), args, tangents)[1], floats)

    out = _call.bind(*args, body=body, mode=mode)
    slopes = _stage(derivative, (list(args), moving), mode=_DERIVATIVE.get(mode, mode))
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in map(jax.typeof, out)]
    return out, fill(zeros, floats, slopes)


def _transpose(cotangents: Any, *args: Any, body: Any, mode: str) -> Any:
    linear = [ad.is_undefined_primal(arg) for arg in args]
    avals = pick(body.in_avals, linear)
    used = [type(cotangent) is not ad.Zero for cotangent in cotangents]

    def transposed(known: Any, cotangents: Any) -> Any:
        def function(*unknown: Any) -> Any:
            return pick(core.jaxpr_as_fun(body)(*fill(known, linear, unknown)), used)

        return jax.vjp(function, *map(ad.zeros_like_aval, avals))[1](cotangents)

    known = fill(args, linear, [None] * len(avals))
    pulled = _stage(transposed, (known, pick(cotangents, used)), mode=_TRANSPOSE.get(mode, mode))
    return fill([None] * len(args), linear, pulled)


def _batch(axis: Any, args: Any, dims: Any, *, body: Any, mode: str) -> Any:
    if all(dim is None for dim in dims):
        return _call.bind(*args, body=body, mode=mode), [None] * len(body.out_avals)
    out = _stage(jax.vmap(core.jaxpr_as_fun(body), tuple(dims)), tuple(args), mode=mode)
    return out, [0] * len(out)


class _Call(core.Primitive):
    multiple_results = True

    def is_high(self, *avals: Any, **params: Any) -> bool:
        return False  # Lowering traces the body again, which expands any high-level operations.


_call = _Call("jaxbound_call")
_call.def_impl(_run)
_call.def_abstract_eval(_results)
mlir.register_lowering(_call, _lower)
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.fancy_primitive_batchers[_call] = _batch
