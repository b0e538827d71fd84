"""Whether a traced function's integers fit their type, from the range of each of its values."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

# Each is monotone in every argument on either side of zero.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "shift_left": lambda x, bits: x * 2**bits,
    "min": np.minimum,
    "max": np.maximum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "round": np.rint,
    "neg": np.negative,
    "rsqrt": lambda x: x**-0.5,
}
_AS_IN_NUMPY = "abs", "ceil", "exp", "exp2", "floor", "log", "log1p", "sqrt", "square", "tanh"
_ELEMENTWISE |= {name: getattr(np, name) for name in _AS_IN_NUMPY}
_MOVES = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "reduce_max", "rev"),
    *("reduce_min", "reshape", "slice", "sort", "split", "squeeze", "stack", "stop_gradient"),
    *("transpose", "unstack"),
}
_ARITHMETIC = {
    *("add", "cumprod", "cumsum", "dot_general", "integer_pow", "mul", "reduce_prod"),
    *("reduce_sum", "square", "sub"),
}
# A longer constant is data, whose range says too little about what is made of it.
_MOST_ENTRIES = 16


class _Span(NamedTuple):
    """A value's range, whether a traced axis moves it, and if not, a way to compute it."""

    low: float
    high: float
    moves: bool
    compute: Callable[[], Any] | None = None


def check_integers(traced: ClosedJaxpr, axes: list[np.ndarray]) -> None:
    """Raises if arithmetic that Python would do exactly could wrap round, as `n**2` does in int32.

    Args:
        traced: A function of a random key and the axes. What depends on the key is not followed.
        axes: The values of each traced axis.
    """
    with np.errstate(all="ignore"):
        _follow(traced, [None, *(_Span(*_ends(values), True) for values in axes)])


def _ends(values: Any) -> tuple[float, float]:
    return float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))


def _constant(value: Any) -> _Span | None:
    real = str(getattr(value, "dtype", "int")).startswith(("int", "float", "bool"))
    if real and 0 < np.size(value) <= _MOST_ENTRIES:
        return _Span(*_ends(np.asarray(value)), False, lambda: value)
    return None


def _follow(traced: Any, arguments: list[_Span | None]) -> list[_Span | None]:
    """The spans of the outputs, where they are known."""
    jaxpr = getattr(traced, "jaxpr", traced)
    spans = dict(zip(jaxpr.invars[::-1], arguments[::-1], strict=False))  # Loops have more.
    spans |= zip(jaxpr.constvars, map(_constant, getattr(traced, "consts", ())), strict=False)
    # Hashes and JAX's integer power let constants wrap on purpose.
    hashes = any(eqn.primitive.name == "shift_right_logical" for eqn in jaxpr.eqns)

    def read(var: Any) -> _Span | None:
        return _constant(var.val) if isinstance(var, Literal) else spans.get(var)

    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
        if name in ("jit", "custom_jvp_call") and eqn.params.get("name") != "_randint":
            body = eqn.params["jaxpr" if name == "jit" else "call_jaxpr"]
            spans |= zip(eqn.outvars, _follow(body, inputs), strict=True)
            continue
        for key in eqn.params.keys() & {"jaxpr", "body_jaxpr"} if name in ("scan", "while") else ():
            _follow(eqn.params[key], [span and span._replace(compute=None) for span in inputs])
        for body in eqn.params.get("branches", ()):
            _follow(body, [span and span._replace(compute=None) for span in inputs])
        if inputs and None not in inputs and not eqn.effects:
            for i, var in enumerate(eqn.outvars):
                spans[var] = _output(eqn, i, inputs, hashes)
    return list(map(read, jaxpr.outvars))


def _output(eqn: Any, i: int, inputs: list[Any], hashes: bool) -> _Span | None:
    dtype = str(getattr(eqn.outvars[i].aval, "dtype", ""))
    if not dtype.startswith(("int", "float", "bool")):
        return None

    def run(cast: Callable[[Any], Any] = lambda x: x, **changes: Any) -> Any:
        params = {key: changes.get(key, value) for key, value in eqn.params.items()}
        result = eqn.primitive.bind(*(cast(span.compute()) for span in inputs), **params)
        return result[i] if eqn.primitive.multiple_results else result

    moves = any(span.moves for span in inputs)
    known = all(span.compute for span in inputs) and not {"jaxpr", "body_jaxpr"} & eqn.params.keys()
    low, high = (0.0, 1.0) if dtype == "bool" else _ends(_extremes(eqn, inputs, dtype))
    if dtype.startswith("float") and not high - low < 1e200:
        return None  # The operation is one that we do not know, or its divisor may be zero.
    if dtype in ("int32", "int64") and not max(-low - 1, high) <= np.iinfo(dtype).max:
        if moves:
            raise OverflowError(f"An {dtype} made from a traced axis could overflow.")
        if not known or hashes or eqn.primitive.name not in _ARITHMETIC:
            return None
        single = np.dtype("float32")  # A range can be loose, so constants get a second look.
        low, high = _ends(np.asarray(run(np.float32, preferred_element_type=single)))
        if max(-low - 1, high) > np.iinfo(dtype).max:
            raise OverflowError(
                f"fn computes {max(low, high, key=abs):.6g} in {dtype}, where it does not fit. "
                "Multiply the integers by 1.0 first."
            )
    return _Span(low, high, moves, functools.cache(run) if known else None)


def _extremes(eqn: Any, inputs: list[_Span], dtype: str) -> Any:
    """Numbers whose range holds an operation's results."""
    name, ends = eqn.primitive.name, [np.array(span[:2]) for span in inputs]
    largest, shapes = [abs(pair).max() for pair in ends], [var.aval.shape for var in eqn.invars]
    corners = np.ix_(*(np.clip([-np.inf, -1e-300, 1e-300, np.inf], *pair) for pair in ends[:3]))
    match name:
        case "div" if dtype.startswith("int"):
            return [-largest[0], largest[0]]
        case _ if name in _ELEMENTWISE:
            return _ELEMENTWISE[name](*corners)
        case "integer_pow":
            return corners[0] ** eqn.params["y"]
        case "reduce_sum" | "cumsum" | "reduce_prod" | "cumprod":
            count = math.prod(
                shapes[0][i] for i in eqn.params.get("axes", [eqn.params.get("axis")])
            )
            if name.endswith("sum"):
                return [ends[0], ends[0] * count]
            return np.array([-1, 1]) * max(largest[0], 1.0) ** count
        case "dot_general":
            count = math.prod(shapes[0][i] for i in eqn.params["dimension_numbers"][0][0])
            return np.array([-1, 1]) * math.prod(largest) * count
        case "argmin" | "argmax":
            return [0, max(shapes[0])]
        case "rem":
            return [-largest[1], largest[1]]
        case "sin" | "cos" | "erf" | "logistic" | "sign":
            return [-1, 1]
        case "gather" | "dynamic_slice":
            return ends[0]
        case "select_n":
            return ends[1:]
    if name in _MOVES:
        return ends
    most = max(largest, default=0) if dtype.startswith("int") else np.inf
    return [-most, most]
