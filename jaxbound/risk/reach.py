"""The part of the target that the source does not reach, where the loss could be anything."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core.jaxlib_faults import unfused
from jaxbound.optimize.logistic import dot
from jaxbound.risk.folds import Groups
from jaxbound.risk.inputs import Rows

_BINS = 2048
_BALLS, _BALLS_AT_ONCE = 256, 16
_MOST_ROTATED = 256  # Columns. Finding principal axes costs their cube.
_THIN = 0.01  # An axis with less spread than this, in standardised columns, may be only rounding.


def outside_support(
    source_x: jax.Array,
    target_x: jax.Array,
    target_weights: jax.Array,
    groups: tuple[Groups | None, Groups | None],
) -> jax.Array:
    """Which target rows lie in a gap that holds no source row.

    By chance a gap hardly ever holds 20/n of the source. It counts if the target rows in it,
    divided by their weights, say that it holds more. So a thin tail that the weights explain does
    not count. Gaps are sought along each column, along the source's principal axes, and in balls.
    """
    source_x, target_x, target_weights = jax.lax.stop_gradient((source_x, target_x, target_weights))
    n, m = (
        len(x) if grouped is None else len(grouped.sizes)
        for x, grouped in zip((source_x, target_x), groups, strict=True)
    )
    # Dependent rows crowd together anyway, so a whole group counts as one row.
    sizes = 1 if groups[1] is None else groups[1].sizes[groups[1].of_row]
    counts = 1 / (jnp.maximum(target_weights, 1) * sizes * (20 * m / n + 10))
    if not 1 < source_x.shape[1] <= _MOST_ROTATED:
        return _along_columns(source_x, target_x, counts)
    rotated = _whitened(source_x, target_x)
    source, target = jnp.hstack([source_x, rotated[0]]), jnp.hstack([target_x, rotated[1]])
    return _along_columns(source, target, counts) | _in_balls(*rotated, counts)


def _along_columns(source_x: jax.Array, target_x: jax.Array, counts: jax.Array) -> jax.Array:
    """The target rows in an interval of one column whose `counts` add up to more than 1."""

    def add(found: jax.Array, column: jax.Array) -> tuple[jax.Array, None]:
        source, target = source_x[:, column], target_x[:, column]
        low, high = jnp.min(source), jnp.max(source)

        def bins(values: jax.Array) -> jax.Array:
            place = (values - low) / jnp.where(high > low, high - low, 1)
            inner = jnp.clip(place * _BINS, 1, _BINS - 2).astype(jnp.int32)
            return jnp.where(values < low, 0, jnp.where(values > high, _BINS - 1, inner))

        filled = jnp.zeros(_BINS, bool).at[bins(source)].set(True)
        gap, in_gap = jnp.cumsum(filled)[bins(target)], ~filled[bins(target)]
        crowds = jax.ops.segment_sum(in_gap * counts, gap, _BINS)
        return found | (in_gap & (crowds[gap] > 1)), None

    return jax.lax.scan(add, jnp.zeros(len(counts), bool), jnp.arange(source_x.shape[1]))[0]


def _whitened(source_x: jax.Array, target_x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both samples along the source's principal axes, in about its standard deviations."""
    centre, spread = source_x.mean(0), jnp.maximum(source_x.std(0), target_x.std(0))
    source, target = ((x - centre) / jnp.where(spread > 0, spread, 1) for x in (source_x, target_x))
    variances, axes = jnp.linalg.eigh(dot(source.T, source) / len(source))
    # Where the source's columns are collinear, as a category's indicators are, an axis holds only
    # its rounding errors. Those are set to zero, and a target that leaves the plane still shows.
    noise = _THIN * (variances < _THIN**2)
    unit = jnp.sqrt(jnp.maximum(variances, _THIN**2))
    source, target = (unfused(dot(x, axes)) for x in (source, target))
    source, target = ((x - jnp.clip(x, -noise, noise)) / unit for x in (source, target))
    return source, target


def _in_balls(source_x: jax.Array, target_x: jax.Array, counts: jax.Array) -> jax.Array:
    """Likewise for balls, which reach from some of the target rows to the nearest source row."""
    rows = np.linspace(0, len(target_x) - 1, _BALLS).astype(np.int32).reshape(-1, _BALLS_AT_ONCE)
    norms = [unfused((x * x).sum(1)) for x in (source_x, target_x)]

    def add(found: jax.Array, rows: jax.Array) -> tuple[jax.Array, None]:
        to_source, to_target = (
            norms[1][rows, None] + norm - 2 * unfused(dot(target_x[rows], x.T))
            for x, norm in zip((source_x, target_x), norms, strict=True)
        )
        # The slack keeps out target rows that tie with a source row, whatever the rounding.
        slack = 1e-5 * (1 + norms[1][rows, None] + norms[1])
        inside = to_target < to_source.min(1, keepdims=True) - slack
        crowded = jnp.where(inside, counts, 0).sum(1, keepdims=True) > 1
        return found | (inside & crowded).any(0), None

    return jax.lax.scan(add, jnp.zeros(len(counts), bool), jnp.asarray(rows))[0]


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
