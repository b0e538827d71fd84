"""Laws built from one other law: products, images under a bijection, and folds."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import transforms

from jaxbound.core import result, static
from jaxbound.core.gradients import graft, hold_if, refuse_gradient
from jaxbound.distributions import supports
from jaxbound.distributions.boxes import unbox
from jaxbound.distributions.draws import builtin_name
from jaxbound.distributions.family import Family
from jaxbound.distributions.kernels import log_add
from jaxbound.distributions.law import ATOM, CONTINUOUS, VANISHING, Law, Traits, all_of_row, each

_MOST_OUTCOMES = 2**16


@result
class Product(Law):
    """Independent coordinates: `factors` is a stack, along the first axis of the event."""

    factors: Law

    @staticmethod
    def of(factors: Law, size: int) -> "Product":
        one = factors.traits
        listed = one.kinds == {ATOM} and not one.lattice and one.atoms is not None
        small = listed and size * math.log(one.atoms or 1) <= math.log(_MOST_OUTCOMES)
        traits = one._replace(
            event_shape=(size, *one.event_shape),
            uniforms=size * one.uniforms,
            lattice=False,
            atoms=(one.atoms or 1) ** size if small else None if ATOM in one.kinds else 0,
        )
        return Product(traits, factors)

    def log_density(self, x: jax.Array, kind: Any) -> jax.Array:
        if isinstance(self.factors, Family) and builtin_name(self.factors.dist) == "Normal":
            return self._of_kind(kind, _diagonal_normal(self.factors.dist, x))
        axes = (0, 1, None if isinstance(kind, int) else 1)
        return jax.vmap(type(self.factors).log_density, axes, 1)(self.factors, x, kind).sum(1)

    def draw(self, uniforms: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        size = self.traits.event_shape[0]
        columns = uniforms.reshape(self.factors.traits.uniforms, size).T
        return jax.vmap(type(self.factors).draw)(self.factors, columns, jax.random.split(key, size))

    def valid(self) -> jax.Array:
        return each(self.factors, "valid").all()

    def hull(self) -> tuple[jax.Array, jax.Array]:
        return each(self.factors, "hull")

    def edges(self) -> tuple[jax.Array, jax.Array]:
        low, high = each(self.factors, "edges")
        return low.swapaxes(0, 1), high.swapaxes(0, 1)

    def atoms(self) -> tuple[jax.Array, jax.Array]:
        if not self.traits.atoms:
            return super().atoms()
        points, masses = each(self.factors, "atoms")
        size, count = masses.shape
        choices = np.arange(self.traits.atoms)[:, None] // count ** np.arange(size) % count
        return points[np.arange(size), choices], masses[np.arange(size), choices].prod(1)


def _diagonal_normal(d: Any, x: jax.Array) -> jax.Array:
    """The square expanded about the current mean: both passes are then matrix-vector products."""
    centre, precision = jax.lax.stop_gradient(1.0 * d.loc), 1.0 / d.scale**2
    y, shift = x - centre, d.loc - centre
    constant = (shift**2 * precision + jnp.log(2 * jnp.pi / precision)).sum()
    return graft(jnp.zeros(len(x)), y @ (shift * precision)) - ((y * y) @ precision + constant) / 2


@result
class Image(Law):
    """The law of T(X), for a bijection T. `elementwise` says that T acts on each coordinate."""

    base: Law
    bijection: Any
    elementwise: bool = static()

    @staticmethod
    def of(base: Law, bijection: Any, shape: tuple[int, ...], elementwise: bool) -> "Image":
        one, transform = base.traits, unbox(bijection)
        # A family's fixed ends are 0, 1 or ∞, which no exponent moves.
        keeps_ends = type(transform) is transforms.PowerTransform and isinstance(base, Family)
        shifts = bool(jax.tree.leaves(bijection)) and not keeps_ends
        fills_surface = min(one.kinds) > ATOM and not images_in(base)
        limited = (one.bounded or not one.rectangular) and not fills_surface
        traits = one._replace(
            event_shape=shape,
            integers=False,
            lattice=False,
            atoms=None if one.lattice else one.atoms,
            moving=one.moving or (limited and shifts),
        )
        if elementwise:
            opens = not isinstance(transform, transforms.AffineTransform)
            traits = traits._replace(bounded=one.bounded or (opens and CONTINUOUS in one.kinds))
            fits = max(one.kinds) <= ATOM
        else:
            codomain = transform.codomain
            whole = supports.is_rectangular(codomain) and not supports.has_ends(codomain)
            fits = one.kinds == {supports.kind_of(transform.domain)}
            kinds = frozenset([supports.kind_of(codomain)])
            traits = traits._replace(kinds=kinds, bounded=False, rectangular=whole and not limited)
        if not fits:
            name = type(transform).__name__
            traits = traits._replace(refusal=f"{name} has no Jacobian on the support of its base")
        return Image(traits, base, bijection, elementwise)

    def log_density(self, x: jax.Array, kind: Any) -> jax.Array:
        inside, source, log_slope = self._pull_back(*jax.lax.stop_gradient((self.bijection, x)))
        rows = jnp.expand_dims(inside, range(1, x.ndim))
        # As in `guarded`: derivatives come from rows that T can invert.
        safe = jnp.where(rows, x, jax.lax.stop_gradient(x[jnp.argmax(inside)]))
        bijection = hold_if(~inside.any(), self.bijection)
        _, safe_source, safe_log_slope = self._pull_back(bijection, safe)
        rows = jnp.expand_dims(inside, range(1, source.ndim))
        source = graft(jnp.where(rows, source, 0.0), jnp.where(rows, safe_source, 0.0))
        log_slope = graft(log_slope, jnp.where(inside[:, None], safe_log_slope, 0.0))

        if not self.elementwise:
            (base_kind,) = self.base.traits.kinds
            value = self._of_kind(kind, self.base.log_density(source, base_kind) - log_slope.sum(1))
            codomain = unbox(self.bijection).codomain
            overflowed = supports.contains(codomain, x) & all_of_row(jnp.isfinite(x))
            floor = self._of_kind(kind, jnp.where(overflowed, VANISHING, -jnp.inf))
            return jnp.where(inside, value, floor)
        kinds = jnp.broadcast_to(kind, x.shape)
        if ATOM in self.traits.kinds:  # Atoms keep their mass, and inverting T must land on them.
            source = jnp.where(kinds == ATOM, self._snap(source), source)
            log_slope = jnp.where(kinds.reshape(log_slope.shape) == ATOM, 0.0, log_slope)
        value = self.base.log_density(source, kind) - log_slope.sum(1)
        low, high = jax.lax.stop_gradient(self.hull())
        within = all_of_row((x > low) & (x < high) & (kinds == CONTINUOUS))
        if self.base.traits.bounded:  # The source may also have rounded onto an end of the base.
            low, high = jax.lax.stop_gradient(self.base.hull())
            rounded = ~all_of_row((source > low) & (source < high)) & (value == -jnp.inf)
            inside &= ~rounded
        return jnp.where(inside, value, jnp.where(within, VANISHING, -jnp.inf))

    def _pull_back(self, bijection: Any, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Whether T reaches each row, the row's source, and the terms of the log Jacobian."""
        transform = unbox(bijection)
        source = jax.vmap(transform.inv)(x)
        log_slope = jax.vmap(transform.log_abs_det_jacobian)(source, x).reshape(len(x), -1)
        inside = all_of_row(jnp.isfinite(source)) & all_of_row(jnp.isfinite(log_slope))
        if self.elementwise:
            low, high = jax.lax.stop_gradient(self.hull())
            return inside & all_of_row((x >= low) & (x <= high)), source, log_slope
        return inside & supports.contains(transform.codomain, x), source, log_slope

    def _snap(self, source: jax.Array) -> jax.Array:
        """Moves a point that is within rounding of an atom of the base onto it."""
        nearest = jnp.round(source)
        if self.base.traits.atoms and self.traits.event_shape == ():
            listed = jnp.sort(self.base.atoms()[0])
            entry = listed[jnp.searchsorted((listed[1:] + listed[:-1]) / 2, source)]
            nearest = jnp.where(abs(entry - source) < abs(nearest - source), entry, nearest)
        return jnp.where(jnp.abs(nearest - source) <= 1e-9 * (1 + abs(source)), nearest, source)

    def draw(self, uniforms: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, kind = self.base.draw(uniforms, key)
        y = unbox(self.bijection)(x)
        return y, kind if self.elementwise else self._tagged(y.real)[1]

    def valid(self) -> jax.Array:
        transform = unbox(self.bijection)
        checks = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(self.bijection)]
        checks += [jnp.all(getattr(transform, name, 1) != 0) for name in ("scale", "exponent")]
        return jnp.stack([self.base.valid(), *checks]).all()

    def hull(self) -> tuple[jax.Array, jax.Array]:
        return self._map_ends(*self.base.hull()) if self.elementwise else super().hull()

    def edges(self) -> tuple[jax.Array, jax.Array]:
        if self.elementwise and self.base.traits.rectangular:
            if self.base.traits.bounded:
                return jax.vmap(self._map_ends)(*self.base.edges())
            return super().edges()
        if not self.traits.moving:
            return super().edges()
        reason = (
            "These parameters move a support boundary that is not aligned with the axes, and no "
            "unbiased gradient is available for that. Hold them fixed with jax.lax.stop_gradient."
        )
        movers = jax.tree.leaves(refuse_gradient((self.bijection, self.base.edges()), reason))
        none = graft(0.0, 0.0 + sum(leaf.sum() for leaf in movers))
        end = jnp.full((1, *self.traits.event_shape), jnp.inf) + none
        return -end, end

    def _map_ends(self, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
        transform, fixed = unbox(self.bijection), unbox(jax.lax.stop_gradient(self.bijection))
        if isinstance(transform, transforms.SigmoidTransform):  # numpyro's never reaches 0 or 1.
            transform = fixed = jax.nn.sigmoid

        def image(end: jax.Array) -> jax.Array:
            value = fixed(jax.lax.stop_gradient(end))
            regular = jnp.isfinite(end) & jnp.isfinite(value)
            if isinstance(transform, transforms.PowerTransform):
                regular &= end != 0
            return jnp.where(regular, transform(jnp.where(regular, end, 0.5)), value)

        a, b = image(low), image(high)
        return jnp.where(a <= b, a, b), jnp.where(a <= b, b, a)

    def landmarks(self) -> tuple[jax.Array, jax.Array]:
        transform = unbox(jax.lax.stop_gradient(self.bijection))
        centres, widths = self.base.landmarks()
        images, widths = jax.jvp(transform, (centres,), (widths,))
        return images, jnp.abs(widths)

    def cdf(self, x: jax.Array) -> jax.Array:
        if self.traits.kinds != {CONTINUOUS}:
            return super().cdf(x)
        (low, high), transform = self.hull(), unbox(self.bijection)
        inside = (x > low) & (x < high)
        below = self.base.cdf(transform.inv(jnp.where(inside, x, self.landmarks()[0][0])))
        return jnp.where(inside, jnp.where(transform.sign > 0, below, 1 - below), x >= high)

    def atoms(self) -> tuple[jax.Array, jax.Array]:
        if not self.traits.atoms:
            return super().atoms()
        points, masses = self.base.atoms()
        return jax.vmap(unbox(self.bijection))(points), masses


def images_in(laws: Any) -> list[Image]:
    """The outermost images among some laws and their parts."""
    parts = jax.tree.leaves(laws, is_leaf=lambda part: isinstance(part, Image))
    return [part for part in parts if isinstance(part, Image)]


@result
class Fold(Law):
    """The law of |X|, for a continuous scalar X."""

    base: Law

    @staticmethod
    def of(base: Law) -> "Fold":
        scalar = base.traits.event_shape == () and base.traits.kinds == {CONTINUOUS}
        refusal = "" if scalar else "only a continuous scalar distribution can be folded"
        traits: Traits = base.traits._replace(bounded=True, refusal=refusal or base.traits.refusal)
        return Fold(traits, base)

    def log_density(self, x: jax.Array, kind: Any) -> jax.Array:
        both = jax.vmap(self.base.log_density, (0, None))(jnp.stack([x, -x]), CONTINUOUS)
        return self._of_kind(kind, jnp.where(x >= 0, log_add(both), -jnp.inf))

    def draw(self, uniforms: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._tagged(jnp.abs(self.base.draw(uniforms, key)[0]))

    def valid(self) -> jax.Array:
        return self.base.valid()

    def hull(self) -> tuple[jax.Array, jax.Array]:
        low, high = self.base.hull()
        return jnp.maximum(jnp.maximum(low, -high), 0), jnp.maximum(high, -low)

    def edges(self) -> tuple[jax.Array, jax.Array]:
        low, high = self.base.edges()
        return jnp.append(jnp.abs(low), 0.0), jnp.append(jnp.abs(high), jnp.inf)

    def landmarks(self) -> tuple[jax.Array, jax.Array]:
        centres, widths = self.base.landmarks()
        return jnp.abs(centres), widths
