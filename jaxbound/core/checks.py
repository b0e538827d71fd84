"""Checks on users' input: concrete faults raise, and traced faults become a status and NaN."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core.status import INVALID, Status, flag

# Under vmap, the other generators' draws depend on the rest of the batch, and rejection can hang.
GENERATOR = "threefry2x32"


def is_concrete(*trees: Any) -> bool:
    """Whether every value is known now, and none is being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


class Rule(NamedTuple):
    """A range that each entry of an array must lie in, so that its extremes settle the matter.

    `holds` must work on floats, NumPy arrays and JAX arrays alike, and be false for NaN.
    """

    holds: Callable[[Any], Any]
    wording: str

    def check(self, name: str, value: Any, bit: Status) -> Any:
        """Raises if a concrete `value` breaks the rule. Returns the status of a traced one.

        Call it before entering `jit`, pass the status in, and `poison` the outputs with it.
        """
        if isinstance(value, jax.core.Tracer):
            return flag(~jnp.all(self.holds(value)), bit)
        value = np.asarray(value)
        if all(map(self.holds, _extremes(value))):
            return 0
        index = tuple(int(i) for i in np.argwhere(~np.asarray(self.holds(value)))[0])
        place = f" at index {index[0] if len(index) == 1 else index}" if index else ""
        raise ValueError(f"{name} must be {self.wording}, but got {value[index]}{place}.")

    def read(self, name: str, value: Any, *, ndim: int | None = None) -> Any:
        """`value` as floats, checked if it is concrete. The caller must spoil a bad traced one."""
        value = as_floats(name, value, ndim=ndim)
        if not isinstance(value, jax.core.Tracer):
            self.check(name, value, Status.OK)
        return value

    def scalar(self, name: str, value: Any, bit: Status) -> tuple[Any, Any]:
        """A numeric setting as a float scalar, and its status as in `check`."""
        value = as_floats(name, value, ndim=0)
        return value, self.check(name, value, bit)


def _extremes(value: np.ndarray) -> Iterable[Any]:
    """The least and the greatest entry, or NaN if there is one."""
    if value.size <= 2:
        return value.ravel().tolist()
    return np.minimum.reduce(value, None), np.maximum.reduce(value, None)


FINITE = Rule(lambda x: abs(x) < np.inf, "finite and not missing")
NON_NEGATIVE = Rule(lambda x: (x >= 0) & (x < np.inf), "finite and non-negative")
POSITIVE = Rule(lambda x: x > 0, "positive")
UNIT = Rule(lambda x: (x >= 0) & (x <= 1), "between 0 and 1")
OPEN_UNIT = Rule(lambda x: (x > 0) & (x < 1), "strictly between 0 and 1")


def poison(tree: Any, status: Any) -> Any:
    """Makes every float in `tree`, and its gradient, NaN where `status` has an invalid bit.

    The axes of `status` are the leading axes of each leaf.
    """
    if isinstance(status, int) and not status & INVALID:
        return tree
    # A product, since `where(ok, value, nan)` would leave a silent gradient of zero.
    factor = jnp.where(status & INVALID, jnp.nan, 1.0)

    def spoil(leaf: Any) -> Any:
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            return leaf
        return leaf * jnp.expand_dims(factor, range(factor.ndim, jnp.ndim(leaf)))

    return jax.tree.map(spoil, tree)


