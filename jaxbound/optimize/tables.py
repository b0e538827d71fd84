"""Feature tables as users hold them, as one centred float matrix."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import (
    Status,
    by_label,
    check_row_order,
    column_names,
    flag,
    is_concrete,
    result,
    static,
)
from jaxbound.optimize.columns import as_array, is_text, read_column
from jaxbound.optimize.recode import Recoding, find_recodings, recode

MOST_LEVELS = 1_000
MOST_FEATURES = 10_000


class _Table(NamedTuple):
    """An argument's name, its column names if it has any, and a numeric matrix or the columns."""

    name: str
    header: tuple[Any, ...] | None
    data: Any

    @property
    def columns(self) -> list[Any]:
        return self.data if isinstance(self.data, list) else list(self.data.T)

    @property
    def text(self) -> list[bool]:
        if isinstance(self.data, list):
            return [is_text(column) for column in self.data]
        return [False] * self.data.shape[1]

    def describe(self, column: int) -> str:
        return f"{self.name} column {column if self.header is None else self.header[column]!r}"


@result
class Encoding:
    """How tables become matrices: one-hot categories, recodings, then a rough centre and spread.

    Recodings are made in float64, so that large offsets and extreme units survive float32. The
    models standardise again on their training rows.
    """

    centre: jax.Array
    spread: jax.Array
    header: tuple[Any, ...] | None = static()
    levels: tuple[tuple[str, ...] | None, ...] = static()
    recodings: tuple[Recoding, ...] = static()

    def encode(self, x: Any) -> tuple[jax.Array, Any]:
        """The matrix for a new table, or the vector for one row; and its status."""
        one_row = False
        if column_names(x) is None:
            x = _array("x", by_label("x", x, self.header) if len(self.levels) > 1 else x)
            one_row = x.ndim == 0 or (x.ndim == 1 and len(x) == len(self.levels) > 1)
            x = x.reshape(1, -1) if one_row else x
        table = _match(_read("x", x), self.header, self.levels, "the fitted tables")
        matrix = recode(_matrix(table, self.levels), self.recodings)
        matrix, reach = _stack([table], [matrix], self.centre, self.spread)
        return matrix[0] if one_row else matrix, _status(reach, "x")


class Tables(NamedTuple):
    """Two tables' rows in one matrix, how many came from each, their encoding and their status."""

    x: jax.Array
    sizes: tuple[int, int]
    encoding: Encoding
    status: Any


def read_tables(**pair: Any) -> Tables:
    """Checks and encodes two tables, passed by the names that errors should use."""
    first, second = (_read(name, table) for name, table in pair.items())
    if (first.header is None) != (second.header is None) and len(first.text) > 1:
        raise ValueError(
            f"Only one of {first.name} and {second.name} has column names, so their columns "
            "cannot be matched. Pass two data frames or two arrays."
        )
    second = _match(second, first.header, [text or None for text in first.text], first.name)
    levels = tuple(_levels(first, second, i) if text else None for i, text in enumerate(first.text))
    width = sum(len(level) if level else 1 for level in levels)
    if width > MOST_FEATURES:
        raise ValueError(f"The tables encode to {width:,} columns; the limit is {MOST_FEATURES:,}.")
    matrices = [_matrix(table, levels) for table in (first, second)]

    sample, frame = _frame(matrices)
    x, reach = _stack([first, second], matrices, *frame)
    recodings: tuple[Recoding, ...] = ()
    if isinstance(reach, np.ndarray):  # Codes add columns, so traced tables cannot have them.
        numeric = np.repeat(
            [not level for level in levels], [len(level or " ") for level in levels]
        )
        with np.errstate(all="ignore"):
            recodings = find_recodings(
                list(map(np.asarray, matrices)), sample, reach * frame[1], numeric
            )
    if recodings:
        matrices = [recode(matrix, recodings) for matrix in matrices]
        _, frame = _frame(matrices)
        x, reach = _stack([first, second], matrices, *frame)
    encoding = Encoding(*frame, first.header, levels, recodings)
    status = _status(reach, f"{first.name} or {second.name}")
    return Tables(x, (len(matrices[0]), len(matrices[1])), encoding, status)


