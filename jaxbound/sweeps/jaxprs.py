"""What can be read off a traced function: its identity, its size and whether its integers fit."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal


def as_function(traced: ClosedJaxpr) -> Callable[..., list[Any]]:
    """`traced` as a function that any device can run, wherever its data were placed."""
    constants = [value if is_key(value) else np.asarray(value) for value in traced.consts]
    return functools.partial(jax.core.eval_jaxpr, traced.jaxpr, constants)


def constants_digest(traced: ClosedJaxpr) -> str:
    """A hash of the data that the function closes over, which its printed form leaves out."""
    digest = hashlib.sha256()
    for part in _nested(traced):
        atoms = [
            *(v for eqn in part.eqns for v in eqn.invars),
            *getattr(part, "jaxpr", part).outvars,
        ]
        literals = [atom.val for atom in atoms if isinstance(atom, Literal)]
        for value in [*getattr(part, "consts", ()), *literals]:
            data = jax.random.key_data(value) if is_key(value) else value
            digest.update(np.asarray(data).tobytes())
    return digest.hexdigest()


def largest_array_bytes(traced: ClosedJaxpr) -> int:
    """The size of the largest array that the function computes."""
    arrays = (v.aval for part in _nested(traced) for eqn in part.eqns for v in eqn.outvars)
    return max((a.size * a.dtype.itemsize for a in arrays if hasattr(a, "dtype")), default=0)


def is_key(value: Any) -> bool:
    """Whether `value` is an array of random keys."""
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def integers_may_overflow(traced: ClosedJaxpr, largest: list[float | None]) -> bool:
    """Whether arithmetic that Python would do exactly could wrap round, as `n**2` does in int32.

    Args:
        traced: The function.
        largest: For each argument, its largest magnitude if it is an integer axis, or None.
    """
    arguments = zip(traced.jaxpr.invars, largest, strict=True)
    bounds = {var: bound for var, bound in arguments if bound is not None}
    for eqn in traced.eqns:
        inputs = [_bound(var, bounds) for var in eqn.invars]
        if not inputs or None in inputs:
            continue
        for var in eqn.outvars:
            if (dtype := getattr(var.aval, "dtype", np.bool_)) in (np.int32, np.int64):
                bounds[var] = _grow(eqn, inputs)
                if bounds[var] > np.iinfo(dtype).max:
                    return True
    return False


def _bound(var: Any, bounds: dict[Any, float]) -> float | None:
    if isinstance(var, Literal):
        return abs(float(var.val)) if np.ndim(var.val) == 0 and np.isrealobj(var.val) else None
    return bounds.get(var)


def _grow(eqn: Any, inputs: list[Any]) -> float:
    """A bound on the magnitude of an integer operation's result, from those of its inputs."""
    match eqn.params.get("name", eqn.primitive.name):
        case "add" | "sub":
            return sum(inputs)
        case "mul":
            return math.prod(inputs)
        case "integer_pow":
            return _power(inputs[0], eqn.params["y"])
        case "shift_left":
            return inputs[0] * _power(2, inputs[1])
        case "remainder":
            return inputs[1]
    return max(inputs)


def _power(base: float, exponent: float) -> float:
    return 2 ** min(exponent * math.log2(max(base, 1)), 64)


def _nested(traced: Any) -> Iterator[Any]:
    """`traced` and the bodies of its loops, branches and inner jits, once each."""
    waiting, seen = [traced], set()
    while waiting:
        part = waiting.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            for value in (value for eqn in part.eqns for value in eqn.params.values()):
                members = value if isinstance(value, tuple) else (value,)
                waiting.extend(member for member in members if hasattr(member, "eqns"))
