"""One column of a user's table, as numbers or as categories."""

import datetime
import numbers
from typing import Any

import jax
import numpy as np

from jaxbound.core import as_floats

_TIMES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64


def check_present(name: str, values: np.ndarray) -> None:
    """Raises if an object array holds `None`, NaN, or pandas' NA or NaT."""
    for row, value in enumerate(values.tolist()):
        # Missing values are the ones that do not plainly equal themselves.
        same = value == value
        if value is None or not (same is True or same is np.True_):
            raise ValueError(f"{name} has a missing value at row {row}. Drop or impute it.")


def read_column(name: str, column: Any) -> Any:
    """A numeric array, or an array of strings if the column is text or categorical."""
    if isinstance(column, jax.Array):
        values: Any = column
    elif hasattr(getattr(column, "dt", None), "tz_convert") and column.dt.tz is not None:
        values = np.asarray(column.dt.tz_convert(None))
    else:
        values = as_array(name, column)
    if values.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, but has shape {values.shape}.")
    categorical = str(getattr(column, "dtype", "")) == "category"
    if values.dtype.kind in "mM" and not categorical:
        return _seconds(values)
    if values.dtype.kind in "biufV" and not categorical:
        return values
    values = values.astype(object)
    check_present(name, values)
    kinds = set(map(type, values))
    times = {issubclass(kind, _TIMES) or hasattr(kind, "start_time") for kind in kinds}
    if True in times and not categorical:
        if False in times:
            raise ValueError(f"{name} mixes times and other values. Convert it to one kind.")
        return np.array([_seconds(value) for value in values])
    numeric = {issubclass(kind, numbers.Number | np.bool_) for kind in kinds}
    if categorical and numeric == {True}:  # 1, 1.0 and True are one category.
        return np.array([str(int(v) if v % 1 == 0 else v) for v in values.tolist()])
    if categorical or numeric == {False}:
        return values.astype(str)
    if False in numeric:
        raise ValueError(f"{name} mixes numbers and text. Convert it to one or the other.")
    return values.astype(float)


def _seconds(time: Any) -> Any:
    """Seconds since 1970 or since midnight, or of a duration. A period counts as its start."""
    time = getattr(time, "start_time", time)
    if isinstance(time, datetime.time):
        time = datetime.datetime.combine(datetime.date(1970, 1, 1), time)
    if isinstance(time, datetime.datetime):
        return (time if time.tzinfo else time.replace(tzinfo=datetime.UTC)).timestamp()
    if isinstance(time, datetime.date):
        return 86400.0 * (time - datetime.date(1970, 1, 1)).days
    if isinstance(time, datetime.timedelta):
        return time.total_seconds()
    if np.datetime_data(time.dtype)[0] in "YM":
        time = time.astype(f"{time.dtype.kind}8[s]")
    return (time - np.zeros((), time.dtype)) / np.timedelta64(1, "s")


def as_array(name: str, values: Any) -> np.ndarray:
    """`values` in NumPy, with masked entries as NaN and without turning numbers into text."""
    try:
        array = np.asanyarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must have the same number of entries in every row.") from error
    if array.dtype.kind == "c" or np.ma.is_masked(array):
        return as_floats(name, array)
    return np.asarray(values, object) if array.dtype.kind in "US" else np.asarray(array)


def is_text(column: Any) -> bool:
    """Whether `read_column` took this column as categories."""
    return column.dtype.kind == "U"
