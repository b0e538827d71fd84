"""Counts rows by group and bin, on the host."""

from typing import Any

import numpy as np

from jaxbound.core import FINITE, Status

MOST_CELLS = 10**8


def count_by_group(values: Any, groups: Any, bins: Any) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """The sorted labels, the checked edges, and the counts for each label and bin."""
    values, edges = _numbers("values", values), _numbers("bins", bins)
    if len(edges) == 0 or (np.diff(edges) <= 0).any():
        raise ValueError(f"bins must be the interior edges, strictly increasing; got {edges}.")
    labels, task = _codes(groups)
    if len(task) != len(values):
        raise ValueError(f"values has {len(values)} rows but groups has {len(task)}.")
    if len(values) == 0:
        raise ValueError("values is empty, so there are no tasks.")
    shape = (len(labels), len(edges) + 1)
    if shape[0] * shape[1] > MOST_CELLS:
        raise ValueError(f"{shape[0]:,} groups in {shape[1]:,} bins exceed {MOST_CELLS:,} counts.")
    cell = task * shape[1] + np.searchsorted(edges, values, side="right")
    return labels, edges, np.bincount(cell, minlength=shape[0] * shape[1]).reshape(shape)


def _column(name: str, column: Any) -> str:
    """An argument's name, with the name of its data frame column if it has one."""
    own = getattr(column, "name", None)
    return name if own is None else f"{name} (column {own!r})"


def _numbers(name: str, column: Any) -> np.ndarray:
    name = _column(name, column)
    try:
        array = np.asarray(column, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold concrete numbers, with none missing: {error}"
        ) from error
    if array.ndim != 1:
        raise ValueError(f"{name} must be a one-dimensional array, but has shape {array.shape}.")
    FINITE.check(name, array, Status.INVALID_DATA)
    return array


def _codes(groups: Any) -> tuple[list[Any], np.ndarray]:
    """The distinct labels in sorted order, and the index of each row's label."""
    name = _column("groups", groups)
    rows = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    try:
        distinct = set(rows)
    except TypeError as error:
        raise ValueError(f"{name} must hold one label for each row: {error}") from error
    for label in distinct:
        if label is None or str(label == label) != "True":  # NaN, NaT and pandas' NA all fail this.
            raise ValueError(f"{name} has a missing label, {label!r}.")
    try:
        labels = sorted(distinct)
    except TypeError as error:
        raise ValueError(f"{name} mixes labels of different types: {error}") from error
    index = {label: i for i, label in enumerate(labels)}
    return labels, np.fromiter(map(index.__getitem__, rows), np.int64, len(rows))
