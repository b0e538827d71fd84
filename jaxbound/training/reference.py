"""The distribution q that training pulls the predictor p toward, evaluated once on fixed points.

Both TV(p, q) = E_q[(1 - p/q)₊] and KL(q‖p) = E_q[-log(p/q)] are means over q. With the points and
q's density stored, a step evaluates only p, so its cost does not depend on the number of tasks.
And since each term already holds the density of the whole barycenter, any random subset of the
terms is unbiased.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution

from jaxbound.core import need_key, result, static
from jaxbound.core.gradients import graft, refuse_gradient, spoil
from jaxbound.core.staging import in_float64
from jaxbound.distributions.batch import Batch, common_shape, map_members
from jaxbound.distributions.boxes import Box, box_distribution
from jaxbound.distributions.convert import as_laws
from jaxbound.distributions.finite import Table
from jaxbound.distributions.law import ATOM, CONTINUOUS, VANISHING, Law, Traits, take
from jaxbound.divergences import methods
from jaxbound.divergences.integrands import TV
from jaxbound.divergences.sampling import Design
from jaxbound.epistemic.binning import on_bins, require_categorical

_LARGEST = 1e30  # Of the log ratios.
_ABSENT = -200.0  # The log ratio where p has no density: below any that float32 underflow gives.
_UNDERFLOW = -660.0  # Integrated bin masses keep no gradient below this log.


class Nodes(NamedTuple):
    """N points for each covariate point, with weights that sum to one and q's log density."""

    bits: jax.Array  # The points in float64, as pairs of integers, which survive in float32 code.
    kinds: jax.Array
    weights: jax.Array
    log_density: jax.Array


class Comparison(NamedTuple):
    """A predictor beside the reference, with an entry for each node of each covariate point."""

    log_ratio: jax.Array
    weights: jax.Array  # They sum to one over all axes.
    outside: jax.Array  # How far the nodes lie beyond a support that can move, on average.
    exact_tv: jax.Array | None  # Fixed points cannot see a moving end, so then TV is integrated.

    def tv(self) -> jax.Array:
        """TV(p, q), averaged over the covariate points."""
        if self.exact_tv is not None:
            return self.exact_tv
        return -(self.weights * jnp.expm1(self.log_ratio * (self.log_ratio < 0))).sum()

    def smooth_tv(self, width: jax.Array) -> jax.Array:
        """TV with its kink at p = q rounded off, over this width of p/q."""
        shortfall = -jnp.expm1(jnp.minimum(self.log_ratio, 3))
        return (self.weights * width * jax.nn.softplus(shortfall / width)).sum()

    def warm_loss(self) -> jax.Array:
        """log(1 + KL(q‖p)), kept finite. Its gradient neither vanishes nor explodes far from q."""
        kl = self.outside - (self.weights * self.log_ratio).sum()
        return jnp.where(kl < 0, kl, jnp.log1p(jnp.abs(kl)))

    def live_mass(self) -> jax.Array:
        """The mass of p where p < q, which is all that carries the gradient of TV."""
        return (self.weights * jnp.where(self.log_ratio < 0, jnp.exp(self.log_ratio), 0)).sum()


@result
class Reference:
    """q on its nodes. `points` picks covariate points, along their first axis, if it is set."""

    nodes: Nodes
    distribution: Box | None  # Histograms leave it out, so any number of them share a program.
    edges: Any
    key: Any
    points: Any
    traits: Traits = static()
    options: methods.Options = static()
    coded: bool = static(default=False)  # Whether the outcomes are codes for categories.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the covariate points."""
        return self.nodes.weights.shape[:-1]

    @property
    def is_table(self) -> bool:
        """Whether the nodes are all of q's outcomes, so that sums over them are exact."""
        return _is_table(self.traits)

    def at(self, points: Any) -> "Reference":
        """The reference on some of its covariate points."""
        if self.shape == ():
            raise ValueError("The tasks have no covariate axis to take a minibatch of.")
        nodes = jax.tree.map(lambda a: jnp.take(a, points, axis=0), self.nodes)
        return dataclasses.replace(self, nodes=nodes, points=points)

    def thinned(self, count: int, key: jax.Array) -> "Reference":
        """`count` of the nodes, at random, and so from `count` random tasks. Tables stay whole."""
        total = self.nodes.weights.shape[-1]
        if self.is_table or count >= total:
            return self
        index = jax.random.randint(key, (count,), 0, total)
        nodes = jax.tree.map(lambda a: jnp.take(a, index, axis=len(self.shape)), self.nodes)
        nodes = nodes._replace(weights=nodes.weights * (total / count))
        return dataclasses.replace(self, nodes=nodes)

    def compare(self, predictor: Distribution) -> Comparison:
        """The predictor's density at the nodes. It is binned if the tasks are histograms."""
        return _compare(self, box_distribution("predictor", predictor))


