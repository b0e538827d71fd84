"""The first panels of the adaptive rule on the real line.

Anchors are the laws' bumps and the ends of their supports, which we call poles. Each anchor owns a
cell on either side, with a coordinate t that is logarithmic in the distance from it:

    x = anchor + scale (eᵗ - 1) beside a bump,        x = anchor + scale eᵗ beside a pole.

Power-law tails and singular ends are then smooth in t, and a spike is resolved wherever it lies.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.divergences.ordering import rough_order
from jaxbound.divergences.problem import Problem

# Where a cell is first cut, in t, counted from one local width away from the anchor. Tails are
# followed for e¹¹⁵ ≈ 1e50 widths.
_LADDER = np.array([-14, -5, -1.8, 0, 0.62, 1.15, 1.65, 2.4, 4.5, 12, 40, 115])
_SHORT_LADDER = np.array([0, 1, 2, 4.5, 115])  # For a budget of under 32 panels.
_CAP = -2e4  # A pole's first panel runs from here to t = 0, nearer than floats can resolve.
_SPACING = 2.5  # Among many bumps, one anchor serves this many local widths.


class Cells(NamedTuple):
    """One entry for each side of each anchor. `ends` counts the first panels up to each cell."""

    anchor: jax.Array
    scale: jax.Array  # Negative on the left.
    pole: jax.Array
    base: jax.Array  # The t of one local width.
    reach: jax.Array  # The greatest t.
    skipped: jax.Array  # The rungs of the ladder that lie below the cell.
    ends: jax.Array
    ladder: jax.Array

    def panels(self, index: jax.Array) -> jax.Array:
        """The first panels with these numbers, as rows of (cell, least t, greatest t)."""
        cell = jnp.minimum((index[:, None] >= self.ends).sum(1, jnp.int32), len(self.ends) - 1)
        rung = index - jnp.where(cell > 0, self.ends[cell - 1], 0) - self.pole[cell]

        def cut(rung: jax.Array) -> jax.Array:
            step = jnp.clip(self.skipped[cell] + rung - 1, 0, len(self.ladder) - 1)
            inner = self.base[cell] + self.ladder[step]
            return jnp.where(rung < 0, _CAP, jnp.where(rung == 0, 0, inner))

        high = jnp.where(index == self.ends[cell] - 1, self.reach[cell], cut(rung + 1))
        return jnp.stack([cell, cut(rung), high], 1)

    def is_tail(self, cell: jax.Array, t: jax.Array) -> jax.Array:
        """Whether `t` is as far out as any tail is followed."""
        return t >= self.base[cell] + _LADDER[-1]


def anchors(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """The places and widths of the bumps and the poles. A pole's width is infinite."""
    centres, widths = problem.landmarks()
    edges = [end for law in jax.lax.stop_gradient(list(problem.laws)) for end in law.edges()]
    poles = jnp.concatenate([*edges, jnp.asarray(problem.breaks, float)])
    widths = jnp.maximum(widths, jnp.maximum(1e-13 * jnp.abs(centres), 1e-90))
    places = jnp.concatenate([centres, jnp.where(jnp.isfinite(poles), poles, jnp.inf)])
    return places, jnp.concatenate([widths, jnp.full(len(poles), jnp.inf)])


def cells(problem: Problem, places: jax.Array, widths: jax.Array, most_panels: int) -> Cells:
    """Cells that tile the line between the least and the greatest point of any law."""
    order = rough_order(places)  # The bits that it ignores are finer than any cell.
    places, widths = places[order], widths[order]
    present = places < jnp.inf
    pole = (widths == jnp.inf) & present & problem.has_poles
    places = jnp.where(present, places, jnp.where(present, places, -jnp.inf).max())
    widths = _local_widths(places, jnp.where(present, widths, jnp.inf))
    kept = present & _needed(places, widths, most_panels)
    if problem.has_poles:  # A pole's cells resolve the bumps beside it.
        before, after = _neighbours(places, pole)
        kept = pole | (kept & (jnp.minimum(places - before, after - places) > widths / 4))

    before, after = _neighbours(places, kept)
    low, high = problem.hull()
    # Cells meet off the midpoint, where a symmetric pair of densities would cross.
    room = jnp.stack([0.53 * (places - before), 0.47 * (after - places)], 1)
    alive = kept[:, None] & jnp.stack([places > low, places < high], 1)

    # Nearer to a pole than this, x rounds too coarsely. A moving pole needs more digits, since
    # derivatives in x and in the pole cancel there.
    if any(law.traits.moving for law in problem.laws):
        floor = 2.0**-30 * jnp.maximum(1e-3 * jnp.abs(places), widths)
    else:
        floor = jnp.maximum(2.0**-42 * jnp.abs(places), 1e-100)
    scale = jnp.where(pole, floor, widths)[:, None]
    base = jnp.where(pole, jnp.log(widths / floor), 0)[:, None]
    reach = jnp.minimum(jnp.log(room / scale + ~pole[:, None]), base + _LADDER[-1])
    alive &= reach > jnp.where(pole, 3, 0)[:, None]

    ladder = _LADDER if most_panels >= 32 else _SHORT_LADDER
    rungs = base[..., None] + ladder
    skipped = (rungs <= 0).sum(-1)
    cuts = ((rungs > 0) & (rungs < reach[..., None] - 0.4)).sum(-1)
    counts = jnp.where(alive, 1 + cuts + pole[:, None], 0)
    columns = (places[:, None], scale * np.array([-1, 1]), pole[:, None], base, reach, skipped)
    flat = [jnp.broadcast_to(column, reach.shape).ravel() for column in columns]
    return Cells._make([*flat, jnp.cumsum(counts.ravel(), dtype=jnp.int32), jnp.asarray(ladder)])


def _local_widths(places: jax.Array, widths: jax.Array) -> jax.Array:
    """minⱼ (widthⱼ + |place - placeⱼ|): a narrow bump sets the scale for all that is near it."""
    left = _shifted(jax.lax.cummin(widths - places), 1, jnp.inf) + places
    right = _shifted(jax.lax.cummin(widths + places, reverse=True), -1, jnp.inf) - places
    return jnp.minimum(widths, jnp.maximum(jnp.minimum(left, right), widths.min()))


def _needed(places: jax.Array, widths: jax.Array, most_panels: int) -> jax.Array:
    """Drops the bumps that the cells of a near neighbour will resolve."""
    steps = jnp.diff(places) / jnp.minimum(widths[1:], widths[:-1])
    if len(places) <= min(most_panels // 8, 8):
        apart = steps > 1e-6
    else:
        distance = jnp.cumsum(jnp.minimum(steps, 20 * _SPACING))
        crowded = jnp.minimum(steps, _SPACING).sum() / max(0.4 * most_panels - 6, 2.5)
        apart = jnp.diff(jnp.floor(distance / jnp.maximum(_SPACING, crowded)), prepend=0) > 0
    return jnp.append(True, apart)


def _neighbours(places: jax.Array, among: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The nearest place on either side, of those marked in `among`."""
    before = jax.lax.cummax(jnp.where(among, places, -jnp.inf))
    after = jax.lax.cummin(jnp.where(among, places, jnp.inf), reverse=True)
    return _shifted(before, 1, -jnp.inf), _shifted(after, -1, jnp.inf)


def _shifted(values: jax.Array, by: int, fill: float) -> jax.Array:
    return jax.lax.pad(values, jnp.asarray(fill, values.dtype), [(by, -by, 0)])
