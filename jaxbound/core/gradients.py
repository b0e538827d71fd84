"""Small pieces that keep derivatives right where plain autodiff would give NaN or a wrong value."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def first_operand(name: str) -> core.Primitive:
    """A primitive that returns its first operand. The others matter only to its derivatives."""

    def batch(axis: Any, args: Any, dims: Any) -> Any:
        if all(dim is None for dim in dims):
            return primitive.bind(*args), None
        return primitive.bind(*map(batching.bdim_at_front, args, dims, [axis.size] * len(args))), 0

    primitive = core.Primitive(name)
    primitive.def_impl(lambda first, *others: first)
    primitive.def_abstract_eval(lambda first, *others: first)
    mlir.register_lowering(primitive, lambda context, first, *others: [first])
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


def graft(value: Any, surrogate: Any) -> Any:
    """The array `value`, with the derivatives of `surrogate`, whose own value is never computed."""
    return _graft.bind(jnp.asarray(value), jnp.asarray(surrogate))


def _graft_jvp(primals: Any, tangents: Any) -> Any:
    out, tangent = _graft.bind(*primals), tangents[1]
    if type(tangent) is ad.Zero:
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, jnp.broadcast_to(tangent, out.shape).astype(out.dtype)


# Not a `custom_jvp`: before 0.12, JAX drops such a rule from the second derivative of a scan.
_graft = first_operand("jaxbound_graft")
ad.primitive_jvps[_graft] = _graft_jvp


def refuse_gradient(tree: Any, reason: str) -> Any:
    """`tree` itself, unless something differentiates through it: then an error with `reason`."""

    @jax.custom_jvp
    def identity(tree: Any) -> Any:
        return tree

    def refuse(primals: Any, tangents: Any) -> Any:
        if jax.tree.leaves(moving(tangents)):
            raise NotImplementedError(reason)
        return primals[0], tangents[0]

    identity.defjvp(refuse, symbolic_zeros=True)
    return identity(tree)


def hold_if(condition: jax.Array, tree: Any) -> Any:
    """`tree`, with no derivatives if `condition`. Even a NaN cotangent does not pass."""
    return jax.tree.map(lambda a: jnp.where(condition, jax.lax.stop_gradient(a), a), tree)


def safe_log(x: Any) -> jax.Array:
    """log x, which is -inf with a zero derivative at 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def safe_sqrt(x: Any) -> jax.Array:
    """√x, with a zero derivative at 0."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def clamp(x: Any, low: Any, high: Any) -> jax.Array:
    """Removes rounding errors past a known range, and keeps the derivative."""
    return graft(jnp.clip(x, low, high), x)


def spoil(value: jax.Array, bad: Any, inputs: Any) -> jax.Array:
    """`value`, or where `bad` a NaN whose derivative in every float of `inputs` is NaN too."""
    floats = [a.sum() for a in jax.tree.leaves(inputs) if jnp.issubdtype(a.dtype, jnp.floating)]
    tie = graft(jnp.zeros((), value.dtype), sum(floats, jnp.zeros(())).astype(value.dtype))
    return value + tie * jnp.where(bad, jnp.nan, 0.0)


def moving(tangents: Any) -> Any:
    """A custom rule's tangents, with None for each that is known to be zero."""
    zero = jax.custom_derivatives.SymbolicZero
    return jax.tree.map(lambda t: None if isinstance(t, zero) else t, tangents)


def partial_jvp(function: Callable[..., Any], args: Any, tangents: Any) -> Any:
    """`jax.jvp` in only those leaves whose tangent is not None."""
    restricted, leaves = _restrict(function, args, tangents)
    return jax.jvp(restricted, leaves, jax.tree.leaves(tangents))


def partial_grad(function: Callable[..., Any], args: Any, tangents: Any) -> tuple[Any, Any]:
    """`function(*args)`, and the gradient of the sum of its first leaf, shaped like `tangents`."""
    restricted, leaves = _restrict(function, args, tangents)

    def total(leaves: Any) -> Any:
        out = restricted(*leaves)
        return jax.tree.leaves(out)[0].sum(), out

    gradient, out = jax.grad(total, has_aux=True)(leaves)
    return out, jax.tree.unflatten(jax.tree.structure(tangents), gradient)


def slope_along(gradient: Any, tangents: Any) -> Any:
    """The inner product of two trees."""
    return sum(jax.tree.leaves(jax.tree.map(lambda g, t: (g * t).sum(), gradient, tangents)), 0.0)


def _restrict(function: Callable[..., Any], args: Any, tangents: Any) -> tuple[Any, list[Any]]:
    """`function` as one of the leaves that have a tangent, and those leaves."""
    tree: Any = jax.tree.structure(args)
    leaves, moves = jax.tree.leaves(args), [t is not None for t in tree.flatten_up_to(tangents)]

    def restricted(*values: Any) -> Any:
        return function(*tree.unflatten(fill(leaves, moves, values)))

    return restricted, pick(leaves, moves)


def pick(values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    """The `values` in the `chosen` places."""
    return [value for value, keep in zip(values, chosen, strict=True) if keep]


def fill(values: Sequence[Any], chosen: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    """`values`, with the `new` ones in the `chosen` places."""
    supply = iter(new)
    return [next(supply) if swap else value for value, swap in zip(values, chosen, strict=True)]
