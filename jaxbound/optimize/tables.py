"""Feature tables as users hold them, as one centred float matrix."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import Status, check_row_order, column_names, flag, is_concrete, result, static
from jaxbound.optimize.columns import as_array, is_text, read_column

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
    """How tables become matrices: one-hot categories, then a rough centre and spread.

    The centre is taken off in the user's own precision, so that large offsets such as timestamps
    survive float32. The models standardise again on their training rows.
    """

    centre: jax.Array
    spread: jax.Array
    header: tuple[Any, ...] | None = static()
    levels: tuple[tuple[str, ...] | None, ...] = static()

    def encode(self, x: Any) -> tuple[jax.Array, Any]:
        """The matrix for a new table, or the vector for one row; and its status."""
        one_row = False
        if column_names(x) is None:
            x = _array("x", x)
            one_row = x.ndim == 0 or (x.ndim == 1 and len(x) == len(self.levels) > 1)
            x = x.reshape(1, -1) if one_row else x
        table = _match(_read("x", x), self.header, self.levels, "the fitted tables")
        matrix, status = _stack([table], [_matrix(table, self.levels)], self)
        return matrix[0] if one_row else matrix, status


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

    xp: Any = np if is_concrete(matrices) else jnp
    few = [xp.asarray(matrix[:: -(-len(matrix) // 64)], float) for matrix in matrices]
    sample = xp.nan_to_num(xp.concatenate(few), posinf=0, neginf=0)
    centre = xp.sort(sample, axis=0)[len(sample) // 2].astype(_float())
    spread = xp.max(abs(sample - centre), axis=0).astype(_float())
    frame = centre, xp.where(spread > 0, spread, 1)
    encoding = Encoding(
        *(frame if xp is np else jax.lax.stop_gradient(frame)), first.header, levels
    )
    x, status = _stack([first, second], matrices, encoding)
    return Tables(x, (len(matrices[0]), len(matrices[1])), encoding, status)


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


def _stack(tables: list[_Table], matrices: list[Any], encoding: Encoding) -> tuple[jax.Array, Any]:
    """The matrices, centred and scaled, one above the other; and their status."""
    if not is_concrete(matrices, encoding):
        for table in filter(lambda table: is_concrete(table.data), tables):
            _check_finite(table)
        parts = [(jnp.asarray(m, float) - encoding.centre) / encoding.spread for m in matrices]
        x = jnp.concatenate(parts)
        return x, flag(~jnp.all(jnp.isfinite(x)), Status.INVALID_DATA)

    out = _aligned_empty(sum(map(len, matrices)), len(encoding.centre))
    step = min(1 + 2**15 // out.shape[1], len(out))  # Blocks that stay in the cache.
    # NumPy is slow to broadcast a short row.
    centre = np.tile(np.asarray(encoding.centre), (step, 1))
    scaling = np.tile(1 / np.asarray(encoding.spread), (step, 1))

    def fill(table: _Table, matrix: Any, part: np.ndarray) -> None:
        for start in range(0, len(matrix), step):
            rows, block = matrix[start : start + step], part[start : start + step]
            with np.errstate(all="ignore"):
                np.subtract(rows, centre[: len(rows)], out=block, casting="unsafe")
                block *= scaling[: len(rows)]
            if not np.isfinite(block).all():
                _check_finite(table)
                raise ValueError(f"{table.name} has values too large for {out.dtype}. Rescale it.")

    with ThreadPoolExecutor() as pool:  # A core for each table, if that repays starting a thread.
        each: Any = pool.map if out.size > 2**20 else map
        list(each(fill, tables, map(np.asarray, matrices), np.split(out, [len(matrices[0])])))
    return jax.device_put(out), 0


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
