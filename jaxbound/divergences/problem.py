"""What the deterministic rules are asked, and what they answer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core.gradients import graft
from jaxbound.distributions.kernels import settled
from jaxbound.distributions.law import Law


def log_densities(laws: Sequence[Law], x: jax.Array, kind: Any) -> jax.Array:
    """A row for each law. They are joined by selection: XLA vectorises no step before a stack."""
    rows = [law.log_density(x, kind) for law in laws]
    joined = settled(rows[0])[None]
    for i, row in enumerate(rows[1:], 1):
        joined = jnp.where(np.arange(len(rows))[:, None] == i, settled(row), joined)
    return graft(joined, jnp.stack(rows))


class Problem(NamedTuple):
    """Several integrals of the same few densities.

    Attributes:
        params: What the integrals are differentiated in.
        log_densities: `(params, x, kind)` -> L × N. Each row integrates to one.
        terms: `(params, logs, log_weight, x)` -> T × N, where `logs` includes the log weight.
        laws: Laws whose bumps, ends and atoms cover those of every row.
        absolute: Whether the terms are integrated in absolute value.
        unbounded: Whether the terms can outgrow the first row, and so diverge.
        breaks: Fixed points at which the terms jump.
    """

    params: Any
    log_densities: Callable[[Any, jax.Array, int], jax.Array]
    terms: Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]
    laws: Sequence[Law]
    absolute: bool = False
    unbounded: bool = False
    breaks: Any = ()

    @property
    def has_poles(self) -> bool:
        """Whether there are points at which a density or a term may jump."""
        return len(self.breaks) > 0 or any(law.traits.bounded for law in self.laws)

    def landmarks(self) -> tuple[jax.Array, jax.Array]:
        """The centres and widths of all the bumps. One that cannot be placed is at infinity."""
        marks = [law.landmarks() for law in jax.lax.stop_gradient(list(self.laws))]
        centres, widths = (jnp.concatenate(column) for column in zip(*marks, strict=True))
        centres = jnp.where(jnp.isfinite(centres), centres, jnp.inf)
        return centres, jnp.where(widths < jnp.inf, widths, 1.0)

    def hull(self) -> tuple[jax.Array, jax.Array]:
        """The least and the greatest point of any law."""
        ends = jnp.array([law.hull() for law in jax.lax.stop_gradient(list(self.laws))])
        return ends.min(), ends.max()

    def zeros(self) -> "Sums":
        """Sums of nothing, in this problem's shapes."""

        def evaluate(x: jax.Array) -> Any:
            logs = self.log_densities(self.params, x, min(self.laws[0].traits.kinds))
            return self.terms(self.params, logs, jnp.zeros(1), x), logs

        terms, logs = jax.eval_shape(evaluate, jnp.zeros((1, *self.laws[0].traits.event_shape)))
        return Sums(jnp.zeros(len(terms)), jnp.zeros(len(logs)), jnp.zeros(len(terms)))


class Sums(NamedTuple):
    """The T integrals, the mass found for each of the L densities, and the T estimated errors."""

    values: jax.Array
    masses: jax.Array
    errors: jax.Array

    def plus(self, other: "Sums") -> "Sums":
        """The sums over two disjoint sets of points."""
        return jax.tree.map(jnp.add, self, other)
