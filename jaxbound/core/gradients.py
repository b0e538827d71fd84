"""Small pieces that keep derivatives right where plain autodiff would give NaN or a wrong value."""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_jvp
def graft(value: Any, surrogate: Any) -> Any:
    """`value`, with the derivatives of `surrogate`. The surrogate's own value is never computed."""
    return value


@graft.defjvp
def _graft_jvp(primals: Any, tangents: Any) -> Any:
    return graft(*primals), tangents[1]


def refuse_gradient(tree: Any, reason: str) -> Any:
    """`tree` itself, unless something differentiates through it: then an error with `reason`."""

    @jax.custom_jvp
    def identity(tree: Any) -> Any:
        return tree

    def refuse(primals: Any, tangents: Any) -> Any:
        zero = jax.custom_derivatives.SymbolicZero
        if all(isinstance(tangent, zero) for tangent in jax.tree.leaves(tangents)):
            return primals[0], tangents[0]
        raise NotImplementedError(reason)

    identity.defjvp(refuse, symbolic_zeros=True)
    return identity(tree)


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
