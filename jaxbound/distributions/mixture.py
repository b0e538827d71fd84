"""Mixtures and posterior predictives, as numpyro distributions."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from jaxbound.core import NON_NEGATIVE, Rule, Status, as_floats, is_concrete, need_key
from jaxbound.core.devices import tuning
from jaxbound.core.one_pass import summed_in_float64
from jaxbound.core.staging import in_float64
from jaxbound.distributions import members, pointwise, rowwise, supports
from jaxbound.distributions.batch import Batch, common_shape
from jaxbound.distributions.boxes import Box, Sealed, box, box_distribution, group_alike, unbox
from jaxbound.distributions.convert import as_laws, blend, stacked_laws
from jaxbound.distributions.draws import uniform
from jaxbound.distributions.family import with_corners
from jaxbound.distributions.kernels import block_size
from jaxbound.distributions.law import ATOM, Law

_SOME_WEIGHT = Rule(lambda total: total > 0, "positive, since they cannot all be zero")


class Mixture(Distribution):
    """The mixture Σₖ wₖ pₖ of any numpyro distributions.

    `log_prob` works in blocks, so its memory is linear in points plus components, also for its
    gradient. In float32 it is within 1e-3, plus a millionth of its size, of the exact value.

    Args:
        components: A distribution whose leading batch axis indexes the K components, or a list of
            K distributions, which may be of different families.
        weights: K non-negative numbers, which are scaled to sum to one. Equal by default. Weights
            that differ across the remaining batch axes have shape `(K, *batch_shape)`.
    """

    pytree_data_fields = ("_stacks", "_weights")
    pytree_aux_fields = ("_stacked", "_order", "_weight_axes", "_kinds")
    has_rsample = False

    def __init__(self, components: Distribution | Sequence[Distribution], weights: Any = None):
        if isinstance(components, Distribution):
            self._build([box(components)], False, None, weights)
        else:
            stacks, order = _stack_alike(components)
            self._build(stacks, True, order, weights)

    def _build(self, stacks: list[Box], stacked: bool, order: Any, weights: Any) -> None:
        """`stacked` says that the leading axis is one that the boxed objects do not know of."""
        self._stacks, self._stacked, self._order = Sealed(tuple(stacks)), stacked, order
        valid, summary = _inspect(self._stacks, stacked)
        size, self._kinds, event_shape = (
            len(valid),
            summary.law.traits.kinds,
            summary.law.traits.event_shape,
        )
        if is_concrete(valid) and not np.asarray(valid).all():
            index = np.argmin(valid) if order is None else order[np.argmin(valid)]
            raise ValueError(f"components[{index}] has a parameter that is NaN or out of range.")
        weights = as_floats("weights", np.ones(size) if weights is None else weights)
        if weights.shape[:1] != (size,):
            raise ValueError(
                f"weights must have one entry for each of the {size} components, "
                f"but has shape {weights.shape}."
            )
        if is_concrete(weights):
            NON_NEGATIVE.check("weights", weights, Status.INVALID_WEIGHTS)
            _SOME_WEIGHT.check(
                "The sum of weights", np.sum(np.asarray(weights), 0), Status.INVALID_WEIGHTS
            )
        self._weights, self._weight_axes = weights, weights.ndim
        batch_shape = common_shape(components=summary.shape, weights=weights.shape[1:])
        super().__init__(batch_shape, event_shape, validate_args=False)

    @property
    @jax.jit
    def weights(self) -> jax.Array:
        """The weights, scaled to sum to one."""
        return self._weights / jnp.sum(self._weights, self.mapped_axes, keepdims=True)

    @property
    def components(self) -> Any:
        """The components as they were given: a batched distribution, or a list."""
        stacks = self._stacks.contents
        if not self._stacked:
            return unbox(stacks[0])
        listed = [
            unbox(jax.tree.map(lambda leaf, i=i: leaf[i], stack))
            for stack in stacks
            for i in range(len(jax.tree.leaves(stack)[0]))
        ]
        return [listed[i] for i in self.positions]

    @property
    def positions(self) -> np.ndarray:
        """Where each component stands once components of one family are put side by side."""
        size = self._weights.shape[self.mapped_axes]
        return np.arange(size) if self._order is None else np.argsort(self._order)

    @property
    def mapped_axes(self) -> int:
        """How many leading axes `vmap` has added since the mixture was built."""
        return self._weights.ndim - self._weight_axes

    @constraints.dependent_property
    def support(self) -> Any:
        declared = [unbox(stack).support for stack in self._stacks.contents]
        first = declared[0]
        if isinstance(first, constraints.ParameterFreeConstraint) and all(
            s is first for s in declared
        ):
            return first
        each = supports.around(declared, *_hull(self), discrete=self._kinds == {ATOM})
        return constraints.independent(each, self.event_dim) if self.event_dim else each

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        """The log density, which is -inf outside the support. On an atom it is the log mass."""
        value = as_floats("value", value)
        if value.shape[value.ndim - self.event_dim :] != self.event_shape:
            raise ValueError(
                f"value has shape {value.shape}, which does not end in the event shape "
                f"{self.event_shape}."
            )
        return _log_prob(self, value)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Independent draws. They carry no gradient."""
        return _sample(self, need_key(key, "sample"), tuple(sample_shape))

    @property
    @jax.jit
    def mean(self) -> jax.Array:
        if self.mapped_axes:
            return _moment("mean", box(self))
        return self._average(self._rows("mean"))

    @property
    @jax.jit
    def variance(self) -> jax.Array:
        if self.mapped_axes:
            return _moment("variance", box(self))
        own, means = self._rows("variance"), self._rows("mean")
        return self._average(own + jnp.where(jnp.isfinite(own), means - self.mean[None], 0) ** 2)

    def cdf(self, value: Any) -> jax.Array:
        """The distribution function of a scalar mixture whose components have one."""
        return _cdf(self, as_floats("value", value))

    def _rows(self, moment: str) -> jax.Array:
        """Each component's mean or variance, as K rows of the mixture's own shape."""
        of_stack = functools.partial(_moment, moment)
        rows = map(jax.vmap(of_stack) if self._stacked else of_stack, self._stacks.contents)
        return jnp.concatenate([_broadcast_rows(a, self.shape()) for a in rows])[self.positions]

    def _average(self, rows: jax.Array) -> jax.Array:
        weights = _broadcast_rows(self.weights, self.batch_shape)
        weights = jnp.expand_dims(weights, range(weights.ndim, rows.ndim))
        return (weights * jnp.where((weights != 0) | jnp.isfinite(rows), rows, 0)).sum(0)

    def as_blend(self, dtype: str) -> Batch:
        """The mixture as laws, with its components side by side as in `positions`."""
        stacks, weights = self._side_by_side(dtype)
        return blend([s.first_axis_last() for s in stacks], jnp.moveaxis(weights, 0, -1), dtype)

    def _side_by_side(self, dtype: str) -> tuple[list[Batch], jax.Array]:
        weights = self._weights if self._order is None else self._weights[np.array(self._order)]
        return _component_laws(self._stacks, self._stacked, dtype), weights


