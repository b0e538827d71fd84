"""Looks at KL's integrand where draws never go: just outside q's hull, and far out along rays."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import AffineTransform, LowerCholeskyAffine

from jaxbound.distributions.boxes import unbox
from jaxbound.distributions.law import ATOM, CONTINUOUS, VANISHING, VAST, Law, kind_argument
from jaxbound.distributions.wrappers import images_in

_SCALES = np.array([1e6, 1e8, 1e10])
_UNSEEN = -8  # The log of a mass that draws seldom meet.
_LEVEL = 0.02  # A log that changes by less than this, from one scale to the next, is level.


def probe(p: Law, q: Law, x: jax.Array, kinds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether KL(p‖q) is infinite, and roughly the second moment of its terms that lies far out.

    `x` and `kinds` are a few draws from p.
    """
    (p_low, p_high), (q_low, q_high) = p.hull(), q.hull()
    step = jnp.where(kinds == ATOM, 1, 1e-9 * (1 + jnp.abs(x)))
    below = jnp.where(p_low < q_low, q_low - step, x)
    above = jnp.where(p_high > q_high, q_high + step, x)
    # Half of the rays follow one coordinate, where the tails of a product are heaviest.
    centre, size, ray = jnp.roll(x, 1, 0), math.prod(x.shape[1:]), np.arange(len(x))[:, None]
    moves = (np.arange(size) == ray % size) | (ray >= len(x) // 2)
    rays = [jnp.where(moves.reshape(x.shape), centre + s * (x - centre), x) for s in _SCALES]
    points = jnp.concatenate([x, below, above, *rays])
    kind = kind_argument([p, q], jnp.concatenate([kinds] * 6))
    a, b = (law.log_density(points, kind).reshape(6, -1) for law in (p, q))
    outside = (b == -jnp.inf) & (a > VANISHING / 2)
    if p.traits.kinds != {CONTINUOUS}:
        return outside[:3].any(), jnp.zeros(())
    # Only rays can leave a support that its hull does not describe.
    outside = outside[:3] if q.traits.rectangular else outside

    # The logs of p's mass and of the integrand, for each e-fold of distance.
    mass, log_ratio = a[3:] - a[0] + np.log(_SCALES)[:, None] * moves.sum(1), a[3:] - b[3:]
    unseen = (mass < _UNSEEN) & (a[3:] > VANISHING / 2) & (b[3:] > -jnp.inf) & (log_ratio > 0)
    integrand = mass + jnp.log(log_ratio)
    first, second = jnp.diff(integrand, axis=0)
    persists = (second > -_LEVEL) & (second - first > -_LEVEL) & (log_ratio[-1] > 1e4)
    # Where log q overflows, the integrand is at least what we see, unless it may be only a curved
    # transform's inverse that did. Then we doubt a tail of p that falls no faster than a power.
    known = unseen & (b[3:] > VANISHING / 2) if is_curved(q) else unseen
    unseen = known | (unseen & (jnp.diff(mass, 2, axis=0) > -_LEVEL))
    diverges = (persists & known[-1]) | (known & (integrand > math.log(VAST))).any(0)
    diverges &= mass[-1] < mass[0]
    squares = jnp.where(unseen, mass + 2 * jnp.log(log_ratio), -jnp.inf)
    return outside.any() | diverges.any(), jnp.exp(squares.max())


def is_curved(law: Law) -> bool:
    """Whether `law` has a transform that is not affine."""
    return any(
        not isinstance(unbox(image.bijection), AffineTransform | LowerCholeskyAffine)
        or is_curved(image.base)
        for image in images_in(law)
    )
