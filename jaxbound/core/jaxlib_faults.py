"""Steps around faults of jaxlib on the CPU, in any code that is staged.

Version 0.12 multiplies a matrix by one vector several times more slowly than by two. As for 0.10.2:

- It can give wrong numbers, past the first thousand rows or so, when it fuses a narrow matrix
  product or a sum of products with a later step.
- Its threads race, and count some terms twice, when they sum a broadcast over several axes at once.
- It shares a batch of solves among the pool's threads, and waits for them on one of those threads.
  When as many batches run at once as there are threads, none finishes.
- It takes float64 logarithms one at a time, which also stops it vectorising the steps beside them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives
from jax.interpreters import mlir

from jaxbound.core import logarithm

_SAFE_ROWS = 512
_UNSHARED_TERMS = 8192
_UNSHARED_OPERATIONS = 200_000
_FEW_ENTRIES = 2**14
_FEW_LOGS = 512  # These are not worth the time to compile a polynomial.
_SHORT_ROW = 16  # XLA vectorises along the last axis only.


def unfused(product: jax.Array) -> jax.Array:
    """A sum of products, kept out of the kernel that uses it by rounding to its own precision."""
    info = jnp.finfo(product.dtype)
    return jax.lax.reduce_precision(product, info.nexp, info.nmant)


def _fenced(primitive: Any, *operands: jax.Array, **params: Any) -> jax.Array:
    """A product that states its precision is a tuned one, which is fenced by hand if need be."""
    out = primitive.bind(*operands, **params)
    exposed = out.size > _SAFE_ROWS and jnp.issubdtype(out.dtype, jnp.floating)
    return unfused(out) if exposed and params.get("precision") is None else out


def _axis_by_axis(primitive: Any, x: jax.Array, *, axes: Any, **params: Any) -> jax.Array:
    """A large sum over several axes, with the longest taken first and on its own."""
    long = [axis for axis in axes if x.shape[axis] > 1]
    if len(long) < 2 or x.size <= _UNSHARED_TERMS or not jnp.issubdtype(x.dtype, jnp.floating):
        return _fenced(primitive, x, axes=axes, **params)
    first = max(long, key=lambda axis: x.shape[axis])
    rest = tuple(axis - (axis > first) for axis in axes if axis != first)
    return _axis_by_axis(primitive, unfused(x.sum(first)), axes=rest, **params)


def _grouped(primitive: Any, *matrices: jax.Array, **params: Any) -> Any:
    """A batch of solves or factorisations, as a loop over groups too small to be shared."""
    *batch, _, size = matrices[0].shape
    group = _UNSHARED_OPERATIONS // max(size * math.prod(matrices[-1].shape[-2:]), 1)
    if math.prod(batch) <= max(group, 1):
        return primitive.bind(*matrices, **params)
    rows = [jax.lax.collapse(matrix, 0, len(batch)) for matrix in matrices]
    out = jax.lax.map(lambda row: primitive.bind(*row, **params), rows, batch_size=group or None)
    return jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), out)


def _vectorised(primitive: Any, x: jax.Array, **params: Any) -> jax.Array:
    """Many float64 logarithms, in plain arithmetic."""
    if x.dtype != jnp.float64 or x.size <= _FEW_LOGS or x.squeeze().shape[-1] < _SHORT_ROW:
        return primitive.bind(x, **params)
    return logarithm.log(x) if primitive is primitives.log_p else logarithm.log1p(x)


def _two_rows(primitive: Any, *operands: jax.Array, **params: Any) -> jax.Array:
    """A large product with a vector, as the sum of those with two copies of half of it."""
    summed, batch = params["dimension_numbers"]
    free = [a.ndim - len(s) - len(b) for a, s, b in zip(operands, summed, batch, strict=True)]
    side = free.index(min(free))
    vector, matrix = operands[side], operands[1 - side]
    entries = math.prod(
        size for axis, size in enumerate(matrix.shape) if axis not in batch[1 - side]
    )
    floats = jnp.issubdtype(vector.dtype, jnp.floating)
    if free[side] or not (free[1 - side] and floats) or entries < _FEW_ENTRIES:
        return primitive.bind(*operands, **params)
    halves = vector[..., None] * jnp.full(2, 0.5, vector.dtype)
    out = primitive.bind(*((matrix, halves) if side else (halves, matrix)), **params)
    return out.sum(-1 if side else len(batch[0]))


_REMEDIES: dict[Any, Callable[..., Any]] = {}
if jax.__version_info__ < (0, 11, 2):
    _REMEDIES = {
        primitives.dot_general_p: _fenced,
        primitives.reduce_sum_p: _axis_by_axis,
        primitives.triangular_solve_p: _grouped,
        primitives.cholesky_p: _grouped,
        primitives.lu_p: _grouped,
        primitives.log_p: _vectorised,
        primitives.log1p_p: _vectorised,
    }
elif jax.__version_info__ >= (0, 12):
    _REMEDIES = {primitives.dot_general_p: _two_rows}


def with_remedies(context: Any) -> Any:
    """A lowering context in which the primitives that are exposed take their remedies."""
    module = context.module_context
    if tuple(module.platforms) != ("cpu",):
        return context
    usual = module.lowering_parameters.override_lowering_rules or ()

    def lower(primitive: Any, context: Any, *operands: Any, **params: Any) -> Any:
        remedy = functools.partial(_REMEDIES[primitive], primitive, **params)
        rule = mlir.lower_fun(remedy, multiple_results=primitive.multiple_results)
        return rule(_with_rules(context, usual), *operands)

    rules = [(p, functools.partial(lower, p)) for p in _REMEDIES if p not in dict(usual)]
    return _with_rules(context, (*usual, *rules))


def _with_rules(context: Any, rules: Any) -> Any:
    module = context.module_context
    settings = dataclasses.replace(module.lowering_parameters, override_lowering_rules=rules)
    return context.replace(module_context=module.replace(lowering_parameters=settings))
