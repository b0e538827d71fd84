"""Sobol points for normals and their mixtures, turned to face the difference between two laws.

Sobol points are most even in their first coordinates. So the first picks a component, from a list
sorted along the direction that best separates the laws, and the second moves along that direction
within the component. The second law takes the same points with those two coordinates reversed, so
that much of the remaining noise cancels. Reflections leave a standard normal as it is, so nothing
is biased.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import erf

from jaxbound.distributions.blend import Normals, as_normals, made_of_normals
from jaxbound.distributions.draws import normal
from jaxbound.distributions.finite import pick
from jaxbound.distributions.kernels import settled
from jaxbound.distributions.law import Law
from jaxbound.divergences.ordering import rough_order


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
    # XLA vectorises the quantiles only in a loop of their own, over one flat array.
    z = settled(normal(uniforms.ravel()).astype(jnp.float32)).reshape(uniforms.shape)
    choice, z = uniforms[:, 0], z[:, -dims:]
    mirrored = jnp.where(jnp.arange(dims) == 0, -z, z)
    return jnp.concatenate([pair[0].place(choice, z), pair[1].place(1 - choice, mirrored)])


def align(laws: Sequence[Law]) -> list[Aligned] | None:
    """The two laws in aligned form, or None unless both are made of normals."""
    if (pair := _pair(jax.lax.stop_gradient(list(laws)))) is None:
        return None
    direction, _ = _plane(pair)
    return [_facing(direction, *components) for components in pair]


def half_space(laws: Sequence[Law]) -> tuple[Callable[[jax.Array], jax.Array], jax.Array] | None:
    """The side s(x) = ±1 of a fixed plane between two laws made of normals, and ½∫ (p - q) s."""
    if (pair := _pair(laws)) is None:
        return None
    direction, middle = _plane(jax.lax.stop_gradient(pair))

    def side(x: jax.Array) -> jax.Array:
        return jnp.sign((x.reshape(len(x), -1) - middle) @ direction)

    def mean_side(weights: jax.Array, loc: jax.Array, factor: jax.Array) -> jax.Array:
        variance = (_slope(direction, factor) ** 2).sum(1)
        return weights @ erf((loc - middle) @ direction / jnp.sqrt(2 * variance + 1e-200))

    return side, (mean_side(*pair[0]) - mean_side(*pair[1])) / 2


def _pair(laws: Sequence[Law]) -> list[Normals] | None:
    return (
        list(map(as_normals, laws)) if len(laws) == 2 and all(map(made_of_normals, laws)) else None
    )


def _plane(pair: Sequence[Normals]) -> tuple[jax.Array, jax.Array]:
    """Fisher's discriminant: a normal that points to the first law, and a point on the plane."""
    (mean, covariance), (other_mean, other) = (_moments(*components) for components in pair)
    if covariance.ndim == other.ndim == 1:
        direction = (mean - other_mean) / (covariance + other)
    else:
        total = sum(c if c.ndim == 2 else jnp.diag(c) for c in (covariance, other))
        direction = jnp.linalg.solve(total, mean - other_mean)
    return jnp.where(jnp.isfinite(direction), direction, 0), (mean + other_mean) / 2


def _slope(direction: jax.Array, factor: jax.Array) -> jax.Array:
    """The gradient of direction · x in each component's standard normals."""
    return factor * direction if factor.ndim == 2 else direction @ factor


def _moments(weights: jax.Array, loc: jax.Array, factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean, and the covariance, or only its diagonal for diagonal components."""
    mean = weights @ loc
    if factor.ndim == 2:
        return mean, weights @ (factor**2 + (loc - mean) ** 2)
    columns = jnp.concatenate([factor, (loc - mean)[..., None]], 2)
    return mean, jnp.einsum("k,kia,kja->ij", weights, columns, columns)


def _facing(direction: jax.Array, weights: jax.Array, loc: jax.Array, factor: jax.Array) -> Aligned:
    if len(weights) > 1:
        order = rough_order(loc @ direction)
        weights, loc, factor = weights[order], loc[order], factor[order]
    slope = _slope(direction, factor)
    slope /= jnp.linalg.norm(slope, axis=1, keepdims=True)
    # Reflecting in this plane takes the first axis to the slope. With no slope, nothing changes.
    mirror = slope.at[:, 0].add(-1)
    mirror /= jnp.linalg.norm(mirror, axis=1, keepdims=True)
    return Aligned(weights, loc, factor, jnp.where(jnp.isfinite(mirror).all(1)[:, None], mirror, 0))
