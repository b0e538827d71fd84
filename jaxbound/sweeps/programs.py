"""Traces the user's function, and finds the axes whose values it must know while it is traced."""

import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxbound.core import wraps_round
from jaxbound.core.checks import GENERATOR
from jaxbound.core.jaxprs import constants_digest, is_key, portable
from jaxbound.sweeps.axes import Axis, label_of
from jaxbound.sweeps.overflow import check_integers

MOST_PROGRAMS = 5_000

# For each axis, the position of its static value, or None where it is traced.
Place = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Program:
    """The function for one choice of static values: (key, *traced values) -> outputs.

    Equal programs share a compilation. Every sweep traces afresh, so unlike under `jax.jit`, a
    global variable that has changed since the last call is never stale.
    """

    traced: ClosedJaxpr = dataclasses.field(compare=False)
    fn: Callable[..., Any] = dataclasses.field(compare=False)  # Keeps `fn_id` from being reused.
    fn_id: int  # Callbacks can differ between functions that print alike.
    names: tuple[str, ...]
    text: str
    constants: str

    @property
    def outputs(self) -> dict[str, Any]:
        """The shape and dtype of each output."""
        return dict(zip(self.names, self.traced.out_avals, strict=True))


def trace_grid(
    fn: Callable[..., Any], axes: list[Axis], static: Collection[str]
) -> dict[Place, Program]:
    """A program for each combination of static values, with as few static axes as `fn` allows."""
    names = [axis.name for axis in axes]
    if unknown := [name for name in static if name not in names]:
        raise ValueError(f"static names {unknown[0]!r}, but the grid's axes are {names}.")
    fixed = {i for i, axis in enumerate(axes) if axis.numbers is None or axis.name in static}
    attempts: dict[Place, Program | Exception] = {}

    def attempt(place: Place) -> Program | Exception:
        if place not in attempts:
            try:
                attempts[place] = _trace(fn, axes, place)
            except Exception as error:  # Code that needs a concrete value fails in many ways.
                attempts[place] = error
        return attempts[place]

    cause = None
    while True:
        _refuse_too_many([axes[i] for i in sorted(fixed)], cause)
        choices = [range(len(axis)) if i in fixed else [None] for i, axis in enumerate(axes)]
        programs = {}
        for place in itertools.product(*choices):
            outcome = attempt(place)
            if isinstance(outcome, Exception):
                fixed, cause = _needed_axes(attempt, axes, place), outcome
                break
            programs[place] = outcome
        else:
            return programs


def fingerprint(programs: Collection[Program]) -> str:
    """A hash of what is computed, equal between runs under one version of JAX."""
    digest = hashlib.sha256()
    for program in programs:
        digest.update((portable(program.text) + program.constants).encode())
    return digest.hexdigest()


def describe(axes: list[Axis], place: Place) -> str:
    """The static values at `place`, as in a call."""
    chosen = [(axis, i) for axis, i in zip(axes, place, strict=True) if i is not None]
    return ", ".join(f"{axis.name}={label_of(axis.labels[i])!r}" for axis, i in chosen)


def _needed_axes(
    attempt: Callable[[Place], Program | Exception], axes: list[Axis], failed: Place
) -> set[int]:
    """The static axes with which `fn` can be traced, where it could not at `failed`.

    Fixing them all is the last resort, since plain numbers fail in their own ways: `1 / 0.0`
    raises, and `0.5` has no `astype`.
    """
    free = sorted((i for i, p in enumerate(failed) if p is None), key=lambda i: -len(axes[i]))
    integers = {i for i in free if axes[i].labels.dtype.kind == "i"}
    guesses = [integers, *({i} for i in reversed(free)), *(integers | {i} for i in reversed(free))]
    guesses += [*(set(free) - {i} for i in free), set(free)]

    def fixing(chosen: set[int]) -> Place:
        return tuple(0 if i in chosen else position for i, position in enumerate(failed))

    errors = []
    for chosen in guesses:
        outcome = attempt(fixing(chosen))
        if not isinstance(outcome, Exception):
            for i in free:  # Longest first, frees each axis that can be freed.
                if not isinstance(attempt(fixing(chosen - {i})), Exception):
                    chosen = chosen - {i}
            return {i for i, position in enumerate(fixing(chosen)) if position is not None}
        errors.append((outcome, fixing(chosen)))
    # The fault is the function's own. Show it, and not a complaint about tracing.
    own = (pair for pair in errors if not re.search("trace[dr]", str(pair[0]), re.IGNORECASE))
    error, place = next(own, errors[-1])
    error.add_note(f"Raised while jb.sweep traced fn({describe(axes, place)}).")
    raise error


