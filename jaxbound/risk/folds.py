"""Random folds that keep groups of rows together."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import is_concrete
from jaxbound.optimize.columns import check_present
from jaxbound.optimize.rows import shuffled


class Groups(NamedTuple):
    """Each row's group, the rows in order of group, and each group's size."""

    of_row: Any
    members: Any
    sizes: Any


def read_groups(name: str, labels: Any, n: int) -> Groups | None:
    """Group labels of any kind as `Groups`, numbered by first appearance."""
    if labels is None:
        return None
    if not is_concrete(labels):
        raise ValueError(f"{name} fixes array shapes, so it cannot be traced: close over it.")
    values = np.asarray(labels, object)
    if values.shape != (n,):
        raise ValueError(f"{name} needs one label for each of {n:,} rows, but has {values.shape}.")
    check_present(name, values)
    numbers: dict[Any, int] = {}
    of_row = np.array([numbers.setdefault(label, len(numbers)) for label in values.tolist()])
    return Groups(of_row, np.argsort(of_row, kind="stable"), np.bincount(of_row))


class Split(NamedTuple):
    """One sample's random split, in which a group counts as one unit.

    Attributes:
        place: The place of each row's group in a random order of the groups.
        size: The number of groups.
        held_out: One random row from each group in the second half of that order.
    """

    place: jax.Array
    size: int
    held_out: jax.Array

    @property
    def training(self) -> jax.Array:
        """The rows of the groups in the first half."""
        return self.place < self.size // 2

    def mean_variance(self, values: jax.Array, used: jax.Array) -> jax.Array:
        """The variance of the mean of `values` over the rows `used`, allowing for groups."""
        centred = jnp.where(used, values - jnp.mean(values, where=used), 0)
        totals = jax.ops.segment_sum(centred, self.place, self.size)
        groups = jnp.sum(jax.ops.segment_sum(used.astype(int), self.place, self.size) > 0)
        return jnp.sum((totals / jnp.sum(used)) ** 2) * groups / (groups - 1)


def split(key: jax.Array, n: int, groups: Groups | None) -> Split:
    """Splits n rows at random. Without `groups`, each row is a group of its own."""
    order_key, member_key = jax.random.split(key)
    count = n if groups is None else len(groups.sizes)
    order = shuffled(order_key, count)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(count, dtype=order.dtype))
    if groups is None:
        return Split(place, count, order[count // 2 :])
    member = (
        jnp.cumsum(groups.sizes) - 1 - jax.random.randint(member_key, (count,), 0, groups.sizes)
    )
    return Split(place[groups.of_row], count, groups.members[member[order[count // 2 :]]])
