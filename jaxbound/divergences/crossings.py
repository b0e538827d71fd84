"""TV between mixtures of normals on a line, from the points at which their densities cross.

With s the sign of p - q and F the difference of the CDFs, TV = ½∫ s dF = -½ Σ (jump of s) F. So
only the search for the jumps needs a grid, and it needs no derivatives. It moves from left to right
in windows, each as long as the narrowest component within it allows.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf

from jaxbound.core.devices import tuning
from jaxbound.core.gradients import clamp, graft
from jaxbound.core.staging import sum_over
from jaxbound.distributions.blend import as_normals, made_of_normals
from jaxbound.distributions.law import Law
from jaxbound.divergences import panels

# In widths of a component: how far from its centre it matters, and the longest panel across it.
_REACH_AND_STRIDE = {"float32": (6, 3), "float64": (8, 1)}
# A panel this many widths long may lose a whole component. Over thousands of random pairs, the
# greatest loss fell as the ninth power of the length.
_HOPELESS = 12
_CUTS = np.linspace(-1, 1, 33)  # Where on a panel the sign is read.
_LEFT = np.searchsorted(panels.NODES, _CUTS + 1e-9) - 1
_RIGHT = np.searchsorted(panels.NODES, _CUTS - 1e-9)
# Takes a panel's nodes to its interpolant at each cut, and then to the node on either side.
_AT_CUTS = np.hstack([panels.interpolation(_CUTS), np.eye(9)[:, _LEFT], np.eye(9)[:, _RIGHT]])
_MOST_WINDOWS = 2**13
_MOST_TOGETHER = 64  # Crossings that are polished at once.
_FEW = 32  # So few components cost little in float64, which parts laws that all but agree.
_FAR = 1e9  # Distances in widths are held below this, so that float32 does not overflow.

_dot = functools.partial(jnp.matmul, precision="highest")


class _Difference(NamedTuple):
    """p - q as one list of components, in which those of q have negative weights."""

    weights: jax.Array
    loc: jax.Array
    scale: jax.Array

    def standardised(self, x: jax.Array, dtype: str) -> jax.Array:
        return jnp.clip((x[:, None] - self.loc) / self.scale, -50, 50).astype(dtype)


class _Search(NamedTuple):
    at: jax.Array
    windows: jax.Array
    last: jax.Array  # log(p/q) just before `at`.
    crossings: jax.Array
    found: jax.Array  # Rows of: a crossing, the jump of s there, and bounds on its place.
    error: jax.Array


def applies(laws: Sequence[Law]) -> bool:
    """Whether both laws are made of normals, and have one coordinate."""
    return math.prod(laws[0].traits.event_shape) == 1 and all(map(made_of_normals, laws))


def total_variation(
    laws: Sequence[Law], budget: int | None, dtype: str
) -> tuple[jax.Array, jax.Array]:
    """TV and an estimate of its error, from about `budget` points or fewer."""
    p, q = map(as_normals, laws)
    sides = zip(p, q._replace(weights=-q.weights), strict=True)
    f = _Difference(*(jnp.concatenate([a.ravel(), b.ravel()]) for a, b in sides))
    work = "float64" if len(f.loc) <= _FEW else dtype
    grid = _REACH_AND_STRIDE[dtype]
    search = _search(jax.lax.stop_gradient(f), len(p.weights), budget, grid, work)
    # Most pairs cross once or twice, and XLA keeps a step on one thread only while it is small.
    together = min(max(tuning().block // (512 * len(f.loc)), 2), _MOST_TOGETHER)
    room = len(search.found) - together

    def some(i: jax.Array, found: jax.Array, f: _Difference) -> jax.Array:
        return _gain(work, jax.lax.dynamic_slice_in_dim(found, i * together, together).T, f)

    value = sum_over(some, -(-jnp.minimum(search.crossings, room) // together), search.found, f)
    error = search.error + (search.crossings > room) + 16 * jnp.finfo(dtype).eps
    return value, jnp.minimum(error, 1)


def _search(
    f: _Difference, from_p: int, budget: int | None, grid: tuple[float, float], dtype: str
) -> _Search:
    """Finds the jumps of s. The first `from_p` components are those of p."""
    reach, stride = grid
    size = tuning().panels if budget is None else min(max(budget // 9, 8), tuning().panels)
    most = _MOST_WINDOWS if budget is None else max(budget // (9 * size), 1)
    nodes, cuts = _across(size, panels.NODES).astype(dtype), _across(size, _CUTS)
    width = jnp.maximum(f.scale, 1e-13 * jnp.abs(f.loc))  # Floats resolve nothing narrower.
    starts, ends = f.loc - reach * width, f.loc + reach * width
    end = ends.max()

    def window(s: _Search) -> _Search:
        ahead = ends > s.at
        at = jnp.maximum(s.at, jnp.where(ahead, starts, end).min())
        stop = jnp.where(ahead, jnp.clip(at + size * stride * width, starts, end), end).min()
        stop = jnp.where(s.windows + 1 < most, stop, end)
        length, inside = stop - at, ahead & (starts < stop)
        at_nodes = _densities(f._replace(scale=width), from_p, inside, at, length, nodes)
        after = _log_ratio_at_cuts(*at_nodes)
        before = jnp.append(s.last, after[:-1])
        jumps = jnp.sign(after) - jnp.sign(before)
        roots = at + length * (cuts - np.diff(cuts, prepend=0) * after / (after - before))
        # Past its window, a crossing may not move: a far narrower component may lie there.
        bounds = (jnp.clip(roots + way * length / len(cuts), at, stop) for way in (-1, 1))
        counts = s.crossings + jnp.cumsum(jumps != 0, dtype=jnp.int32)
        found = s.found.at[jnp.where(jumps != 0, counts - 1, len(s.found))].set(
            jnp.stack([roots, jumps, *bounds], 1), mode="drop"
        )
        doubt = jnp.minimum(length / (size * _HOPELESS * f.scale), 1) ** 9
        error = s.error + jnp.where(inside, jnp.abs(f.weights) * doubt, 0).sum()
        return _Search(stop, s.windows + 1, after[-1], counts[-1], found, error)

    # K normals cross fewer than 2K times. Where p and q agree, rounding adds some more.
    rows = min(256 * (len(width) // 64 + 2), most * len(cuts) + _MOST_TOGETHER)
    found, zero = jnp.zeros((rows, 4)), jnp.int32(0)
    start = _Search(starts.min(), zero, jnp.zeros((), dtype), zero, found, jnp.zeros(()))
    return jax.lax.while_loop(lambda s: (s.at < end) & (s.windows < most), window, start)


def _across(size: int, points: np.ndarray) -> np.ndarray:
    """The same `points` of each of `size` panels, as shares of the window that they make up."""
    return ((np.arange(size)[:, None] + (points + 1) / 2) / size).ravel()


def _densities(
    f: _Difference, from_p: int, inside: jax.Array, at: Any, length: Any, nodes: np.ndarray
) -> jax.Array:
    """p and q at `at + length * nodes`, up to one factor, from the components that are `inside`."""
    weights = jnp.abs(f.weights) + 1e-14  # The derivative in a weight of zero needs a sign, too.
    first, growth, height = (
        jnp.where(inside, jnp.clip(row / f.scale, -_FAR, _FAR), 0).astype(nodes.dtype)
        for row in (at - f.loc, length, length * weights)
    )
    z = first[:, None] + growth[:, None] * nodes
    sides = np.repeat(np.eye(2, dtype=nodes.dtype), [from_p, len(z) - from_p], 1)
    return _dot(sides * height, jnp.exp(-z * z / 2))


def _log_ratio_at_cuts(p: jax.Array, q: jax.Array) -> jax.Array:
    """log(p/q), from its values at the nodes. Unlike p - q, it keeps its digits in the tails."""
    p, q = (density.reshape(-1, len(panels.NODES)) + 1e-25 for density in (p, q))
    ratio = jnp.log(p / q)
    differs = jnp.abs(ratio).max(1, keepdims=True) > 4 * jnp.finfo(p.dtype).eps
    rows = jnp.where(differs, jnp.stack([ratio, p - q]), 0)
    rows = _dot(jax.lax.collapse(rows, 0, 2), _AT_CUTS.astype(p.dtype))
    (smooth, difference), (left, _), (right, _) = (a.reshape(2, -1) for a in jnp.split(rows, 3, 1))
    # Either interpolant may dip where the densities do not, but seldom do both.
    trusted = (left * right < 0) | ((smooth * difference > 0) & (left + right != 0))
    return jnp.where(trusted, smooth, (left + right) / 2)


def _polished(dtype: str, x: jax.Array, bounds: jax.Array, f: _Difference) -> jax.Array:
    """One step of Newton's method within `bounds`, where the crossing is simple enough for it."""
    z, spacing = f.standardised(x, dtype), bounds[1] - bounds[0]
    rate = jnp.minimum(spacing[:, None] / f.scale, _FAR).astype(dtype)
    terms, weights = jnp.exp(-z * z / 2) * rate, f.weights.astype(dtype)
    value, slope = _dot(terms, weights), -_dot(terms * z * rate, weights)
    least = jnp.finfo(dtype).tiny ** (1 / 3)  # Derivatives divide by the cube of the slope.
    simple = jnp.maximum(jnp.abs(value), least) < jnp.abs(slope)
    step = jnp.where(simple, value / jnp.where(simple, slope, 1), 0)
    return clamp(x - spacing * step, *bounds)


def _gain_at(dtype: str, x: jax.Array, jumps: jax.Array, f: _Difference) -> jax.Array:
    """-½ Σ jump × F(x). The weights add up to zero, so each CDF may be less one half."""
    centred = erf(f.standardised(x, dtype) / math.sqrt(2)) / 2
    return -(_dot(jumps.astype(dtype), centred) @ f.weights) / 2


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gain(dtype: str, crossings: jax.Array, f: _Difference) -> jax.Array:
    return _gain_at(dtype, _polished(dtype, crossings[0], crossings[2:], f), crossings[1], f)


@_gain.defjvp
def _gain_jvp(dtype: str, primals: Any, tangents: Any) -> Any:
    """F is level at a crossing, whose motion therefore enters only the higher derivatives."""
    crossings, f = primals
    x = _polished(dtype, crossings[0], crossings[2:], f)
    x = graft(x, _polished(dtype, x, crossings[2:], f))
    return jax.jvp(functools.partial(_gain_at, dtype, x, crossings[1]), (f,), tangents[1:])
