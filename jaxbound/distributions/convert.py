"""Turns numpyro distributions into laws. This is where their wrappers and quirks end."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import transforms

from jaxbound.core.gradients import safe_log
from jaxbound.core.staging import in_float64
from jaxbound.distributions import members, simplex
from jaxbound.distributions.batch import Batch, Shape, common_shape
from jaxbound.distributions.blend import Blend
from jaxbound.distributions.boxes import Box, box, unbox
from jaxbound.distributions.draws import builtin_name
from jaxbound.distributions.family import Family
from jaxbound.distributions.finite import Point, Table
from jaxbound.distributions.law import ATOM, Traits
from jaxbound.distributions.wrappers import Fold, Image, Product

_NO_DENSITY = {
    "ImproperUniform": "it does not integrate to one",
    "Unit": "it is a factor, not a distribution",
    "MaskedDistribution": "a masked log_prob is not a normalised density",
    "LeftCensoredDistribution": "its log_prob is a likelihood, not a normalised density",
    "RightCensoredDistribution": "its log_prob is a likelihood, not a normalised density",
    "IntervalCensoredDistribution": "its log_prob is a likelihood, not a normalised density",
    "TruncatedPolyaGamma": "its log_prob is a truncated series that does not integrate to one",
}
_CHAINS = transforms.ComposeTransform, transforms.IndependentTransform


def as_laws(boxed: Box, dtype: str) -> Batch:
    """The laws of a boxed distribution. `dtype` is the precision of the work inside mixtures."""
    return _laws(unbox(jax.tree.map(_widen, boxed)), dtype)


@jax.jit
def is_valid(boxed: Box) -> jax.Array:
    """Whether each member of a boxed distribution has its parameters in range."""
    return in_float64(lambda b: as_laws(b, "float64").map(lambda law: law.valid()), boxed)


def stacked_laws(boxed: Box, dtype: str) -> Batch:
    """The same for a box whose leaves all have one more leading axis than the box knows of."""
    inner = jax.vmap(lambda one: as_laws(one, dtype))(boxed)
    return Batch(inner.law, (len(jax.tree.leaves(boxed)[0]), *inner.shape))


def blend(stacks: list[Batch], weights: jax.Array, dtype: str) -> Batch:
    """Mixes over the last batch axis of each stack, with weights along their own last axis."""
    shapes = {f"component group {i}": stack.shape[:-1] for i, stack in enumerate(stacks)}
    shape = common_shape(**shapes, weights=weights.shape[:-1])
    laws = [stack.broadcast((*shape, stack.shape[-1])).law for stack in stacks]
    weights = jnp.broadcast_to(weights, (*shape, weights.shape[-1]))
    return Batch(Blend.of(laws, [stack.shape[-1] for stack in stacks], weights, dtype), shape)


def simplify(batch: Batch) -> Batch:
    """Replaces a mixture by a simpler law that equals it, if there is one."""
    return Batch(batch.law.simplified(), batch.shape) if isinstance(batch.law, Blend) else batch


def _widen(leaf: Any) -> Any:
    """Integers in 64 bits. Narrower ones wrap round, and their quotients are only float32."""
    return (
        jnp.asarray(leaf).astype(int)
        if jnp.issubdtype(jnp.result_type(leaf), jnp.integer)
        else leaf
    )


def _laws(d: Any, dtype: str) -> Batch:
    extra, boxed = members.mapped_axes(d), box(d)
    if extra > 0 and len({jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(boxed)}) == 1:
        return stacked_laws(boxed, dtype)
    inner = functools.partial(_laws, dtype=dtype)
    declared = tuple(d.batch_shape)[max(-extra, 0) :]
    if hasattr(d, "as_blend"):
        return simplify(d.as_blend(dtype))

    match name := builtin_name(d):
        case "MaskedDistribution" if d._mask is True:
            return inner(d.base_dist)
        case _ if name in _NO_DENSITY:
            raise ValueError(f"{name} has no divergence: {_NO_DENSITY[name]}.")
        case "ExpandedDistribution":
            base = inner(d.base_dist)
            return base.broadcast(np.broadcast_shapes(base.shape, declared))
        case "Independent":
            batch = inner(d.base_dist)
            for _ in range(d.reinterpreted_batch_ndims):
                batch = Batch(Product.of(batch.law, batch.shape[-1]), batch.shape[:-1])
            return batch
        case "TransformedDistribution":
            return functools.reduce(_transform, single_transforms(d.transforms), inner(d.base_dist))
        case "FoldedDistribution":
            return _transform(inner(d.base_dist), transforms.AbsTransform())
        case "_MixtureBase":
            if isinstance(d, dist.MixtureSameFamily):
                stacks = [inner(d.component_distribution)]
            else:
                stacks = [_stack_of_one(inner(part)) for part in d.component_distributions]
            return simplify(blend(stacks, inner(d.mixing_distribution).law.probs, dtype))
        case "ZeroInflatedProbs" | "ZeroInflatedLogits":
            return _with_zero(inner(d.base_dist), d.gate, dtype)
        case "HurdleProbs" if not d._is_discrete:
            return _with_zero(inner(d.base_dist), d.gate, dtype)
        case "CategoricalProbs":
            return _tables(Table.from_probs(d.probs * 1.0))
        case "CategoricalLogits":
            return _tables(Table.from_logits(d.logits * 1.0))
        case "BernoulliProbs":
            probs = [1.0 - d.probs, 1.0 * d.probs]
            probs = [p * jnp.where((d.probs >= 0) & (d.probs <= 1), 1, jnp.nan) for p in probs]
            return _tables(Table.of_coin(probs, [safe_log(p) for p in probs]))
        case "BernoulliLogits":
            logs = [jax.nn.log_sigmoid(sign * d.logits) for sign in (-1.0, 1.0)]
            return _tables(Table.of_coin([jnp.exp(a) for a in logs], logs))
        case "Delta":
            return _points(d.v * 1.0, d.log_density, tuple(d.event_shape))
        case _ if "Truncated" in name:  # An optimiser that moves an end leaves the support behind.
            for own, bound in (("low", "lower_bound"), ("high", "upper_bound")):
                if own in vars(d):
                    setattr(d._support, bound, vars(d)[own])
    member, shape = members.split(d, () if extra or _has_parameters(d) else declared)
    return Batch(Family(Family.traits_of(d), member, jnp.ones(shape, bool)), shape)


def _has_parameters(d: Any) -> bool:
    """Whether the batch shape can be read off the parameters, which also know of any slicing."""
    return bool(builtin_name(d) and d.arg_constraints and not hasattr(d, "base_dist"))


def _tables(table: Table) -> Batch:
    return Batch(table, table.probs.shape[:-1])


def _points(at: jax.Array, log_mass: Any, event_shape: Shape) -> Batch:
    shape = at.shape[: at.ndim - len(event_shape)]
    traits = Traits(event_shape, frozenset([ATOM]), atoms=1)
    return Batch(Point(traits, at, jnp.broadcast_to(log_mass, shape)), shape)


def _stack_of_one(batch: Batch) -> Batch:
    return batch.reshape((*batch.shape, 1))


def _with_zero(base: Batch, gate: Any, dtype: str) -> Batch:
    stacks = [_stack_of_one(_tables(Table.from_probs(jnp.ones(1)))), _stack_of_one(base)]
    return blend(stacks, jnp.stack([1.0 * gate, 1.0 - gate], -1), dtype)


def single_transforms(chain: Any) -> Iterator[Any]:
    """The single transforms in a chain."""
    for transform in chain:
        if isinstance(transform, transforms.ComposeTransform):
            yield from single_transforms(transform.parts)
        elif isinstance(transform, transforms.IndependentTransform):
            yield from single_transforms([transform.base_transform])
        elif isinstance(inner := vars(transform).get("_inv"), _CHAINS):
            yield from (step.inv for step in reversed([*single_transforms([inner])]))
        elif not isinstance(transform, transforms.IdentityTransform):
            yield transform


def _transform(base: Batch, transform: Any) -> Batch:
    if isinstance(transform, transforms.AbsTransform):
        return Batch(Fold.of(base.law), base.shape)
    transform = simplex.accurate(transform)
    event_shape, elementwise = base.law.traits.event_shape, members.is_elementwise(transform)
    bijection = Batch(*members.split_transform(transform, len(event_shape)))
    if not elementwise:
        one = jax.tree.map(lambda a: a[(0,) * len(bijection.shape)], bijection.law)
        event_shape = jax.eval_shape(unbox(one), jnp.zeros(event_shape)).shape
    shape = common_shape(base=base.shape, transform=bijection.shape)
    parts = base.broadcast(shape).law, bijection.broadcast(shape).law
    return Batch(Image.of(*parts, event_shape, elementwise), shape)