def _refuse_too_many(fixed: list[Axis], cause: Exception | None) -> None:
    count = math.prod(map(len, fixed))
    if count > MOST_PROGRAMS:
        raise ValueError(
            f"This sweep needs {count:,} compilations, one for each combination of "
            f"{[axis.name for axis in fixed]}, and the limit is {MOST_PROGRAMS:,}. An axis of "
            "numbers needs only one if fn uses it in JAX operations alone: jnp.where in place of "
            "if, jnp in place of math or NumPy, and a mask in place of a shape."
        ) from cause


def _trace(fn: Callable[..., Any], axes: list[Axis], place: Place) -> Program:
    placed = list(zip(axes, place, strict=True))
    static = {axis.name: axis.value(i) for axis, i in placed if i is not None}
    free: dict[str, Any] = {axis.name: axis.numbers for axis, i in placed if i is None}
    names: list[str] = []

    def cell(key: jax.Array, *values: jax.Array) -> list[jax.Array]:
        outputs = _named_arrays(fn(key, **static, **dict(zip(free, values, strict=True))))
        names.extend(outputs)
        return list(outputs.values())

    examples = [jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in free.values()]
    key = jax.ShapeDtypeStruct((), jax.random.key_dtype(GENERATOR))
    traced = jax.make_jaxpr(cell)(key, *examples)
    check_integers(traced, list(free.values()))
    text = f"{traced} {jax.threefry_partitionable.value}"  # It changes draws, but is not printed.
    return Program(traced, fn, id(fn), tuple(names), text, constants_digest(traced))


def _named_arrays(returned: Any) -> dict[str, jax.Array]:
    """The function's outputs, with nested ones under dotted names."""
    if not isinstance(returned, Mapping):
        raise ValueError(
            f'fn must return a dict of arrays, such as {{"error": x}}, but returned {returned!r}.'
        )
    arrays = {}
    for outer, tree in returned.items():
        if not isinstance(outer, str):
            raise ValueError(f"An output's name must be a string, but fn returned {outer!r}.")
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_list_of_numbers):
            inner = jax.tree_util.keystr(path, simple=True, separator=".")
            name = f"{outer}.{inner}" if path else outer
            if name in arrays:
                raise ValueError(f"fn returns two outputs named {name!r}. Rename one.")
            arrays[name] = _as_array(name, leaf)
    if not arrays:
        raise ValueError("fn must return at least one array, but its dict holds none.")
    return arrays


def _is_list_of_numbers(tree: Any) -> bool:
    return type(tree) in (list, tuple) and jax.tree_util.all_leaves(tree)


def _as_array(name: str, leaf: Any) -> jax.Array:
    for part in jax.tree.leaves(leaf):
        if isinstance(part, np.ndarray | np.generic) and wraps_round(part):
            narrow = jax.dtypes.canonicalize_dtype(part.dtype)
            raise OverflowError(f"Output {name!r} does not fit in {narrow}. Multiply it by 1.0.")
    try:
        array = jnp.asarray(leaf)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Output {name!r} must be an array of numbers: {error}") from error
    if is_key(array):
        raise ValueError(f"Output {name!r} is a random key. Return jax.random.key_data of it.")
    is_native = array.dtype.type.__module__ == "numpy"  # Such as bfloat16 is not.
    return array if is_native else array.astype(np.float32)
