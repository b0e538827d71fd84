"""Counts rows by group and bin, on the host."""

from typing import Any

import numpy as np

from jaxbound.core import whole_number
from jaxbound.epistemic.columns import numbers, require_rows

MOST_CELLS = 10**8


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


def bin_of(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The bin of each value. Among few edges, comparing with all is far faster than a search."""
    if len(edges) > 127:
        return np.searchsorted(edges, values, side="right")
    return sum((values >= edge).view(np.int8) for edge in edges)  # type: ignore[return-value]


def count(task: np.ndarray, outcome: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """How many rows each task has with each outcome."""
    require_rows(values=outcome, groups=task)
    if shape[0] * shape[1] > MOST_CELLS:
        raise ValueError(f"{shape[0]:,} groups in {shape[1]:,} bins exceed {MOST_CELLS:,} counts.")
    return np.bincount(task * shape[1] + outcome, minlength=shape[0] * shape[1]).reshape(shape)
