"""The bijections of the simplex, with the digits of coordinates that are far under one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import SimplexToOrderedTransform, StickBreakingTransform


class _StickBreaking(StickBreakingTransform):
    """numpyro takes the rest of the stick as a difference from one, which loses it below 1e-16."""

    def __call__(self, x: Any) -> Any:
        odds = x - _offsets(x.shape[-1])
        zero = jnp.zeros_like(x[..., :1])
        rest = jnp.concatenate([zero, jnp.cumsum(jax.nn.log_sigmoid(-odds), -1)], -1)
        return jnp.exp(rest + jnp.concatenate([jax.nn.log_sigmoid(odds), zero], -1))

    def _inverse(self, y: Any) -> Any:
        return jnp.log(y[..., :-1]) - _log_rest(y) + _offsets(y.shape[-1] - 1)


def _log_rest(x: Any) -> jax.Array:
    """The log of the sum of the coordinates after each but the last."""
    return jnp.log(jax.lax.cumsum(x[..., 1:], x.ndim - 1, reverse=True))


def _offsets(size: int) -> np.ndarray:
    """They send the origin to the centre of the simplex."""
    return np.log(np.arange(size, 0, -1))


class _ToOrdered(SimplexToOrderedTransform):
    """numpyro subtracts sigmoids that are both near one."""

    def __call__(self, x: Any) -> Any:
        odds = jnp.log(jnp.cumsum(x[..., :-1], -1)) - _log_rest(x)
        return odds + jnp.expand_dims(self.anchor_point, -1)

    def _inverse(self, y: Any) -> Any:
        y = y - jnp.expand_dims(self.anchor_point, -1)
        below, above = jax.nn.sigmoid(y), jax.nn.sigmoid(-y)
        inner = below[..., 1:] * above[..., :-1] * -jnp.expm1(-jnp.diff(y))
        return jnp.concatenate([below[..., :1], inner, above[..., -1:]], -1)


def accurate(transform: Any) -> Any:
    """`transform`, or ours in place of numpyro's, in either direction."""
    if type(transform) is StickBreakingTransform:
        return _StickBreaking()
    if type(transform) is SimplexToOrderedTransform:
        return _ToOrdered(transform.anchor_point)
    inverse = vars(transform).get("_inv")
    ours = type(inverse) in (StickBreakingTransform, SimplexToOrderedTransform)
    return accurate(inverse).inv if ours else transform
