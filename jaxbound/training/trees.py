"""Carries users' models and functions through `jit`, whatever else their pytrees hold."""

import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import FINITE, Status, as_floats, is_concrete, result, static
from jaxbound.core.jaxprs import constants_digest, portable
from jaxbound.core.staging import flatten
from jaxbound.distributions.boxes import box

_ARRAYS = (jax.Array, np.ndarray, np.generic)


class _Skeleton:
    """A pytree less its arrays. Its leaves need not be hashable."""

    trace: Any = None  # For a function, what it computes.

    def __init__(self, structure: Any, leaves: list[Any]):
        self.structure, self.leaves = structure, leaves

    def __hash__(self) -> int:
        return len(self.leaves)

    def __eq__(self, other: Any) -> bool:
        pairs = zip(self.leaves, other.leaves, strict=False)
        return (self.structure, self.trace) == (other.structure, other.trace) and all(
            a is b or (type(a) is type(b) and (a == b) is True) for a, b in pairs
        )


@result
class Packed:
    """A pytree with its arrays apart from the rest. Where a leaf is in neither, there is None."""

    arrays: list[Any]
    skeleton: _Skeleton = static()

    def unpack(self, floats: list[Any] | None = None) -> Any:
        """The pytree, with `floats` in the places that `split_parameters` took them from."""
        supply = iter(floats or ())
        leaves = [
            array if array is not None else leaf if leaf is not None else next(supply)
            for array, leaf in zip(self.arrays, self.skeleton.leaves, strict=True)
        ]
        return self.skeleton.structure.unflatten(leaves)


def pack_function(function: Any, floats: list[Any], rest: Packed, *args: Any) -> Packed:
    """A user's `function(params, *args)`, or None, as an argument of `jit`.

    It is traced afresh, so it compiles again if anything that it closes over has changed. New
    arrays among its own leaves, as in a `Partial`, cause no new compilation.
    """
    packed = _pack(*flatten(function))
    if function is None:
        return packed

    def call(packed: Packed, floats: list[Any], rest: Packed, *args: Any) -> Any:
        return box(packed.unpack()(rest.unpack(floats), *args))

    traced, shapes = jax.make_jaxpr(call, return_shape=True)(packed, floats, rest, *args)
    known = not any(isinstance(c, jax.core.Tracer | jax.Ref) for c in traced.consts)
    constants = constants_digest(traced) if known else object()
    packed.skeleton.trace = portable(f"{traced} {shapes}"), constants
    return packed


def _pack(leaves: list[Any], structure: Any) -> Packed:
    arrays = [leaf if isinstance(leaf, _ARRAYS) else None for leaf in leaves]
    others = [None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves]
    return Packed(arrays, _Skeleton(structure, others))


def split_parameters(params: Any) -> tuple[list[Any], Packed]:
    """The leaves to train, as float arrays, and the rest, such as activation functions and keys."""
    floats, rest, params = [], [], _with_floats(params)
    state = jax.tree.leaves(_flax_state(params))
    for (path, leaf), is_state in zip(jax.tree.leaves_with_path(params), state, strict=True):
        leaf = leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf
        if is_state or not _is_trained(path, leaf):
            rest.append(leaf)
            continue
        if is_concrete(leaf):
            FINITE.check(f"params{jax.tree_util.keystr(path)}", leaf, Status.INVALID_PARAMETERS)
        is_float = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        floats.append(leaf if is_float else as_floats("params", leaf))
        rest.append(None)
    if not any(leaf.size for leaf in floats):
        raise ValueError(f"params holds no floating-point numbers to train: {params!r}.")
    return floats, _pack(rest, jax.tree.structure(params))


def _flax_state(params: Any) -> list[list[bool]]:
    """Whether each leaf is in an NNX variable that is no `Param`, or in Linen's "batch_stats"."""
    nnx = sys.modules.get("flax.nnx")  # Without it, there can be no variable.
    variable, param = (getattr(nnx, name, ()) for name in ("Variable", "Param"))
    marks = []
    for path, node in jax.tree.leaves_with_path(params, lambda node: isinstance(node, variable)):
        is_state = isinstance(node, variable) and not isinstance(node, param)
        is_state |= jax.tree_util.DictKey("batch_stats") in path
        marks.append([is_state] * len(jax.tree.leaves(node)))
    return marks


def _with_floats(tree: Any) -> Any:
    """In a named tuple 0 means 0.0, unless its field is declared an `int`."""

    def is_named(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields")

    def convert(node: Any) -> Any:
        if not is_named(node):
            return node
        hints = getattr(type(node), "__annotations__", {})
        sizes = {name for name, hint in hints.items() if re.search(r"\bint\b", str(hint))}
        return node._make(
            float(value) if type(value) is int and name not in sizes else _with_floats(value)
            for name, value in node._asdict().items()
        )

    return jax.tree.map(convert, tree, is_leaf=is_named)


def _is_trained(path: Any, leaf: Any) -> bool:
    """In a dict or a list, 0 means 0.0. In a module, an integer is a size or a counter."""
    in_module = any(isinstance(step, jax.tree_util.GetAttrKey) for step in path)
    if isinstance(leaf, bool) or not isinstance(leaf, (*_ARRAYS, int, float)):
        return False
    dtype = leaf.dtype if isinstance(leaf, _ARRAYS) else np.dtype(type(leaf))
    return jnp.issubdtype(dtype, jnp.floating) or (
        jnp.issubdtype(dtype, jnp.signedinteger) and not in_module
    )
