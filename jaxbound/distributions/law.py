"""A law: one distribution, with no batch axes, in the form that the algorithms need.

numpyro's classes are converted to laws once, in `convert`. A batch of laws is a law whose leaves
have extra leading axes, to be used under `vmap`. Laws run in float64, inside `in_float64`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbound.core import result, static

# A point's kind names the measure that its density is taken against. Measures of different kinds
# are mutually singular, so a law has density zero at a point of a kind that is not its own.
# Surfaces, such as the simplex, have kinds of their own.
CONTINUOUS, ATOM = 0, 1

# The log density at a point of the support where the true value overflows: tiny, but not zero.
VANISHING = -1e300
# A log density past this size has no derivative: in float32 that would lead to 0 × inf.
VAST = 1e30


class Traits(NamedTuple):
    """What is known about a law before it has numbers. The choice of method rests on this alone."""

    event_shape: tuple[int, ...]
    kinds: frozenset[int]
    uniforms: int = 0  # How many uniforms `draw` turns into a point.
    quasi: bool = True  # Whether the uniforms decide the point, so that Sobol points help.
    bounded: bool = False  # Whether some coordinate of the continuous part may have a finite end.
    moving: bool = False  # Whether such an end may depend on the parameters.
    rectangular: bool = True  # Whether those ends describe the support in full.
    kinked: bool = False  # Whether derivatives round a corner of the density.
    integers: bool = False  # Whether every point is made of integers.
    lattice: bool = False  # Whether it has mass on integers that `atoms` does not list.
    atoms: int | None = 0  # How many atoms `atoms` lists. None if they cannot be listed.
    refusal: str = ""  # Why it has no usable density, if so.


@result
class Law:
    """The interface, with the defaults of a continuous law on all of ℝⁿ."""

    traits: Traits = static()

    def log_density(self, x: jax.Array, kind: Any) -> jax.Array:
        """At each row of `x`: -inf outside the support, and never a NaN gradient.

        `kind` is one integer for all points, or an array shaped like `x`.
        """
        raise NotImplementedError

    def draw(self, uniforms: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One point and its kind, from `traits.uniforms` numbers in (0, 1) and a key."""
        raise NotImplementedError

    def valid(self) -> jax.Array:
        """Whether the parameters are in range."""
        raise NotImplementedError

    def hull(self) -> tuple[jax.Array, jax.Array]:
        """The least and the greatest value of each coordinate."""
        end = jnp.full(self.traits.event_shape, jnp.inf)
        return -end, end

    def edges(self) -> tuple[jax.Array, jax.Array]:
        """Rows of lower and of upper ends, where a continuous density may jump or blow up."""
        low, high = self.hull()
        rows = int(self.traits.bounded)
        return low[None][:rows], high[None][:rows]

    def landmarks(self) -> tuple[jax.Array, jax.Array]:
        """For a scalar law, the centres and widths of its bumps, apart from listed atoms."""
        return jnp.zeros(0), jnp.zeros(0)

    def atoms(self) -> tuple[jax.Array, jax.Array]:
        """The `traits.atoms` listed points, which may repeat, and the mass of each entry."""
        return jnp.zeros((0, *self.traits.event_shape)), jnp.zeros(0)

    def cdf(self, x: jax.Array) -> jax.Array:
        """The distribution function of a scalar law, where it has a closed form."""
        points, masses = self.atoms()
        if self.traits.kinds != {ATOM} or not self.traits.atoms:
            raise NotImplementedError(f"{type(self).__name__} has no closed-form CDF.")
        return (points <= x[:, None]) @ masses

    def _tagged(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A point of a law that has one kind, with that kind."""
        (kind,) = self.traits.kinds
        return jnp.asarray(x, float), jnp.full(self.traits.event_shape, kind, jnp.int8)

    def _of_kind(self, kind: Any, log_density: jax.Array) -> jax.Array:
        """`log_density` at the points that are of this law's one kind, and -inf at the others."""
        (own,) = self.traits.kinds
        if isinstance(kind, int):
            return log_density if kind == own else jnp.full_like(log_density, -jnp.inf)
        return jnp.where(all_of_row(kind == own), log_density, -jnp.inf)


def kind_argument(laws: Sequence[Law], kinds: jax.Array) -> Any:
    """The points' kinds, as one integer where the laws allow only one."""
    allowed = frozenset().union(*(law.traits.kinds for law in laws))
    return min(allowed) if len(allowed) == 1 else kinds


def all_of_row(condition: jax.Array) -> jax.Array:
    """Whether `condition` holds throughout each entry of the leading axis."""
    return condition.all(axis=tuple(range(1, condition.ndim)))


def each(law: Law, method: str) -> Any:
    """Calls a method with no arguments on every law of a stack."""
    return jax.vmap(lambda one: getattr(one, method)())(law)


def take(stack: Any, index: Any) -> Any:
    """The laws at `index` along a stack's leading axis."""
    return jax.tree.map(lambda leaf: leaf[index], stack)