@functools.partial(jax.jit, static_argnums=(3, 4))
def reference_to(
    boxed: Box, edges: Any, key: Any, shape: tuple[int, ...], options: methods.Options
) -> Reference:
    """The reference for a boxed distribution, over covariate points of this shape."""
    found = []

    def build(boxed: Box, edges: Any, key: Any) -> Nodes:
        batch = _laws("best", boxed, edges, options)
        batch = batch.broadcast(common_shape(best=batch.shape, tasks=shape))
        found.append(batch.law.traits)
        if _is_table(batch.law.traits):
            return batch.map(_outcomes)
        count = _node_count(batch.law.traits, math.prod(batch.shape), options.budget)
        keys = jax.random.split(need_key(key, "draw points from the tasks"), batch.shape)
        return map_members(functools.partial(_draws, count), [batch], keys, group=2**14 // count)

    nodes = in_float64(build, boxed, edges, key)
    return Reference(nodes, boxed if edges is None else None, edges, key, None, found[0], options)


def _laws(name: str, boxed: Box, edges: Any, options: methods.Options) -> Batch:
    return on_bins(name, as_laws(boxed, options.dtype), edges, options.dtype)[0]


def _is_table(traits: Traits) -> bool:
    return traits.kinds == {ATOM} and traits.integers and bool(traits.atoms) and not traits.lattice


def _is_line(traits: Traits) -> bool:
    return traits.event_shape == () and traits.kinds == {CONTINUOUS}


def _node_count(traits: Traits, points: int, budget: int | None) -> int:
    """For each covariate point. Their errors average out, so many of them need fewer each."""
    if budget is not None:
        count = max(budget // points, 4)
    else:
        most = 2**12 if _is_line(traits) else 2**15
        count = min(max(2**15 // points, min(256, 2**22 // points), 16), most)
    return 2 ** (count.bit_length() - 1)


def _outcomes(law: Law) -> Nodes:
    x, masses = law.atoms()
    logs = law.log_probs if isinstance(law, Table) else law.log_density(x, ATOM)
    return _nodes(law, x, jnp.full(x.shape, ATOM, jnp.int8), masses, logs)


def _draws(count: int, law: Law, key: jax.Array) -> Nodes:
    if law.traits.moving:
        refuse_gradient(law.edges(), "Use margin_loss for gradients in the ends of a support.")
    x, kinds = Design(1, count, 1, True).draw(law, key)
    ordered = _is_line(law.traits) and count >= 2048
    x = jnp.sort(x) if ordered else x
    logs = law.log_density(x, _kind(law.traits, kinds))
    logs = jnp.where(jnp.abs(logs) < -VANISHING / 2, logs, -jnp.inf)
    fixed = jax.lax.stop_gradient(logs)
    weights = _trapezoids(x, fixed) if ordered else jnp.full(count, 1 / count)
    # The points stay where they are when q changes, so their weights follow its density.
    change = jnp.where(fixed > -jnp.inf, logs - fixed, 0)
    return _nodes(law, x, kinds, graft(weights, weights * change), logs)


def _trapezoids(x: jax.Array, logs: jax.Array) -> jax.Array:
    """Weights for sorted draws on a line. They remove nearly all of the sampling error.

    Where the trapezoid rule cannot be trusted, as across a gap, an interval gets its mean mass.
    """
    mean, density = 1 / (len(x) + 1), jnp.exp(logs)
    masses = jnp.diff(x) * (density[1:] + density[:-1]) / 2
    masses = jnp.where((masses < 16 * mean) & (jnp.abs(jnp.diff(logs)) < 1), masses, mean)
    masses = jnp.pad(masses, 1, constant_values=2 * mean)
    return (masses[1:] + masses[:-1]) / (masses[1:] + masses[:-1]).sum()


def _nodes(law: Law, x: jax.Array, kinds: jax.Array, weights: jax.Array, logs: jax.Array) -> Nodes:
    present = logs > -jnp.inf
    weights = spoil(jnp.where(present, weights, 0), ~law.valid(), law)
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), jnp.uint32)
    return Nodes(bits, kinds, weights, jnp.where(present, logs, 0))


def _kind(traits: Traits, kinds: jax.Array) -> Any:
    return min(traits.kinds) if len(traits.kinds) == 1 else kinds


@jax.jit
def _compare(reference: Reference, boxed: Box) -> Comparison:
    traits, options = reference.traits, reference.options

    def at_point(law: Law, nodes: Nodes) -> tuple[jax.Array, jax.Array]:
        x, outside = jax.lax.bitcast_convert_type(nodes.bits, jnp.float64), jnp.zeros(())
        if law.traits.moving:
            x, outside = _pulled_inside(law, x, nodes.weights)
        if isinstance(law, Table) and reference.is_table and law.traits == traits:
            logs = law.log_probs
        else:
            logs = law.log_density(x, _kind(traits, nodes.kinds))
        log_ratio = jnp.clip(logs - nodes.log_density, -_LARGEST, _LARGEST)
        log_ratio = jnp.where(logs == -jnp.inf, _ABSENT, log_ratio)
        return log_ratio, spoil(outside, ~law.valid(), law)

    def compare(reference: Reference, boxed: Box) -> Comparison:
        batch = _predictor(boxed, reference.edges, options)
        if reference.coded:
            require_categorical("The predictor", batch)
        if batch.law.traits.event_shape != traits.event_shape:
            raise ValueError(
                f"The predictor has event shape {batch.law.traits.event_shape}, but the tasks "
                f"have {traits.event_shape}."
            )
        if batch.law.traits.refusal:
            raise ValueError(f"The predictor has no usable density: {batch.law.traits.refusal}.")
        if isinstance(batch.law, Table) and batch.law.traits.atoms != traits.atoms != 0:
            raise ValueError(
                f"The predictor has {batch.law.traits.atoms} outcomes, but the tasks have "
                f"{traits.atoms}."
            )
        shape = common_shape(predictor=batch.shape, tasks=reference.shape)
        if math.prod(shape) != math.prod(reference.shape):
            raise ValueError(
                f"The predictor has batch shape {batch.shape}, but the tasks have covariate axes "
                f"{reference.shape} after their task axis."
            )
        nodes, count = Batch(reference.nodes, reference.shape), reference.nodes.weights.shape[-1]
        log_ratio, outside = map_members(at_point, [batch, nodes], group=2**18 // count)
        invalid = 0 * outside.mean()  # NaN, with a NaN gradient, if a law is out of range.
        weights = jnp.broadcast_to(nodes.law.weights, log_ratio.shape) / math.prod(shape)
        exact = _integrated_tv(batch, reference) + invalid if batch.law.traits.moving else None
        return Comparison(log_ratio, weights + invalid, outside.mean(), exact)

    return in_float64(compare, reference, boxed)


def _predictor(boxed: Box, edges: Any, options: methods.Options) -> Batch:
    """Its laws. A bin whose mass underflows gets the density at its ends, for a gradient."""
    laws = as_laws(boxed, options.dtype)
    tables = on_bins("The predictor", laws, edges, options.dtype)[0]
    if edges is None or not _is_line(laws.law.traits):
        return tables
    ends = jnp.maximum(laws.map(lambda law: law.log_density(edges, CONTINUOUS)), VANISHING)
    ends = jnp.concatenate([ends[..., :1], ends, ends[..., -1:]], -1)
    far = jnp.maximum(ends[..., 1:], ends[..., :-1])
    logs = tables.law.log_probs
    logs = jnp.where((logs < _UNDERFLOW) & (far < _UNDERFLOW) & (far > VANISHING), far, logs)
    return Batch(dataclasses.replace(tables.law, log_probs=logs), tables.shape)


def _pulled_inside(law: Law, x: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The nearest points of the support, and the cost of reaching them: a tail beyond each end."""
    low, high = law.hull()
    weights = jnp.expand_dims(weights, range(1, x.ndim))
    unit = jnp.minimum(high - low, x.std(0) + 1e-30)
    inside = jnp.clip(x, low + 1e-6 * unit, high - 1e-6 * unit)
    return inside, (weights * 10 * jnp.abs(x - inside) / unit).sum()


def _integrated_tv(batch: Batch, reference: Reference) -> jax.Array:
    options = reference.options._replace(budget=None)
    assert reference.distribution is not None
    laws = as_laws(reference.distribution, "float64")
    if reference.points is not None and laws.shape[:1] not in ((), (1,)):
        laws = Batch(take(laws.law, reference.points), reference.shape)

    def distance(p: Law, q: Law) -> jax.Array:
        return methods.estimate(TV, [p, q], reference.key, options).value

    return map_members(distance, [batch, laws], group=64).mean()
