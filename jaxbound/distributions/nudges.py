"""Changes to a law that are smaller than its parameters' rounding, and settle a case on a border.

Each keeps the derivatives.
"""

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions.transforms import AffineTransform

from jaxbound.core.gradients import graft, partial_jvp
from jaxbound.core.staging import flatten
from jaxbound.distributions.blend import Blend
from jaxbound.distributions.boxes import box
from jaxbound.distributions.draws import builtin_name
from jaxbound.distributions.family import Family
from jaxbound.distributions.finite import Table
from jaxbound.distributions.law import ATOM, CONTINUOUS, Law
from jaxbound.distributions.wrappers import Image, images_in

_LEAST = 1e-30
# The parameter that rules some outcomes out at its ends, and its greatest value that does not.
_CHANCES = {
    "BinomialProbs": ("probs", 1 - 2.0**-53),
    "GeometricProbs": ("probs", 1 - 2.0**-53),
    "HurdleProbs": ("gate", 1 - 2.0**-53),
    "MultinomialProbs": ("probs", 1.0),
    "Poisson": ("rate", jnp.inf),
}


def with_every_outcome(law: Any) -> Any:
    """`law`, with a trace of mass on each outcome that a weight, rate or chance rules out.

    The mass of such an outcome has a derivative, which a log density of -inf cannot carry.
    """
    if law.traits.kinds != {ATOM}:
        return law

    def nudge(part: Any) -> Any:
        if isinstance(part, Blend):
            stacks = tuple(map(with_every_outcome, part.stacks))
            return dataclasses.replace(part, stacks=stacks, weights=_off_ends(part.weights))
        if isinstance(part, Table):
            traces = jnp.log(_off_ends(part.probs))
            logs = jnp.where(part.log_probs == -jnp.inf, traces, part.log_probs)
            return dataclasses.replace(part, log_probs=logs)
        if isinstance(part, Family) and builtin_name(part.dist) in _CHANCES:
            d = copy.copy(part.dist)
            name, most = _CHANCES[builtin_name(d)]
            setattr(d, name, _off_ends(1.0 * getattr(d, name), most))
            return dataclasses.replace(part, member=box(d))
        return part

    return jax.tree.map(nudge, law, is_leaf=lambda part: isinstance(part, Blend | Table | Family))


def _off_ends(value: jax.Array, most: float = 1.0) -> jax.Array:
    return graft(jnp.where(value == 0, _LEAST, jnp.minimum(value, most)), value)


def within(p: Law, q: Law, rounding: float) -> Law:
    """`p`, pulled just inside each end of q's support that it passes by no more than rounding.

    The ends of a transformed law are computed: exp(log 10) is not 10, which would make KL infinite.
    `rounding` is the relative error of the parameters.
    """
    plain = all(law.traits.kinds == {CONTINUOUS} and law.traits.rectangular for law in (p, q))
    computed = any(image.traits.moving for image in images_in([p, q]))
    if not (plain and p.traits.bounded and q.traits.bounded and computed):
        return p
    fixed, other = jax.lax.stop_gradient((p, q))
    own, own_slack = _with_slack(fixed, "hull")
    ends, slack = _with_slack(other, "edges")
    slack = 2 * rounding * (own_slack[:, None] + slack)
    # Far from zero, rounding is as wide as the law, and a gap of that size is a real one.
    width = own[1] - own[0] if p.traits.event_shape else fixed.landmarks()[1].max()
    slack = jnp.minimum(slack, 1e-3 * jnp.where(width < jnp.inf, width, 0))
    inward = jnp.array([1.0, -1.0]).reshape(2, *[1] * (own.ndim - 1))
    excess = inward[:, None] * (ends - own[:, None])
    steps = inward * jnp.where((excess > 0) & (excess <= slack), excess + 1e-6 * slack, 0).max(1)
    stretch = (steps[1] - steps[0]) / (own[1] - own[0])
    # Work from the end nearer to zero, which has the most digits to lose.
    lower = jnp.abs(own[0]) <= jnp.abs(own[1])
    end, step = (jnp.where(lower, pair[0], pair[1]) for pair in (own, steps))
    pull = AffineTransform(step - stretch * jnp.where(stretch == 0, 0, end), 1 + stretch)
    return Image.of(p, box(pull), p.traits.event_shape, elementwise=True)


def _with_slack(law: Law, method: str) -> tuple[jax.Array, jax.Array]:
    """The law's ends, and Σ |θ ∂end/∂θ| over the parameters, which scales their rounding error."""
    leaves, tree = flatten(law)

    def ends(*leaves: Any) -> jax.Array:
        return jnp.stack(getattr(tree.unflatten(leaves), method)())

    def shift(i: int) -> jax.Array:
        only = tuple(leaf if j == i else None for j, leaf in enumerate(leaves))
        return jnp.abs(partial_jvp(ends, tuple(leaves), only)[1])

    floats = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    found = ends(*leaves)
    return found, sum(map(shift, floats), jnp.zeros_like(found))
