"""Reads columns of data as users hold them, on the host. Errors name the column."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxbound.core import FINITE, Status, as_floats, check_row_order, column_names


def describe(name: str, column: Any) -> str:
    """An argument's name, with the name of its data frame column if it has one."""
    own = getattr(column, "name", None)
    return name if own is None else f"{name} (column {own!r})"


def numbers(name: str, column: Any) -> np.ndarray:
    """One finite number for each row."""
    name = describe(name, column)
    try:
        array = np.ma.filled(column.astype(float), np.nan) if np.ma.isMA(column) else column
        array = np.asarray(array, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold concrete numbers, with none missing: {error}"
        ) from error
    if array.ndim != 1:
        raise ValueError(f"{name} must be a one-dimensional array, but has shape {array.shape}.")
    FINITE.check(name, array, Status.INVALID_DATA)
    return array


def matrix(name: str, rows: Any) -> np.ndarray:
    """Rows × columns of finite numbers, from a table, a matrix or a single column.

    Each column is contiguous, since NumPy is several times slower along a short last axis.
    """
    if labels := column_names(rows):
        check_row_order(**{name: rows})
        titles = [name if hasattr(rows, "columns") else f"{name}[{label!r}]" for label in labels]
        read = [numbers(title, rows[label]) for title, label in zip(titles, labels, strict=True)]
        if len(lengths := set(map(len, read))) != 1:
            raise ValueError(f"{name} needs columns of one length, but they have {lengths}.")
        return np.stack(read).T
    if np.ndim(rows) != 2:
        return numbers(name, rows)[:, None]
    columns = enumerate(np.asanyarray(rows).T.copy())
    return np.stack([numbers(f"{name} (column {i})", column) for i, column in columns]).T


def check_digits(name: str, values: np.ndarray, spread: Any) -> None:
    """Refuses `values` that lie so far from zero that JAX's floats would blur their `spread`."""
    if (np.abs(as_floats(name, values) - values) > 0.05 * spread).any():
        raise ValueError(
            f"{name} lies too far from zero for float32 to resolve its spread. Subtract a constant "
            "from it and from the predictor, or turn on JAX's 64-bit mode."
        )


def plain(labels: Iterable[Any]) -> tuple[Any, ...]:
    """Labels as Python objects."""
    listed = labels.tolist() if hasattr(labels, "tolist") else labels
    return tuple([label.item() if hasattr(label, "item") else label for label in listed])


def codes(name: str, column: Any, known: Any = None) -> tuple[tuple[Any, ...], np.ndarray]:
    """The distinct labels, sorted unless they are `known`, and the index of each row's label."""
    name = describe(name, column)
    if hasattr(column, "columns"):
        raise ValueError(f"{name} must be one column, but is a table of {list(column.columns)}.")
    rows, places = _compressed(column)
    if known is None and isinstance(places, np.ndarray):
        return tuple(rows), places
    try:
        distinct = set(rows)
    except TypeError as error:
        raise ValueError(f"{name} must hold one label for each row: {error}") from error
    for label in distinct:
        if label is None or str(label == label) != "True":  # NaN, NaT and pandas' NA all fail this.
            raise ValueError(f"{name} has a missing label, {label!r}.")
    try:
        labels = plain(sorted(distinct) if known is None else known)
    except TypeError as error:
        raise ValueError(f"{name} mixes labels of different types: {error}") from error
    index = {label: i for i, label in enumerate(labels)}
    if len(index) < len(labels):
        raise ValueError(f"categories must be distinct, but got {labels}.")
    if strays := distinct - index.keys():
        raise ValueError(f"{name} holds {min(strays, key=repr)!r}, which is not in categories.")
    return labels, np.fromiter(map(index.__getitem__, rows), np.int64, len(rows))[places]


def _compressed(column: Any) -> tuple[Any, Any]:
    """Python objects, and where each row is among them. Close integers come once, in order."""
    if isinstance(getattr(column, "dtype", None), np.dtype) and not np.ma.isMA(column):
        array = np.asarray(column)
        if array.dtype.kind == "i" and array.ndim == 1 and array.size:
            low = int(array.min())
            if int(array.max()) - low <= 4 * array.size:
                offsets = np.subtract(array, low, dtype=np.int64)
                present = np.bincount(offsets) > 0
                return (np.flatnonzero(present) + low).tolist(), (present.cumsum() - 1)[offsets]
    return column.tolist() if hasattr(column, "tolist") else plain(column), slice(None)


def require_rows(**columns: np.ndarray) -> None:
    """The columns must have the same number of rows, and at least one."""
    if len({len(column) for column in columns.values()}) > 1:
        listing = " but ".join(f"{name} has {len(rows)} rows" for name, rows in columns.items())
        raise ValueError(f"{listing}.")
    if not any(map(len, columns.values())):
        raise ValueError(f"{next(iter(columns))} is empty, so there are no tasks.")
