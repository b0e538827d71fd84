"""Sobol points for normals and their mixtures, turned to face the difference between two laws.

Sobol points are most even in their first coordinates. So the first picks a component, from a list
sorted along the direction that best separates the laws, and the second moves along that direction
within the component. The second law takes the same points with those two coordinates reversed, so
that much of the remaining noise cancels. Reflections leave a standard normal as it is, so nothing
is biased.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxbound.distributions.blend import Blend
from jaxbound.distributions.draws import normal
from jaxbound.distributions.finite import pick
from jaxbound.distributions.forms import elliptical
from jaxbound.distributions.law import Law


class Aligned(NamedTuple):
    """K normal components in d dimensions, x = loc + factor · reflect(z), in sorted order."""

    weights: jax.Array  # K
    loc: jax.Array  # K × d
    factor: jax.Array  # K × d, or K × d × d
    mirror: jax.Array  # K × d: the unit normal of each reflection

    def place(self, choice: jax.Array, z: jax.Array) -> jax.Array:
        """A point for each uniform `choice` of a component and row `z` of standard normals."""
        size = len(self.weights)
        k = jax.vmap(pick, (None, 0))(self.weights, choice) if size > 1 else slice(None)
        mirror, factor = self.mirror.astype(z.dtype)[k], self.factor[k]
        z -= 2 * mirror * (mirror * z).sum(1, keepdims=True)
        if factor.ndim == 2:
            return self.loc[k] + factor * z
        step = z @ factor[0].T if size == 1 else (factor * z[:, None]).sum(2)
        return self.loc[k] + step


def draw_pair(pair: Sequence[Aligned], uniforms: jax.Array) -> jax.Array:
    """Each law's points in turn, from rows of d uniforms, after one more if there is a choice."""
    dims = pair[0].loc.shape[1]
    choice, z = uniforms[:, 0], normal(uniforms[:, -dims:]).astype(jnp.float32)
    mirrored = jnp.where(jnp.arange(dims) == 0, -z, z)
    return jnp.concatenate([pair[0].place(choice, z), pair[1].place(1 - choice, mirrored)])


def align(laws: Sequence[Law]) -> list[Aligned] | None:
    """The two laws in aligned form, or None unless both are made of normals."""
    first, second = (_components(law) for law in jax.lax.stop_gradient([laws[0], laws[-1]]))
    if len(laws) != 2 or first is None or second is None:
        return None
    (mean, covariance), (other_mean, other) = _moments(*first), _moments(*second)
    if covariance.ndim == other.ndim == 1:
        direction = (mean - other_mean) / (covariance + other)
    else:
        total = sum(c if c.ndim == 2 else jnp.diag(c) for c in (covariance, other))
        direction = jnp.linalg.solve(total, mean - other_mean)
    return [_facing(direction, *first), _facing(direction, *second)]


def _components(law: Law) -> tuple[jax.Array, jax.Array, jax.Array] | None:
    weights = law.weights if isinstance(law, Blend) else jnp.ones(1)
    leaf = law.stacks[0] if isinstance(law, Blend) and len(law.stacks) == 1 else law
    found = elliptical(leaf, len(weights))
    return None if found is None or found[2] is not None else (weights, *found[:2])


def _moments(weights: jax.Array, loc: jax.Array, factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean, and the covariance, or only its diagonal for diagonal components."""
    mean = weights @ loc
    if factor.ndim == 2:
        return mean, weights @ (factor**2 + (loc - mean) ** 2)
    columns = jnp.concatenate([factor, (loc - mean)[..., None]], 2)
    return mean, jnp.einsum("k,kia,kja->ij", weights, columns, columns)


def _facing(direction: jax.Array, weights: jax.Array, loc: jax.Array, factor: jax.Array) -> Aligned:
    if len(weights) > 1:
        order = jnp.argsort(loc @ direction)
        weights, loc, factor = weights[order], loc[order], factor[order]
    slope = factor * direction if factor.ndim == 2 else direction @ factor
    slope /= jnp.linalg.norm(slope, axis=1, keepdims=True)
    # Reflecting in this plane takes the first axis to the slope. With no slope, nothing changes.
    mirror = slope.at[:, 0].add(-1)
    mirror /= jnp.linalg.norm(mirror, axis=1, keepdims=True)
    return Aligned(weights, loc, factor, jnp.where(jnp.isfinite(mirror).all(1)[:, None], mirror, 0))
