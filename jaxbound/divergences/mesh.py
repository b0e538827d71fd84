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
FEWEST_PANELS = 8  # The short ladder on both sides of one bump.
_CAP = -2e4  # A pole's first panel runs from here to t = 0, nearer than floats can resolve.
_SPACING = 2.5  # Among many bumps, one anchor serves this many local widths.


class Cell(NamedTuple):
    """One side of an anchor, or arrays of them."""

    anchor: jax.Array
    scale: jax.Array  # Negative on the left.
    pole: jax.Array
    base: jax.Array  # The t of one local width.
    reach: jax.Array  # The greatest t.
    skipped: jax.Array  # The rungs of the ladder that lie below the cell.
    size: jax.Array  # The count of its first panels.
    end: jax.Array  # The same, with those of all earlier cells.

    def is_tail(self, t: jax.Array) -> jax.Array:
        """Whether `t` is as far out as any tail is followed."""
        return t >= self.base + _LADDER[-1]


class Cells(NamedTuple):
    """A row for each `Cell`, in order, so that one gather finds all of its fields."""

    table: jax.Array
    ends: jax.Array
    ladder: jax.Array

    def at(self, index: jax.Array) -> Cell:
        """The cells with these numbers."""
        cell = Cell._make(jnp.unstack(self.table[index.astype(int)], axis=-1))
        return cell._replace(pole=cell.pole > 0)

    def panels(self, index: jax.Array) -> jax.Array:
        """The first panels with these numbers, as rows of (cell, least t, greatest t)."""
        index = index[:, None]
        number = (index >= self.ends[:-1]).sum(1, jnp.int32, keepdims=True)
        cell = self.at(number)
        after = index + np.arange(2)  # Each panel runs from its own cut to the next one's.
        rung = after - (cell.end - cell.size) - cell.pole
        step = jnp.clip(cell.skipped + rung - 1, 0, len(self.ladder) - 1).astype(int)
        cuts = jnp.where(rung < 0, _CAP, jnp.where(rung == 0, 0, cell.base + self.ladder[step]))
        return jnp.hstack([number, jnp.where(after == cell.end, cell.reach, cuts)])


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
    if most_panels == FEWEST_PANELS:
        places, widths = _merged(places, widths)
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
    elif len(places) > (count := most_panels // 2 + 1):  # The budget reaches no further anchor.
        first = jax.lax.sort(jnp.where(kept, jnp.arange(len(kept)), len(kept)), is_stable=False)
        kept, first = first[:count] < len(kept), jnp.minimum(first[:count], len(kept) - 1)
        places, widths, pole = places[first], widths[first], pole[first]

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
    sizes = jnp.where(alive, 1 + cuts + pole[:, None], 0)
    ends = jnp.cumsum(sizes.ravel(), dtype=jnp.int32)
    columns = places[:, None], scale * np.array([-1, 1]), pole[:, None], base, reach, skipped, sizes
    table = jnp.stack(jnp.broadcast_arrays(*columns, ends.reshape(-1, 2)), -1)
    return Cells(jax.lax.collapse(table, 0, 2), ends, jnp.asarray(ladder))


def _merged(places: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One bump with the mean and the spread of all those that could be placed."""
    gaps = places - (origin := jnp.where(places[:1] < jnp.inf, places[:1], 0))
    moments = jnp.stack([jnp.ones_like(gaps), gaps, gaps**2 + widths**2])
    count, first, second = jnp.where(places < jnp.inf, moments, 0).sum(1)
    return origin + first / count, jnp.sqrt(second / count - (first / count) ** 2)[None]


def _local_widths(places: jax.Array, widths: jax.Array) -> jax.Array:
    """minⱼ (widthⱼ + |place - placeⱼ|): a narrow bump sets the scale for all that is near it."""
    left, right = jax.lax.cummin(jnp.stack([widths - places, (widths + places)[::-1]]), 1)
    left, right = _shifted(left, 1, jnp.inf) + places, _shifted(right[::-1], -1, jnp.inf) - places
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
