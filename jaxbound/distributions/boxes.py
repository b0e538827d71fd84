"""Carries any distribution through `jit` and `vmap`.

numpyro flattens only the fields that a class declares, so a user's subclass loses its parameters,
and an array count in a Multinomial is not hashable. A `Box` holds every attribute instead.
"""

import functools
import weakref
from types import FunctionType, MethodType
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform
from numpyro.distributions.util import lazy_property

from jaxbound.core import result, static
from jaxbound.core.gradients import fill
from jaxbound.core.staging import flatten
from jaxbound.distributions.draws import family_of

_BOXED = (Distribution, Transform, constraints.Constraint)
_ARRAYS = (float, np.ndarray, np.generic, jax.Array)


@result
class Box:
    """An object taken apart into its class, its fixed settings and its arrays."""

    cls: type = static()
    settings: tuple[tuple[str, Any], ...] = static()
    fields: dict[str, Any]


@result
class Sealed:
    """Boxes that stay closed when the object that holds them is boxed or opened."""

    contents: Any


@result
class _Constant:
    value: Any = static()


class _Method:
    """A bound method that takes its owner's JAX arrays first. All else is compared by value."""

    def __init__(self, method: MethodType):
        leaves, self.structure = flatten(method.__self__)
        self.function, self.holes = method.__func__, [isinstance(a, jax.Array) for a in leaves]
        self.leaves = fill(leaves, self.holes, [None] * sum(self.holes))

    def __call__(self, arrays: list[jax.Array], *args: Any, **kwargs: Any) -> Any:
        owner = self.structure.unflatten(fill(self.leaves, self.holes, arrays))
        return self.function(owner, *args, **kwargs)

    def __hash__(self) -> int:
        return hash(self.function)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Method) and self._key() == other._key()

    def _key(self) -> Any:
        values = [a.tolist() if isinstance(a, np.ndarray) else a for a in self.leaves]
        return self.function, self.structure, values


def box(value: Any) -> Any:
    """`value` as a pytree whose leaves are all numbers."""
    if isinstance(value, (*_ARRAYS, Sealed)):
        return value
    if isinstance(value, constraints.ParameterFreeConstraint):
        return _Constant(value)
    if isinstance(value, _BOXED):
        return _take_apart(value)
    # A function that holds a network's weights must not carry them into a compiled program.
    if type(value) is functools.partial and _arrays_in((value.args, value.keywords)):
        return box(Partial(value.func, *value.args, **value.keywords))
    owner = value.__self__ if isinstance(value, MethodType) else None
    if not isinstance(owner, _BOXED) and (arrays := _arrays_in(owner)):
        return Partial(_Method(value), arrays)
    if jax.tree_util.all_leaves([value]):
        return _Constant(value)
    return jax.tree.map(box, value, is_leaf=lambda node: node is not value)


def unbox(value: Any) -> Any:
    """The inverse of `box`. numpyro's own validation is off in what it returns."""
    if isinstance(value, (*_ARRAYS, Sealed)):
        return value
    if isinstance(value, _Constant):
        return value.value
    if isinstance(value, Box):
        opened: Any = object.__new__(value.cls)
        vars(opened).update(value.settings, **{k: unbox(v) for k, v in value.fields.items()})
        if isinstance(opened, Distribution):
            opened._validate_args = False
        return opened
    if jax.tree_util.all_leaves([value]):
        return value
    return jax.tree.map(unbox, value, is_leaf=lambda node: node is not value)


def box_distribution(name: str, value: Any) -> Box:
    """Boxes an argument that must be a distribution."""
    if not isinstance(value, Distribution):
        raise TypeError(f"{name} must be a numpyro distribution, but got {type(value).__name__}.")
    if hasattr(value, "as_blend") and "as_blend" not in vars(family_of(value)):
        raise TypeError(f"{name} overrides Mixture.log_prob. Subclass Distribution instead.")
    return _take_apart(value)


def holds_function(boxed: Any) -> bool:
    """Whether a box holds a function, which may close over traced arrays, as a flow's masks are."""
    nodes = jax.tree.leaves(boxed, is_leaf=lambda node: isinstance(node, _Constant | Partial))
    return any(isinstance(unbox(node), functools.partial | FunctionType) for node in nodes)


def group_alike(boxes: list[Box]) -> list[list[int]]:
    """The indices of the boxes, in groups that have one structure and so can be stacked."""
    groups: dict[Any, list[int]] = {}
    for i, boxed in enumerate(boxes):
        leaves, tree = jax.tree.flatten(boxed)
        groups.setdefault((tree, tuple(map(np.shape, leaves))), []).append(i)
    return list(groups.values())


def _arrays_in(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _take_apart(value: Any) -> Box:
    cls: Any = type(value)
    parameters, ignored = getattr(cls, "arg_constraints", ()), _ignored(cls)
    settings, fields = [], {}
    for name, item in vars(value).items():
        if name in ignored:
            continue
        if name in ("_batch_shape", "_event_shape"):
            settings.append((name, tuple(item)))
        elif name == "smooth" and cls.__name__ == "DiscreteCosineTransform":  # It branches on it.
            settings.append((name, item))
        elif isinstance(item, _ARRAYS) or (
            isinstance(item, int) and _is_parameter(value, name, parameters)
        ):
            fields[name] = item
        elif isinstance(item, list) and name in parameters:
            fields[name] = jax.numpy.asarray(item)
        elif not isinstance(item, weakref.ref):
            fields[name] = box(item)
    return Box(cls, tuple(sorted(settings)), fields)


@functools.lru_cache(maxsize=1024)
def _ignored(cls: type) -> frozenset[str]:
    """The attributes that only cache a value or switch on validation."""
    caches = (name for name in dir(cls) if isinstance(getattr(cls, name, None), lazy_property))
    return frozenset([*caches, "_validate_args"])


def _is_parameter(owner: Any, name: str, parameters: Any) -> bool:
    """Whether an integer is a number to trace, as in Normal(0, 1), and not a size."""
    if isinstance(owner, Distribution):
        return name in parameters and name not in owner.gather_pytree_aux_fields()
    return name in ("loc", "scale", "exponent", "lower_bound", "upper_bound")