def mixture_of_draws(
    likelihood: Callable[[Any], Distribution], draws: Any, weights: Any
) -> Mixture:
    """The mixture of `likelihood(draw)` over the leading axis of the arrays in `draws`."""
    stack = jax.vmap(lambda draw: box_distribution("likelihood(draw)", likelihood(draw)))(draws)
    mixture = Mixture.__new__(Mixture)
    mixture._build([stack], True, None, weights)
    return mixture


def working_dtype() -> str:
    """The precision that the caller works in. Ask before entering `in_float64`."""
    return "float64" if jax.enable_x64.value else "float32"


def _moment(name: str, boxed: Box) -> jax.Array:
    """The mean or variance of each member, with any axes that `vmap` has added."""
    d = unbox(boxed)
    if members.mapped_axes(d) > 0:
        return jax.vmap(functools.partial(_moment, name))(boxed)
    return jnp.broadcast_to(jnp.asarray(getattr(d, name), float), d.shape())


def _broadcast_rows(rows: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.vmap(lambda row: jnp.broadcast_to(row, shape))(rows)


def _stack_alike(components: Any) -> tuple[list[Box], tuple[int, ...] | None]:
    """Stacks the distributions that have the same structure, and says where each came from."""
    if not isinstance(components, Iterable):
        box_distribution("components", components)
    boxes = [box_distribution(f"components[{i}]", d) for i, d in enumerate(components)]
    if not (groups := group_alike(boxes)):
        raise ValueError("components is empty: there must be at least one.")

    def stack(*leaves: Any) -> Any:
        return np.stack(leaves) if is_concrete(leaves) else jnp.stack(leaves)

    stacks = [jax.tree.map(stack, *(boxes[i] for i in group)) for group in groups]
    return stacks, tuple(i for group in groups for i in group) if len(groups) > 1 else None


def _component_laws(stacks: Sealed, stacked: bool, dtype: str) -> list[Batch]:
    batches = [(stacked_laws if stacked else as_laws)(stack, dtype) for stack in stacks.contents]
    if batches[0].shape[:1] in ((), (0,)):
        raise ValueError(
            "components must have a leading batch axis with at least one entry, but has batch "
            f"shape {batches[0].shape}. For a single distribution, pass a list: [components]."
        )
    return batches


@functools.partial(jax.jit, static_argnums=1)
def _inspect(stacks: Sealed, stacked: bool) -> tuple[jax.Array, Any]:
    """Whether each component is valid, and the mixture's traits and batch shape."""

    def inspect(stacks: Sealed) -> Any:
        batches = [b.first_axis_last() for b in _component_laws(stacks, stacked, "float64")]
        valid = [b.map(lambda law: law.valid()).reshape(-1, b.shape[-1]).all(0) for b in batches]
        whole = blend(batches, jnp.ones(sum(map(len, valid))), "float64")
        return jnp.concatenate(valid), Batch(Law(whole.law.traits), whole.shape)

    return in_float64(inspect, jax.lax.stop_gradient(stacks))


def _on_laws(function: Callable[..., Any], mixture: Mixture, *args: Any) -> Any:
    dtype = working_dtype()
    return in_float64(lambda m, *args: function(as_laws(m, dtype), *args), box(mixture), *args)


@jax.jit
def _log_prob(mixture: Mixture, value: jax.Array) -> jax.Array:
    def by_row(boxed: Box, x: jax.Array) -> jax.Array:
        stacks, weights = with_corners(unbox(boxed)._side_by_side(dtype))
        return rowwise.log_prob(stacks, weights, x, dtype)

    def run(summed: bool, boxed: Box, x: jax.Array) -> jax.Array:
        log_prob = functools.partial(pointwise.log_prob, summed=summed)
        return pointwise.over_points(log_prob, with_corners(as_laws(boxed, dtype)), x)

    dtype, general = working_dtype(), functools.partial(run, False)
    shape = value.shape[: value.ndim - mixture.event_dim]
    shape = common_shape(value=shape, mixture=mixture.batch_shape)
    # Without a batch, one point may stand for many under `vmap`. Long events need their blocks.
    rows = mixture.batch_shape and math.prod(shape) == math.prod(mixture.batch_shape) > 0
    if rows and not mixture.mapped_axes and math.prod(mixture.event_shape) <= 16:
        points = jnp.broadcast_to(value, shape + mixture.event_shape)
        return in_float64(by_row, box(mixture), points)
    atoms = mixture._kinds == {ATOM} and mixture.event_shape == ()  # They may be looked up.
    if atoms or mixture.batch_shape or len(mixture.positions) * value.size <= tuning().block:
        return in_float64(general, box(mixture), value)
    return summed_in_float64(general, functools.partial(run, True), box(mixture), value)


@jax.jit
def _cdf(mixture: Mixture, value: jax.Array) -> jax.Array:
    if mixture.event_shape != ():
        raise ValueError(
            f"cdf needs a scalar mixture, but the event shape is {mixture.event_shape}."
        )
    cdf = functools.partial(pointwise.over_points, lambda law, x: law.cdf(x))
    return _on_laws(cdf, mixture, value)


@jax.jit
def _hull(mixture: Mixture) -> tuple[jax.Array, jax.Array]:
    return _on_laws(lambda batch: batch.map(lambda law: law.hull()), mixture)


@functools.partial(jax.jit, static_argnums=2)
def _sample(mixture: Mixture, key: jax.Array, sample_shape: tuple[int, ...]) -> jax.Array:
    def point(row: tuple[Law, jax.Array, jax.Array]) -> jax.Array:
        law, uniforms, key = row
        x = law.draw(uniforms, key)[0]
        if law.traits.integers:  # Straight to the caller's type, which saturates and does not wrap.
            return x.astype(dtype.replace("float", "int"))
        return jnp.where(law.valid(), x, jnp.nan)

    def sample(batch: Batch, key: jax.Array) -> jax.Array:
        # Each draw copies one component's parameters.
        cost = 2 * sum(leaf.size for leaf in jax.tree.leaves(batch.law)) // len(mixture.positions)
        count = math.prod(sample_shape)
        shape = (block_size(count, cost), *batch.shape)
        blocks = -(-count // max(shape[0], 1))

        def block(key: jax.Array) -> jax.Array:
            uniform_key, spare_key = jax.random.split(key)
            uniforms = uniform(uniform_key, (batch.law.traits.uniforms, *shape), dtype)
            rows = jnp.moveaxis(uniforms, 0, -1), jax.random.split(spare_key, shape)
            return jax.vmap(lambda row: Batch((batch.law, *row), batch.shape).map(point))(rows)

        x = jax.lax.collapse(jax.lax.map(block, jax.random.split(key, blocks)), 0, 2)
        return x[:count].reshape(sample_shape + x.shape[1:])

    dtype = working_dtype()
    return _on_laws(sample, jax.lax.stop_gradient(mixture), key)
