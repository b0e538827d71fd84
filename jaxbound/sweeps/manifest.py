"""A sweep's definition as JSON. Every release must read every version that was ever written."""

import hashlib
import json
import reprlib
from typing import Any

import numpy as np

from jaxbound.sweeps.axes import label_of
from jaxbound.sweeps.results import Definition, Output

FORMAT = "jaxbound-sweep"
VERSION = 1

_WORDING = {
    "function": "function name",
    "seed": "key",
    "x64": "jax_enable_x64 setting",
    "axes": "grid",
    "replicates": "number of replicates",
    "outputs": "output structure",
}


def encode(definition: Definition) -> dict[str, Any]:
    """The definition in the types that JSON holds."""
    return {
        "function": definition.function,
        "seed": definition.seed,
        "x64": definition.x64,
        "axes": [
            {"name": name, "dtype": _dtype_name(labels), "values": labels.tolist()}
            for name, labels in definition.axes.items()
        ],
        "replicates": definition.replicates,
        "outputs": [
            {"name": name, "dtype": dtype.name, "shape": shape}
            for name, (shape, dtype) in definition.outputs.items()
        ],
    }


def decode(fields: dict[str, Any]) -> Definition:
    """The inverse of `encode`."""
    return Definition(
        fields["function"],
        fields["seed"],
        fields["x64"],
        {axis["name"]: _labels(axis["values"], axis["dtype"]) for axis in fields["axes"]},
        fields["replicates"],
        {o["name"]: Output(tuple(o["shape"]), np.dtype(o["dtype"])) for o in fields["outputs"]},
    )


def identity(definition: Definition) -> str:
    """A hash of the definition."""
    return hashlib.sha256(json.dumps(encode(definition)).encode()).hexdigest()


def difference(stored: Definition, wanted: Definition) -> str | None:
    """The first thing in which two sweeps differ, in words."""
    there, here = encode(stored), encode(wanted)
    for field, wording in _WORDING.items():
        old, new = there[field], here[field]
        if _same(old, new):
            continue
        if field in ("axes", "outputs") and len(old) == len(new):
            old, new = next(pair for pair in zip(old, new, strict=True) if not _same(*pair))
        return f"another {wording}: {reprlib.repr(old)} there, and {reprlib.repr(new)} here"
    return None


def _same(first: Any, second: Any) -> bool:
    return json.dumps(first) == json.dumps(second)  # Unlike ==, NaN equals NaN and 1 is not True.


def _dtype_name(labels: np.ndarray) -> str:
    return "str" if labels.dtype.kind == "U" else labels.dtype.name


def _labels(values: list[Any], dtype: str) -> np.ndarray:
    if dtype == "object":
        return np.fromiter(map(label_of, values), object, len(values))
    return np.array(values, dtype)
