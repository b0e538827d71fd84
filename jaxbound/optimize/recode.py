"""Numeric columns that centring and scaling in float32 would lose."""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbound.core import is_concrete

_MOST_CODES = 4  # At each end of a column.
_FAR = 8  # A code lies at least this many times the range of the other values away from them.


class Recoding(NamedTuple):
    """A column's origin and unit, and its codes: far values, such as 99999 for "unknown"."""

    column: int
    origin: float
    unit: float
    codes: tuple[float, ...]
    ends: tuple[float, float]  # A unit beyond the other values, where the codes start to count.


def find_recodings(
    matrices: list[Any], sample: np.ndarray, reach: np.ndarray, numeric: np.ndarray
) -> tuple[Recoding, ...]:
    """The recodings that the `numeric` columns of two finite matrices need.

    A sorted `sample` of rows, and each column's `reach` from its centre, clear most at little cost.
    """
    # However many codes the sample holds, the other values span at least this.
    least = np.sort(np.diff(sample, axis=0), axis=0)[: -2 * _MOST_CODES].sum(0)
    least = np.maximum(least, (sample == np.round(sample)).all(0) & (reach > 0.5))
    plain = (reach < _FAR * least) & _fits(sample[0], least)
    columns = np.flatnonzero(numeric & ~plain)
    if not len(columns):
        return ()
    more = np.sort(np.hstack([matrix[::32, columns].T for matrix in matrices], dtype=float))
    found = (
        _recoding(i, [matrix[:, i] for matrix in matrices])
        for i, some in zip(columns.tolist(), more, strict=True)
        if not _long_tail(some, reach[i])
    )
    return tuple(filter(None, found))


def _fits(level: Any, width: Any) -> Any:
    """Whether float32 has room for values that spread over `width`, near `level`."""
    return (width > 1e-9) & (width < 1e15) & (abs(level) < 1e5 * width)


def _long_tail(some: np.ndarray, reach: float) -> bool:
    """Whether `some` sorted values of a column spread too widely to leave room for a code."""
    inner = some[1:][np.diff(some) > 0][_MOST_CODES:-_MOST_CODES]
    return len(inner) > 0 and reach < _FAR * np.ptp(inner) and _fits(inner[0], np.ptp(inner))


def _recoding(column: int, parts: list[Any]) -> Recoding | None:
    values, counts = np.unique(np.concatenate(parts, dtype=float), return_counts=True)
    start, stop = _bulk(values, counts)
    rows = np.cumsum(counts[start:stop])
    origin = float(values[start + np.searchsorted(rows, rows[-1] / 2)])
    width = float(values[stop - 1] - values[start])
    # One table may hold a code in float32, and the other in float64.
    sides = [side[np.unique(np.float32(side), True)[1]] for side in (values[:start], values[stop:])]
    codes = tuple(np.concatenate(sides).tolist())
    if not codes and _fits(origin, width or 1):
        return None
    ends = float(values[start]) - width, float(values[stop - 1]) + width
    return Recoding(column, origin, width or 1.0, codes, ends)


def _bulk(values: np.ndarray, counts: np.ndarray) -> tuple[int, int]:
    """Where a column's distinct values start and stop, without as many codes as can be found."""
    n = len(values)
    for below, above in sorted(itertools.product(range(_MOST_CODES + 1), repeat=2), key=sum)[::-1]:
        start, stop = below, n - above
        if stop - start < 2:
            continue
        width = values[stop - 1] - values[start]
        gaps = [values[i] - values[i - 1] for i in (start, stop) if 0 < i < n]
        rounding = stop - start < 4 and width < 1e-6 * abs(values[start])
        # A long tail has lone far values of its own, so there a code repeats or lies further out.
        quarter = (stop - start) // 4
        tail = width / (values[stop - 1 - quarter] - values[start + quarter])
        lone = max(counts[:start].max(initial=0), counts[stop:].max(initial=0)) == 1
        far = min(gaps, default=0) >= max(_FAR, lone * tail) * width and not rounding
        if far and counts[start:stop].sum() > 4 * (below + above):
            return start, stop
    return 0, n


def recode(matrix: Any, recodings: tuple[Recoding, ...]) -> Any:
    """`matrix` in the new units, with each code moved to a further column of zeros and ones.

    A new value in the gap before a code is read as partly that code, so nothing is extrapolated.
    """
    if not recodings:
        return matrix
    xp: Any = np if is_concrete(matrix) else jnp
    columns = list(xp.asarray(matrix).T)
    for column, origin, unit, codes, ends in recodings:
        values, knots = columns[column].astype(float), np.sort([*codes, *ends])
        marks = [xp.interp(values, knots, 1.0 * (knots == code)) for code in codes]
        if codes:
            low, high = np.where(knots[[0, -1]] == ends, [-np.inf, np.inf], ends)
            values = xp.where(xp.isfinite(values), xp.clip(values, low, high), values)
        columns[column] = (values - origin) / unit * (1 - sum(marks))
        columns += marks
    return xp.stack(columns).T
