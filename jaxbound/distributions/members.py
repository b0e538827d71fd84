"""Splits a batched numpyro object into members: which axes of each parameter are batch axes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from jaxbound.core.staging import flatten
from jaxbound.distributions.batch import Shape
from jaxbound.distributions.boxes import Box, box, unbox

# The axes that one member owns in parameters that no constraint describes.
_OWN_AXES = {"_capacitance_tril": 2, "scale_tril": 2, "transition_matrix": 2, "anchor_point": 0}


def split(d: Any, declared: Shape) -> tuple[Box, Shape]:
    """A family's members, as a box whose leaves all start with the batch shape, and that shape."""
    boxed = _without_expansions(box(d))
    return _spread(_single(boxed, len(d.batch_shape)), _own_axes(boxed, 0, d), declared)


def split_transform(transform: Any, event_dims: int) -> tuple[Any, Shape]:
    """The same for a transform of events that have `event_dims` axes."""
    boxed = box(transform)
    return _spread(boxed, _transform_axes(boxed, event_dims), ())


def is_elementwise(transform: Any) -> bool:
    """Whether a transform acts on each coordinate alone."""
    always = transforms.AffineTransform | transforms.ExpTransform
    return isinstance(transform, always) or transform.domain.event_dim == 0


def mapped_axes(d: Any) -> int:
    """How many leading axes `vmap` has added to `d`, or taken away, since it was built.

    `batch_shape` is static, so it does not know. The parameters' own shapes do.
    """
    for name in ("_mixing_distribution", "base_dist"):
        if type(d).__module__.startswith("numpyro.") and name in vars(d):
            return mapped_axes(vars(d)[name])
    if hasattr(d, "mapped_axes"):
        return d.mapped_axes
    if isinstance(d, dist.Delta):
        return jnp.ndim(d.v) - d.event_dim - len(d.batch_shape)
    ranks = [
        jnp.ndim(value) - axes
        for name, value in vars(d).items()
        if isinstance(value, jax.Array) and (axes := _declared_axes(d, name)) is not None
    ]
    if not ranks and jax.tree.leaves(d):
        ranks = [jax.eval_shape(lambda: d.log_prob(jnp.zeros(d.event_shape, int))).ndim]
    return max(ranks, default=len(d.batch_shape)) - len(d.batch_shape)


def is_single(d: Any) -> bool:
    """Whether `d` is surely one distribution, and not a batch."""
    return d.batch_shape == () and mapped_axes(d) == 0


def _spread(boxed: Any, own_axes: list[int], declared: Shape) -> tuple[Any, Shape]:
    leaves, tree = flatten(boxed)
    cuts = [max(jnp.ndim(leaf) - own, 0) for leaf, own in zip(leaves, own_axes, strict=True)]
    shapes = [jnp.shape(leaf) for leaf in leaves]
    batch = np.broadcast_shapes(declared, *(s[:cut] for s, cut in zip(shapes, cuts, strict=True)))
    spread = [
        jnp.broadcast_to(leaf, batch + shape[cut:])
        for leaf, shape, cut in zip(leaves, shapes, cuts, strict=True)
    ]
    return tree.unflatten(spread), batch


def _is_box(node: Any) -> bool:
    return isinstance(node, Box)


def _map_children(function: Any, boxed: Box) -> Box:
    fields = jax.tree.map(lambda n: function(n) if _is_box(n) else n, boxed.fields, is_leaf=_is_box)
    return dataclasses.replace(boxed, fields=fields)


def _without_expansions(boxed: Box) -> Box:
    """Drops inner `expand` calls that only match the batch shape of the holder."""

    def drop(child: Box) -> Box:
        same = dict(child.settings).get("_batch_shape") == dict(boxed.settings).get("_batch_shape")
        if child.cls is dist.ExpandedDistribution and same:
            child = child.fields["base_dist"]
        return _without_expansions(child)

    return _map_children(drop, boxed)


def _batch_rank(boxed: Box) -> int:
    return len(dict(boxed.settings).get("_batch_shape", ()))


def _inner_axes(holder: Box, child: Box, own: int) -> int:
    """How many of an inner distribution's batch axes belong to one member of its holder."""
    if issubclass(holder.cls, dist.GaussianCopula) and not _event_shape(child):
        return own + 1
    return max(_batch_rank(child) - _batch_rank(holder) + own, 0)


def _event_shape(boxed: Box) -> Shape:
    return dict(boxed.settings).get("_event_shape", ())


def _single(boxed: Box, rank: int) -> Box:
    """Rewrites the static batch shapes for one member, dropping `rank` leading axes."""
    own = _batch_rank(boxed) - rank

    def child(inner: Box) -> Box:
        return _single(inner, max(_batch_rank(inner) - _inner_axes(boxed, inner, own), 0))

    settings = tuple((k, v[rank:] if k == "_batch_shape" else v) for k, v in boxed.settings)
    return dataclasses.replace(_map_children(child, boxed), settings=settings)


def _own_axes(boxed: Box, own: int, d: Any) -> list[int]:
    """For each leaf, the trailing axes that one member owns. `own` batch axes of `d` are inner."""
    axes: list[int] = []
    for name, field in sorted(boxed.fields.items()):
        for node in jax.tree.leaves(field, is_leaf=_is_box):
            if not _is_box(node):
                known = _declared_axes(d, name)
                axes.append(own + (_infer_axes(d, name, node) if known is None else known))
            elif issubclass(node.cls, dist.Distribution):
                axes += _own_axes(node, _inner_axes(boxed, node, own), unbox(node))
            elif issubclass(node.cls, transforms.Transform):
                axes += _transform_axes(node, own + d.event_dim)
            else:  # The ends of a support.
                axes += [own + d.event_dim] * len(jax.tree.leaves(node))
    return axes


def _declared_axes(d: Any, name: str) -> int | None:
    if isinstance(d, dist.MatrixNormal):  # It declares its loc as a vector.
        return 2
    if isinstance(d, dist.GaussianCopula) and name.startswith("concentration"):
        return 1
    constraint = d.arg_constraints.get(name)
    if constraint is None:
        return None
    if constraints.is_dependent(constraint) and constraint._event_dim is NotImplemented:
        return None
    return constraint.event_dim


def _infer_axes(d: Any, name: str, value: Any) -> int:
    """The own axes of a parameter with no constraint, where only one reading fits the shapes."""
    shape, batch = jnp.shape(value), tuple(d.batch_shape)
    if type(d).__module__.startswith("numpyro.") and name in _OWN_AXES:
        return _OWN_AXES[name]
    if not batch:
        return len(shape)

    def fits(own: int) -> bool:
        leading = shape[: len(shape) - own]
        pairs = zip(reversed(leading), reversed(batch), strict=False)
        return len(leading) <= len(batch) and all(size in (1, full) for size, full in pairs)

    readings = [own for own in range(len(shape) + 1) if fits(own)]
    if d.event_shape and len(readings) > 1 and shape[-readings[1]] in d.event_shape:
        raise ValueError(
            f"Cannot tell which axes of {type(d).__name__}.{name}, of shape {shape}, are batch "
            f"axes. Declare it in arg_constraints, for example as constraints.real_vector."
        )
    return readings[0]


def _transform_axes(boxed: Any, event_dims: int) -> list[int]:
    elementwise = is_elementwise(unbox(boxed))
    axes = []
    for path, leaf in jax.tree.leaves_with_path(boxed):
        name = getattr(path[-1], "key", "")
        known = _OWN_AXES.get(name, 1 if name in ("loc", "initial_value") else jnp.ndim(leaf))
        axes.append(event_dims if elementwise else known)
    return axes
