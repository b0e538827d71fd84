"""The part of the target that the source does not reach, where the loss could be anything."""

import jax
import jax.numpy as jnp

from jaxbound.risk.inputs import Rows

_BINS = 2048


def outside_support(
    source_x: jax.Array, target_x: jax.Array, target_weights: jax.Array
) -> jax.Array:
    """Which target rows have a value beyond the source's range, or in a gap in it.

    By chance a gap hardly ever holds 20/n of the source. It counts if the target rows in it,
    divided by their weights, say that it holds more. So a thin tail that the weights explain does
    not count. Columns are taken one at a time, and a gap in a combination of them is not seen.
    """
    source_x, target_x, target_weights = jax.lax.stop_gradient((source_x, target_x, target_weights))
    n, m = len(source_x), len(target_x)

    def add(found: jax.Array, column: jax.Array) -> tuple[jax.Array, None]:
        source, target = source_x[:, column], target_x[:, column]
        low, high = jnp.min(source), jnp.max(source)

        def bins(values: jax.Array) -> jax.Array:
            place = (values - low) / jnp.where(high > low, high - low, 1)
            inner = jnp.clip(place * _BINS, 1, _BINS - 2).astype(jnp.int32)
            return jnp.where(values < low, 0, jnp.where(values > high, _BINS - 1, inner))

        filled = jnp.zeros(_BINS, bool).at[bins(source)].set(True)
        gap, in_gap = jnp.cumsum(filled)[bins(target)], ~filled[bins(target)]
        crowds = jax.ops.segment_sum(in_gap / jnp.maximum(target_weights, 1), gap, _BINS)
        return found | (in_gap & (crowds[gap] > 20 * m / n + 10)), None

    return jax.lax.scan(add, jnp.zeros(m, bool), jnp.arange(source_x.shape[1]))[0]


def unreached_rows(rows: Rows, outside: jax.Array | bool = False) -> jax.Array:
    """The target rows that are `outside`, or whose weight exceeds every source row's."""
    return outside | (rows.target_weights > jnp.max(rows.weights))


def allowances(rows: Rows, unreached: jax.Array, errors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How far the risk falls, and rises, if the loss is 0, and 1, wherever the source has no rows.

    That is on the `unreached` rows, and on any further mass that the weights plainly fail to
    account for: they average 1 only if the source covers the target. Each mean is allowed
    `errors` standard errors.
    """

    def at_most(values: jax.Array) -> jax.Array:
        return jnp.mean(values) + errors * jnp.sqrt((jnp.var(values) + 1e-20) / len(values))

    further = jnp.maximum(1 - at_most(rows.weights) - jnp.mean(unreached, dtype=float), 0)
    predicted = rows.target_predictions
    return further + at_most(unreached * predicted), further + at_most(unreached * (1 - predicted))
