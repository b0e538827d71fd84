"""What can be read off a traced function: its identity and its size."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal


def as_function(traced: ClosedJaxpr) -> Callable[..., list[Any]]:
    """`traced` as a function that any device can run, wherever its data were placed."""
    constants = [value if is_key(value) else np.asarray(value) for value in traced.consts]
    return functools.partial(jax.core.eval_jaxpr, traced.jaxpr, constants)


def portable(text: str) -> str:
    """A printed form, less the addresses of its objects."""
    return re.sub(" at 0x[0-9a-fA-F]+", "", text)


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
