"""Turns a grid, as users hold it, into axes: what the function gets and what labels the result."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from typing import Any

import jax
import numpy as np

from jaxbound.core import wraps_round
from jaxbound.core.jaxprs import is_key

MOST_CELLS = 2**31 - 1


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """One named axis of a grid.

    Attributes:
        labels: The Dataset's coordinate: numbers, or else plain values that JSON can hold.
        values: What the function receives when the axis is static.
        numbers: What it receives when the axis is traced. None if it cannot be.
    """

    name: str
    labels: np.ndarray
    values: Sequence[Any] | np.ndarray
    numbers: np.ndarray | None

    def __len__(self) -> int:
        return len(self.labels)

    def value(self, position: int) -> Any:
        """The static value at `position`, with NumPy's numbers as Python's."""
        return _unwrap(self.values[position])


def read_grid(grid: Any, replicates: int) -> list[Axis]:
    """The axes of `grid`, in its order."""
    if not isinstance(grid, Mapping):
        raise ValueError(
            "grid must be a dict from each axis's name to its values, such as "
            f'{{"n": [10, 100]}}, but got a {type(grid).__name__}.'
        )
    collected = {name: _collect(name, values) for name, values in grid.items()}
    cells = replicates * math.prod(map(len, collected.values()))
    if cells > MOST_CELLS:
        raise ValueError(
            f"The grid and its replicates make {cells:,} cells, and the limit is {MOST_CELLS:,}."
        )
    return [_read_axis(name, values) for name, values in collected.items()]


def as_labels(labels: Sequence[Any]) -> np.ndarray:
    """Plain values as a one-dimensional array that holds each of them exactly."""
    kinds = set(map(type, labels))
    if kinds in ({bool}, {float}):
        return np.array(labels)
    if kinds == {str} and not any(label.endswith("\0") for label in labels):  # NumPy drops it.
        return np.array(labels)
    if kinds <= {int, float}:
        exact_below = 2**53 if float in kinds else 2**63
        if all(abs(label) < exact_below for label in labels if type(label) is int):
            return np.array(labels, np.float64 if float in kinds else np.int64)
    return np.fromiter(labels, object, len(labels))


def label_of(value: Any) -> Any:
    """A plain value that stands for `value` and is the same in every run."""
    value = jax.random.key_data(value) if is_key(value) else _unwrap(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biufU":
        return label_of(value.tolist())
    if isinstance(value, tuple | list):
        return tuple(map(label_of, value))
    if isinstance(value, Set):
        return tuple(sorted(map(label_of, value), key=repr))
    text = str(getattr(value, "__name__", value))
    return type(value).__name__ if " at 0x" in text else text


def _unwrap(value: Any) -> Any:
    is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    return (
        value.item() if is_scalar and not is_key(value) and value.dtype.kind in "biufU" else value
    )


def _is_data(value: Any) -> bool:
    """Whether the label of `value` says all that there is to it."""
    if isinstance(value, tuple | list):
        return all(map(_is_data, value))
    return value is None or np.isscalar(value) or isinstance(value, np.ndarray | jax.Array)


def _collect(name: Any, values: Any) -> Any:
    """`values` in a form that has a length."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"An axis's name must be a non-empty string, but got {name!r}.")
    if isinstance(values, set | frozenset):
        raise ValueError(f"Axis {name!r} is a set, which has no order. Pass sorted(...) of it.")
    is_scalar = isinstance(values, str | bytes) or getattr(values, "ndim", None) == 0
    if is_scalar or not isinstance(values, Iterable):
        raise ValueError(f"Axis {name!r} must be a list of values. For one, write [{values!r}].")
    values = values if isinstance(values, Sized) else list(values)
    if len(values) == 0:
        raise ValueError(f"Axis {name!r} has no values.")
    return values


def _read_axis(name: str, values: Any) -> Axis:
    if isinstance(values, Mapping):
        labels = _label_each(name, list(values))
        return Axis(name, labels, list(values.values()), None)
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    elif isinstance(values, list | tuple):
        kind, *other_kinds = set(map(type, values))
        if not other_kinds and kind in (int, float, np.float32, np.float64, np.int64):
            values = as_labels(values) if kind is int else np.array(values)  # The quick way.
    array = np.array(values) if hasattr(values, "__array__") and not is_key(values) else None
    if array is None or array.dtype.kind not in "iuf" or array.dtype == np.uint64:
        items = list(values if array is None or array.ndim == 1 else array)
        labels = _label_each(name, items)
        return Axis(name, labels, items, _traceable(labels))
    array = array.astype(np.promote_types(array.dtype, "f4") if array.dtype.kind == "f" else "i8")
    if array.ndim > 1:
        return Axis(name, _label_each(name, list(array)), array, _traceable(array))
    _refuse_repeated_numbers(name, array)
    return Axis(name, array, array, _traceable(array))


def _label_each(name: str, items: list[Any]) -> np.ndarray:
    labels = list(map(label_of, items))
    counts = collections.Counter(labels)
    for position, (item, label) in enumerate(zip(items, labels, strict=True)):
        if counts[label] > 1:
            if _is_data(item):
                raise _repeated(name, label)
            labels[position] = f"{label} {position}"  # Objects of one name, such as lambdas.
    array = as_labels(labels)
    if array.dtype.kind == "f":
        _refuse_repeated_numbers(name, array)  # NaN does not equal itself in a Counter.
    return array


def _refuse_repeated_numbers(name: str, numbers: np.ndarray) -> None:
    ordered = np.sort(numbers)  # NaN goes last.
    repeats = ordered[:-1][(ordered[:-1] == ordered[1:]) | np.isnan(ordered[:-1])]
    if repeats.size:
        raise _repeated(name, repeats[0].item())


def _repeated(name: str, label: Any) -> ValueError:
    return ValueError(
        f"Axis {name!r} holds {label!r} more than once. List each value once, and use "
        "replicates= to repeat a cell."
    )


def _traceable(array: np.ndarray) -> np.ndarray | None:
    """`array` in JAX's default type, unless it is not numbers or its integers would not fit."""
    if array.dtype.kind == "f":
        return array.astype(jax.dtypes.canonicalize_dtype(float))
    if array.dtype.kind == "i" and not wraps_round(array):
        return array.astype(jax.dtypes.canonicalize_dtype(int))
    return None