def as_floats(name: str, value: Any, *, ndim: int | None = None) -> Any:
    """Numbers as users hold them (lists, NumPy, pandas, integers, booleans) as a float array.

    Host data stay in NumPy, so they can still be checked inside a user's `jit`.
    """
    dtype = jax.dtypes.canonicalize_dtype(float)
    array: Any
    if isinstance(value, jax.core.Tracer):
        array = value.astype(dtype)
    elif isinstance(value, jax.Array) and value.dtype == dtype:
        array = value
    elif type(value) is float:
        array = np.asarray(value, dtype)
    elif isinstance(value, list | tuple) and not is_concrete(value):
        array = jnp.asarray(value, dtype)
    else:
        try:
            if np.iscomplexobj(value):
                raise TypeError("they must be real, not complex")
            masked = isinstance(value, np.ma.MaskedArray)
            array = np.asarray(value.astype(dtype).filled(np.nan) if masked else value, dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers, with none missing: {error}") from error
    if ndim is not None and array.ndim != ndim:
        kind = {0: "a scalar", 1: "one-dimensional"}.get(ndim, f"{ndim}-dimensional")
        raise ValueError(f"{name} must be {kind}, but has shape {array.shape}.")
    return array


def wraps_round(array: Any) -> bool:
    """Whether an array holds integers that JAX's own type for them would change."""
    if array.dtype.kind not in "iu":
        return False
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    return narrow != array.dtype and not np.array_equal(array.astype(narrow), array)


def column_names(table: Any) -> tuple[Any, ...] | None:
    """The names of the columns of a data frame or a dict, and None for anything else."""
    if isinstance(table, Mapping):
        return tuple(table)
    return tuple(table.columns) if hasattr(table, "columns") else None


def check_row_order(**columns: Any) -> None:
    """Refuses pandas objects, also within dicts, that label the same rows in different orders."""
    for name, table in list(columns.items()):
        if isinstance(table, Mapping):
            columns |= {f"{name}[{label!r}]": column for label, column in table.items()}
    indexed = [(name, value.index) for name, value in columns.items() if hasattr(value, "iloc")]
    for name, index in indexed[1:]:
        first_name, first = indexed[0]
        if not index.equals(first) and index.isin(first).all() and first.isin(index).all():
            raise ValueError(
                f"{first_name} and {name} have the same index labels in different orders. Align "
                "them with .loc, or pass .to_numpy() to match rows by position."
            )


def by_label(name: str, values: Any, labels: tuple[Any, ...] | None) -> Any:
    """`values` in the order of `labels`, if they are a pandas series whose index holds those.

    Another index is ignored if it only counts the rows, or has nothing in common with the labels.
    """
    if labels is None or not hasattr(values, "iloc"):
        return values
    if set(index := values.index.tolist()) == set(labels):
        return values.loc[list(labels)]
    if set(index) != set(range(len(index))) and set(map(str, index)) & set(map(str, labels)):
        stray = next((label for label in labels if label not in index), None)
        fault = "has others too" if stray is None else f"lacks {stray!r}"
        raise ValueError(
            f"The index of {name} looks like the labels, but {fault}. Make them equal, or pass "
            ".to_numpy() to match by position."
        )
    return values


def whole_number(name: str, value: Any, *, least: int = 1, most: int | None = None) -> int:
    """A count that fixes a shape, so it cannot be traced."""
    try:
        count = operator.index(value)
    except TypeError as error:
        raise ValueError(f"{name} must be a concrete integer, but got {value!r}.") from error
    if count < least or (most is not None and count > most):
        limits = f"at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise ValueError(f"{name} must be {limits}, but got {count:,}.")
    return count


def choose(name: str, value: Any, options: Collection[str]) -> str:
    """`value`, if it names one of the `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")
    return value


def read_key(key: Any, reason: str) -> jax.Array:
    """One random key, old style or new. `reason` finishes the sentence "A key is needed to ..."."""
    if key is None:
        raise ValueError(f"A key is needed to {reason}: pass key=jax.random.key(0).")
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        if shape == ():
            return key
    elif dtype == np.uint32 and shape in ((2,), (4,)):
        return jax.random.wrap_key_data(key, impl=GENERATOR if shape == (2,) else "rbg")
    raise ValueError(f"key must be one JAX random key, such as jax.random.key(0); got {key!r}.")


def need_key(key: Any, reason: str) -> jax.Array:
    """`read_key`, as a key of our own generator."""
    key = read_key(key, reason)
    if jax.random.key_impl(key) == GENERATOR:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), np.uint32), impl=GENERATOR)


def optional_key(key: Any) -> jax.Array | None:
    """One random key, or None."""
    return None if key is None else need_key(key, "sample")
