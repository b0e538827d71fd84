"""Counts rows by group and bin, on the host."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, xlogy

from jaxbound.core import as_floats, whole_number
from jaxbound.epistemic.columns import codes, numbers, require_rows

MOST_CELLS = 10**8


class Tally(NamedTuple):
    """Rows counted in a table of tasks × outcomes. `cells` is each row's flat index into it."""

    labels: tuple[Any, ...]
    edges: np.ndarray | None
    categories: tuple[Any, ...] | None
    cells: np.ndarray
    counts: np.ndarray


def tally(values: Any, groups: Any, bins: Any, categories: Any) -> Tally:
    """Counts the rows of each group by outcome. The arguments are those of `Tasks.from_data`."""
    if (bins is None) == (categories is None):
        raise ValueError("Give either bins, for numbers, or categories, for labels.")
    labels, task = codes("groups", groups)
    edges = None
    if bins is None:
        categories, outcome = codes("values", values, categories)
        size = len(categories)
    else:
        edges = as_edges("bins", quantile_edges(values, bins) if np.ndim(bins) == 0 else bins)
        outcome, size = _bin_of(numbers("values", values), edges), len(edges) + 1
    require_rows(values=outcome, groups=task)
    if len(labels) * size > MOST_CELLS:
        raise ValueError(f"{len(labels):,} groups in {size:,} bins exceed {MOST_CELLS:,} counts.")
    cells = task * size + outcome
    counts = np.bincount(cells, minlength=len(labels) * size).reshape(-1, size)
    return Tally(labels, edges, categories, cells, counts)


def too_alike(a: np.ndarray, b: np.ndarray, labels: np.ndarray) -> bool:
    """Whether more rows of two tables of counts agree than independent histograms would.

    A row of `a` is compared with its peers in `b`, which have its size and its label. `labels` has
    a code for each row of both. No law gives a histogram more often than its own shares do. If
    those chances add up to c over all peers, m or more agree with a probability of at most cᵐ/m!.
    We ask that of each row alone and of all together, and err under once in 500 times.
    """
    both, split = np.vstack([a, b]), len(a)
    groups, kinds = (_row_codes(np.column_stack([labels, rows])) for rows in (both.sum(1), both))
    peers = np.bincount(groups[split:], minlength=len(both))[groups[:split]]
    n, m = a.sum(1), np.isin(kinds[split:], kinds[:split]).sum()
    own = np.exp(gammaln(n + 1) + (xlogy(a, a / n[:, None]) - gammaln(a + 1)).sum(1))
    together = xlogy(m, own @ peers) - gammaln(m + 1) < np.log(1e-3)
    rare = own * peers * np.count_nonzero(peers) < 1e-3
    return bool(together or (rare & np.isin(kinds[:split], kinds[split:])).any())


def _row_codes(table: np.ndarray) -> np.ndarray:
    """A number for each row, which equal rows share."""
    rows = np.ascontiguousarray(table).view((np.void, table[0].nbytes)).ravel()
    return np.unique(rows, return_inverse=True)[1]


def quantile_edges(values: Any, bins: int) -> np.ndarray:
    """The interior edges of `bins` bins that hold equal shares of `values`.

    Tied values can make edges coincide, and then there are fewer bins.
    """
    bins = whole_number("bins", bins, least=2, most=10**6)
    values = numbers("values", values)
    require_rows(values=values)
    edges = np.unique(np.quantile(values, np.arange(1, bins) / bins))
    # Bins are closed on the left, so an edge at the minimum would merge it with the next value.
    if edges[0] == values.min() < values.max():
        edges = np.unique([values[values > edges[0]].min(), *edges[1:]])
    return edges


def as_edges(name: str, edges: Any) -> np.ndarray:
    """Checked interior edges."""
    edges = numbers(name, edges)
    if len(edges) == 0 or (np.diff(edges) <= 0).any():
        raise ValueError(f"{name} must be the interior edges, strictly increasing; got {edges}.")
    return edges


def as_cuts(edges: np.ndarray) -> np.ndarray:
    """Edges that leave each whole number in its bin when JAX rounds them to its own floats."""
    seen = as_floats("edges", edges)
    step = np.maximum(np.spacing(np.abs(seen)), np.finfo(seen.dtype).tiny)
    return np.where((seen < edges) & (seen % 1 == 0) & (step < 1), seen + step, edges)


def _bin_of(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The bin of each value. Among few edges, comparing with all is far faster than a search."""
    if len(edges) > 127:
        return np.searchsorted(edges, values, side="right")
    return sum((values >= edge).view(np.int8) for edge in edges)  # type: ignore[return-value]
