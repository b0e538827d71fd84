"""Arrays of laws, and how to run a function for one law over them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import result, static

Shape = tuple[int, ...]


@result
class Batch:
    """An array of laws: every leaf of `law` starts with the axes in `shape`."""

    law: Any
    shape: Shape = static()

    def broadcast(self, shape: Shape) -> "Batch":
        """The same laws, repeated to fill `shape`."""
        rank = len(self.shape)
        return self._edit(lambda a: jnp.broadcast_to(a, (*shape, *a.shape[rank:])), shape)

    def reshape(self, shape: Shape) -> "Batch":
        """The same laws, in an array of another shape."""
        rank = len(self.shape)
        return self._edit(lambda a: a.reshape(*shape, *a.shape[rank:]), shape)

    def first_axis_last(self) -> "Batch":
        """The same laws, with the first batch axis moved to the end."""
        law = jax.tree.map(lambda a: jnp.moveaxis(a, 0, len(self.shape) - 1), self.law)
        return Batch(law, (*self.shape[1:], self.shape[0]))

    def map(self, function: Callable[[Any], Any]) -> Any:
        """`function` of each law, with the batch's axes in front."""
        for _ in self.shape:
            function = jax.vmap(function)
        return function(self.law)

    def _edit(self, edit: Callable[[jax.Array], jax.Array], shape: Shape) -> "Batch":
        return self if shape == self.shape else Batch(jax.tree.map(edit, self.law), shape)


def common_shape(**shapes: Shape) -> Shape:
    """The shape that the named batch shapes broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listing = " and ".join(f"{name} has {shape}" for name, shape in shapes.items())
        raise ValueError(f"Batch shapes do not broadcast: {listing}.") from None


def map_members(function: Callable[..., Any], batches: list[Batch], *args: Any, group: int) -> Any:
    """`function(*laws, *args)` over the broadcast batches, `group` members at a time.

    `args` have the common batch shape in front. Memory does not grow with the number of groups,
    in the backward pass either.
    """
    shape = np.broadcast_shapes(*(batch.shape for batch in batches))
    count = math.prod(shape)
    if shape == ():
        return function(*(batch.law for batch in batches), *args)
    groups = max(-(-count // max(group, 1)), 1)
    layout = (groups, -(-count // groups))
    index = np.minimum(np.arange(math.prod(layout)), count - 1).reshape(layout)
    shared = {i: batch.law for i, batch in enumerate(batches) if batch.shape == ()}
    inputs = [*batches, *(Batch(arg, shape) for arg in args)]
    rows = {
        i: jax.tree.map(
            lambda a: a[index] if index.size > count else a.reshape(*layout, *a.shape[1:]),
            batch.broadcast(shape).reshape((count,)).law,
        )
        for i, batch in enumerate(inputs)
        if i not in shared
    }
    member = jax.vmap(lambda own: function(*((shared | own)[i] for i in range(len(inputs)))))
    if groups == 1:
        out = jax.tree.map(lambda a: a[None], member(jax.tree.map(lambda a: a[0], rows)))
    else:
        out = jax.lax.map(jax.checkpoint(member, prevent_cse=False), rows)
    return jax.tree.map(
        lambda a: jax.lax.collapse(a, 0, 2)[:count].reshape(*shape, *a.shape[2:]), out
    )
