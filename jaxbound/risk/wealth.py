"""A lower confidence bound on a mean, from a mixture of fixed bets.

For independent values v ≥ 0 with mean μ, and a stake γ fixed beforehand, the wealth
∏ (1 + γ vᵢ) / (1 + γ μ) has expectation 1. So has an average of such wealths over several stakes,
and by Markov's inequality it reaches 1/δ with probability at most δ. The bound is the μ at which
it does. The data enter through one sum for each stake, so row order is irrelevant and the search
for μ never touches the rows. After Waudby-Smith and Ramdas, "Estimating means of bounded random
variables by betting".
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Each bet is the best one for values of some standard deviation, and gets a share of the capital.
# The shares favour the spread of weighted losses in [0, 1]; any shares give a valid bound.
_SPREADS = (0.012, 0.05, 0.14, 0.3, 0.56, 1.1, 2.6, 8.0)
_SHARES = (0.03, 0.05, 0.09, 0.17, 0.38, 0.2, 0.06, 0.02)
BETS = len(_SPREADS)
_LARGEST_RETURN = 1e4


def stakes(n: int, delta: Any) -> jax.Array:
    """The stake γ of each bet, which depends on the data only through their number."""
    return jnp.sqrt(2 * (0.5 - jnp.log(delta)) / n) / jnp.array(_SPREADS)


def each_bet(play: Callable[[jax.Array], Any], stake: jax.Array) -> Any:
    """`play` at every stake, holding the rows of one bet at a time, also for the gradient."""
    return jax.lax.map(jax.checkpoint(play), stake)


def _growth(stake: jax.Array, values: jax.Array) -> jax.Array:
    """The mean of log(1 + γv), at one logarithm for every eight rows.

    Returns compound as a + b + ab, which keeps the digits of small ones. They are capped so that
    this cannot overflow, which only lowers the wealth.
    """
    parts = jnp.pad(values, (0, -len(values) % 8)).reshape(8, -1)
    returns = (jnp.minimum(stake * part, _LARGEST_RETURN) for part in parts)
    return jnp.sum(jnp.log1p(functools.reduce(lambda a, b: a + b + a * b, returns))) / len(values)


def break_even(anchor: jax.Array, slope: jax.Array, delta: Any) -> jax.Array:
    """The μ at which bets of log wealth `slope * (anchor − μ)` are together worth 1/δ.

    The log of the total is convex and falls with μ. So Newton's method, started where the best
    bet alone is enough, rises to the root and never passes it: every iterate is a valid bound.
    """
    alone = anchor + (np.log(_SHARES).astype(anchor.dtype) + jnp.log(delta)) / slope
    start = jax.lax.stop_gradient(jnp.max(alone))
    lag = alone - start

    def newton(rise: jax.Array, _: None) -> tuple[jax.Array, None]:
        wealth = jnp.exp(slope * (lag - rise))  # In units of 1/δ.
        total = jnp.sum(wealth)
        return rise + jnp.log(total) * total / jnp.sum(slope * wealth), None

    return start + jax.lax.scan(newton, jnp.zeros_like(start), length=8)[0]


def mean_lower_bound(values: jax.Array, delta: Any) -> jax.Array:
    """A bound that exceeds the mean of non-negative `values` with probability at most `delta`.

    The values need no upper limit. The bound is differentiable, and may be negative.
    """
    n = len(values)
    stake = stakes(n, delta)
    growth = each_bet(lambda stake: _growth(stake, values), stake)
    # log(1 + γμ) lies below each of its tangents, and a tangent near the root loses almost nothing.
    near = jnp.maximum(jnp.max(jnp.expm1(growth + jnp.log(delta) / n) / stake), 0)
    tangent = stake / (1 + stake * near)
    return break_even(near + (growth - jnp.log1p(stake * near)) / tangent, n * tangent, delta)