def _frame(matrices: list[Any]) -> tuple[Any, tuple[Any, Any]]:
    """Some of the rows, sorted by column; and their centre and spread."""
    xp: Any = np if is_concrete(matrices) else jnp
    few = [xp.asarray(matrix[:: -(-len(matrix) // 64)], float) for matrix in matrices]
    sample = xp.sort(xp.nan_to_num(xp.concatenate(few), posinf=0, neginf=0), axis=0)
    with np.errstate(all="ignore"):
        centre = sample[len(sample) // 2]
        # If most rows hold a huge code, taking it off would round the others away.
        dwarfs = ((sample != 0) & (abs(sample) < 1e-4 * abs(centre))).any(0)
        centre = xp.where(dwarfs, 0, centre).astype(_float())
        spread = xp.maximum(sample[-1] - centre, centre - sample[0]).astype(_float())
    frame = centre, xp.where(spread > 0, spread, 1)
    return sample, frame if xp is np else jax.lax.stop_gradient(frame)


def _float() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(float)


def _array(name: str, table: Any) -> Any:
    """Traced arrays stay in JAX. All else goes to NumPy, so it can be checked inside `jit`."""
    if isinstance(table, jax.Array | list | tuple) and not is_concrete(table):
        return jnp.asarray(table)
    return as_array(name, table)


def _read(name: str, given: Any) -> _Table:
    check_row_order(**{name: given})
    header = column_names(given)
    if header is not None:
        if len(set(header)) < len(header):
            repeated = sorted({str(label) for label in header if header.count(label) > 1})
            raise ValueError(f"{name} has repeated column names: {', '.join(repeated)}.")
        table = _Table(name, header, [given[label] for label in header])
    elif hasattr(given, "iloc"):
        table = _Table(name, None, [given])
    else:
        array = _array(name, given)
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} must have shape (n,) or (n, d), but has {array.shape}.")
        array = array[:, None] if array.ndim == 1 else array
        table = _Table(name, None, array if array.dtype.kind in "biufV" else list(array.T))
    if isinstance(table.data, list):
        columns = [read_column(table.describe(i), column) for i, column in enumerate(table.data)]
        if len({len(column) for column in columns}) > 1:
            raise ValueError(f"The columns of {name} must all have the same length.")
        table = table._replace(data=columns)
    if not table.text or len(table.data[0] if isinstance(table.data, list) else table.data) == 0:
        raise ValueError(f"{name} is empty: it needs at least one row and one column.")
    return table


def _match(table: _Table, header: Any, levels: Any, other: str) -> _Table:
    """`table` with its columns in the order of `header`, and of the kinds in `levels`."""
    if header is not None and table.header is not None:
        columns = dict(zip(table.header, table.data, strict=True))
        missing = [label for label in header if label not in columns]
        extra = [label for label in table.header if label not in header]
        if missing or extra:
            raise ValueError(
                f"The columns of {table.name} do not match those of {other}: "
                f"it lacks {missing} and adds {extra}."
            )
        table = _Table(table.name, header, [columns[label] for label in header])
    if len(table.text) != len(levels):
        raise ValueError(
            f"{table.name} has {len(table.text)} columns, against {len(levels)} in {other}."
        )
    for i, text in enumerate(table.text):
        if text != (levels[i] is not None):
            kinds = "categories", "numbers"
            raise ValueError(
                f"{table.describe(i)} holds {kinds[not text]}, against {kinds[text]} in {other}."
            )
    return table


def _levels(first: _Table, second: _Table, column: int) -> tuple[str, ...]:
    levels = np.union1d(first.data[column], second.data[column])
    if len(levels) > MOST_LEVELS:
        raise ValueError(
            f"{first.describe(column)} has {len(levels):,} categories; the limit is "
            f"{MOST_LEVELS:,}. Drop it if it is an identifier, or merge rare categories."
        )
    return tuple(levels.tolist())


def _matrix(table: _Table, levels: Any) -> Any:
    """The table's numbers, with a column of zeros and ones for each category."""
    if not isinstance(table.data, list):
        return table.data
    blocks = []
    for i, (column, known) in enumerate(zip(table.data, levels, strict=True)):
        if known is None:
            blocks.append(column[None])
            continue
        seen = np.isin(column, known)
        if not seen.all():
            unseen = str(column[np.argmin(seen)])
            raise ValueError(f"{table.describe(i)} has the category {unseen!r}, unseen in the fit.")
        blocks.append(np.searchsorted(known, column) == np.arange(len(known))[:, None])
    return (np if is_concrete(blocks) else jnp).concatenate(blocks).T


def _stack(
    tables: list[_Table], matrices: list[Any], centre: Any, spread: Any
) -> tuple[jax.Array, Any]:
    """The matrices, centred and scaled, one above the other; and each column's reach from zero.

    If anything is traced, the matrix itself stands in for the reach.
    """
    if not is_concrete(matrices, centre, spread):
        for table in filter(lambda table: is_concrete(table.data), tables):
            _check_finite(table)
        x = jnp.concatenate([(jnp.asarray(m, float) - centre) / spread for m in matrices])
        return x, x

    out = _aligned_empty(sum(map(len, matrices)), len(centre))
    step = min(1 + 2**15 // out.shape[1], len(out))  # Blocks that stay in the cache.
    # NumPy is slow to broadcast a short row.
    centre, spread = (np.tile(np.asarray(row), (step, 1)) for row in (centre, spread))

    def fill(table: _Table, matrix: Any, part: np.ndarray) -> np.ndarray:
        reach = np.zeros_like(part[:step])
        for start in range(0, len(matrix), step):
            rows, block = matrix[start : start + step], part[start : start + step]
            with np.errstate(all="ignore"):
                np.subtract(rows, centre[: len(rows)], out=block, casting="unsafe")
                block /= spread[: len(rows)]
            np.maximum(reach[: len(rows)], abs(block), out=reach[: len(rows)])
        reach = np.asfortranarray(reach).max(0)
        if not np.isfinite(reach).all():
            _check_finite(table)
        return reach

    with ThreadPoolExecutor() as pool:  # A core for each table, if that repays starting a thread.
        each: Any = pool.map if out.size > 2**20 else map
        parts = np.split(out, [len(matrices[0])])
        reach = np.max(list(each(fill, tables, map(np.asarray, matrices), parts)), axis=0)
    return jax.device_put(out), reach


def _status(reach: Any, name: str) -> Any:
    if not isinstance(reach, np.ndarray):
        return flag(~jnp.all(jnp.isfinite(reach)), Status.INVALID_DATA)
    if not np.isfinite(reach).all():
        raise ValueError(f"{name} has values too far from the others for {reach.dtype}.")
    return 0


def _aligned_empty(rows: int, columns: int) -> np.ndarray:
    """A matrix on a 64-byte boundary, which JAX on a CPU adopts without a copy."""
    flat = np.empty(rows * columns + 16, _float())
    start = -flat.ctypes.data % 64 // flat.itemsize
    return flat[start : start + rows * columns].reshape(rows, columns)


def _check_finite(table: _Table) -> None:
    for i, column in enumerate(table.columns):
        if not is_text(column) and not (finite := np.isfinite(column)).all():
            raise ValueError(
                f"{table.describe(i)} has a missing (NaN) or infinite value at row "
                f"{np.argmin(finite)}. Drop or impute it."
            )
