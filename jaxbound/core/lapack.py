"""Keeps batches of matrix factorisations from deadlocking the CPU's thread pool.

jaxlib 0.10.2 shares a batch among the pool's threads and waits for them on one of
those threads. When as many batches run at once as there are threads, none finishes. A batch of
under 200,000 operations is not shared, so larger ones are lowered as a loop over such groups.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.extend.core import primitives
from jax.interpreters import mlir

_OPERATIONS = 200_000
_SHARED = (primitives.triangular_solve_p, primitives.cholesky_p, primitives.lu_p)


def in_small_groups(context: Any) -> Any:
    """A lowering context in which no factorisation or solve waits for other threads."""
    module = context.module_context
    settings = module.lowering_parameters
    if jax.__version_info__ >= (0, 11, 2) or tuple(module.platforms) != ("cpu",):
        return context
    usual = settings.override_lowering_rules or ()
    rules = tuple((p, functools.partial(_lower, p, usual)) for p in _SHARED if p not in dict(usual))
    return _with_rules(context, (*usual, *rules))


def _with_rules(context: Any, rules: Any) -> Any:
    module = context.module_context
    settings = dataclasses.replace(module.lowering_parameters, override_lowering_rules=rules)
    return context.replace(module_context=module.replace(lowering_parameters=settings))


def _lower(primitive: Any, usual: Any, context: Any, *operands: Any, **params: Any) -> Any:
    def grouped(*matrices: jax.Array) -> Any:
        *batch, _, size = matrices[0].shape
        group = _OPERATIONS // max(size * math.prod(matrices[-1].shape[-2:]), 1)
        if math.prod(batch) <= max(group, 1):
            return primitive.bind(*matrices, **params)
        rows = [jax.lax.collapse(matrix, 0, len(batch)) for matrix in matrices]
        out = jax.lax.map(
            lambda row: primitive.bind(*row, **params), rows, batch_size=group or None
        )
        return jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), out)

    rule = mlir.lower_fun(grouped, multiple_results=primitive.multiple_results)
    return rule(_with_rules(context, usual), *operands)
