"""A numpyro family, or a user's own class, as a law: its density masked and made safe."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from jaxbound.core import result
from jaxbound.core.gradients import graft, hold_if
from jaxbound.distributions import densities, draws, supports
from jaxbound.distributions.boxes import Box, unbox
from jaxbound.distributions.law import ATOM, CONTINUOUS, VANISHING, VAST, Law, Traits, all_of_row

# Families whose log density and its gradient are finite everywhere, so they need no guard.
_SMOOTH = ("Normal", "StudentT", "Cauchy", "MultivariateNormal", "MultivariateStudentT")
# The same at every finite point of a support that holds zero.
_TAME = ("Laplace", "AsymmetricLaplace", "Logistic", "Exponential", "HalfNormal", "HalfCauchy")
_MOST_ENTRIES = 2**20  # In the table that lists a multinomial support.


@result
class Family(Law):
    """One member of a family. `present` keeps a stack's length when there are no parameters."""

    member: Box
    present: jax.Array

    @property
    def dist(self) -> Any:
        """The member as a numpyro distribution."""
        return unbox(self.member)

    @staticmethod
    def traits_of(d: Any) -> Traits:
        support = supports.declared(d)
        kind = supports.kind_of(support) if support else _kind_of_draws(d)
        recipe = draws.recipe(d)
        ends = kind == CONTINUOUS and (support is None or supports.has_ends(support))
        scalar = d.event_shape == ()
        return Traits(
            event_shape=tuple(d.event_shape),
            kinds=frozenset([kind]),
            uniforms=recipe[0] if recipe else 0,
            quasi=recipe is not None,
            bounded=ends,
            moving=ends and support is not None and supports.has_parameters(support),
            rectangular=support is None or supports.is_rectangular(support),
            kinked=densities.corner(d) is not None,
            integers=kind == ATOM,
            lattice=kind == ATOM and scalar,
            atoms=0 if kind != ATOM or scalar else _count_outcomes(d),
        )

    def log_density(self, x: jax.Array, kind: Any) -> jax.Array:
        d, rounded = self.dist, self.traits.kinked
        if draws.builtin_name(d) in _SMOOTH:
            return self._of_kind(kind, densities.log_prob(d, x))
        low, high = jax.lax.stop_gradient(self.hull())
        inside = all_of_row((x >= low) & (x <= high)) & supports.contains(supports.declared(d), x)
        if draws.builtin_name(d) in _TAME:
            inside &= jnp.isfinite(x)
            value = densities.log_prob(d, jnp.where(inside, x, 0), rounded)
            return self._of_kind(kind, jnp.where(inside, jnp.maximum(value, VANISHING), -jnp.inf))
        discrete = ATOM in self.traits.kinds
        if discrete:
            inside &= all_of_row(x - jnp.round(x) == 0)

        def log_prob(member: Box, x: jax.Array) -> jax.Array:
            return densities.log_prob(unbox(member), x.astype(int) if discrete else x, rounded)

        member = self.member if supports.declared(d) else _watch_hidden_ends(self.member)
        floor = -jnp.inf if discrete else VANISHING
        return self._of_kind(kind, guarded(log_prob, member, x, inside, floor))

    def draw(self, uniforms: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        d = self.dist
        recipe = draws.recipe(d)
        return self._tagged(recipe[1](d, uniforms, key) if recipe else draws.sample(d, key))

    def valid(self) -> jax.Array:
        return supports.parameters_in_range(self.dist) & self.present

    def hull(self) -> tuple[jax.Array, jax.Array]:
        support = supports.declared(self.dist)
        low, high = supports.ends(support) if support else self._guess_ends()
        shape = self.traits.event_shape
        return jnp.full(shape, low, float), jnp.full(shape, high, float)

    def landmarks(self) -> tuple[jax.Array, jax.Array]:
        d = jax.lax.stop_gradient(self).dist
        if bump := densities.corner(d) or _bump(d):
            centres, widths = (jnp.reshape(jnp.asarray(value, float), 1) for value in bump)
        else:  # Only draws can find the bumps of an unknown density. Each run of 8 gives one.
            runs = jnp.sort(self._pilot()).reshape(-1, 8)
            centres, widths = runs[:, 4], 4 * (runs[:, 6] - runs[:, 2])
        low, high = jax.lax.stop_gradient(self.hull())
        centres = jnp.clip(centres, low, high)
        if self.traits.lattice:  # A sum must not stride over the ends.
            centres, widths = jnp.hstack([centres, low, high]), jnp.hstack([widths, 1, 1])
        return centres, widths

    def atoms(self) -> tuple[jax.Array, jax.Array]:
        if not self.traits.atoms:
            return super().atoms()
        points = jnp.asarray(_compositions(self.dist.total_count, *self.traits.event_shape), float)
        return points, jnp.exp(self.log_density(points, ATOM))

    def cdf(self, x: jax.Array) -> jax.Array:
        low, high = self.hull()
        x = jnp.floor(x) if self.traits.integers else x
        inside = (x >= low if self.traits.integers else x > low) & (x < high)
        value = guarded(lambda boxed, x: densities.cdf(unbox(boxed), x), self.member, x, inside, 0)
        return jnp.where(inside, value, x >= high)

    def _pilot(self) -> jax.Array:
        d = jax.lax.stop_gradient(self).dist
        return draws.sample(d, jax.random.key(0), (512,)).astype(float)

    def _guess_ends(self) -> tuple[jax.Array, jax.Array]:
        """The ends of a support that a class does not declare: 0 and 1, where the draws say so.

        An end counts if no draw passes it, and `log_prob` does not simply decay beyond it.
        """
        d, x = jax.lax.stop_gradient(self).dist, self._pilot()
        number = int if ATOM in self.traits.kinds else float
        least = d.log_prob(x.astype(number)).min()

        def stops_at(end: float, side: int) -> jax.Array:
            beyond = d.log_prob((2 * end - x.mean(0)).astype(number))
            decays = jnp.isfinite(beyond) & (beyond < least - 3)
            return (side * (x - end) <= 0).all(0) & ~decays

        unit = stops_at(0, -1) & stops_at(1, 1) & (x.max(0) > 0.9)
        unit &= ~(d.log_prob(jnp.full(x.shape[1:], 1.001).astype(number)) > -jnp.inf)
        return jnp.where(stops_at(0, -1), 0.0, -jnp.inf), jnp.where(unit, 1.0, jnp.inf)


def with_corners(laws: Any) -> Any:
    """`laws` with no corner rounded, for derivatives at given points rather than in an integral."""

    def sharpen(part: Any) -> Any:
        if isinstance(part, Family):
            return replace(part, traits=part.traits._replace(kinked=False))
        return part

    return jax.tree.map(sharpen, laws, is_leaf=lambda part: isinstance(part, Family))


def guarded(
    log_density: Callable[[Any, jax.Array], jax.Array],
    params: Any,
    x: jax.Array,
    inside: jax.Array,
    floor: float,
) -> jax.Array:
    """`log_density(params, x)` at the rows `inside`, no lower than `floor`, and -inf elsewhere.

    Masking a NaN does not mask its gradient. So derivatives come from a second evaluation, in which
    each bad row is replaced by a good one.
    """
    value = log_density(*jax.lax.stop_gradient((params, x)))
    good = inside & (jnp.abs(value) < VAST)
    value = jnp.where(inside, jnp.where(value > floor, value, floor), -jnp.inf)
    rows = jnp.expand_dims(good, range(1, x.ndim))
    substituted = jnp.where(rows, x, jax.lax.stop_gradient(x[jnp.argmax(good)]))
    params = hold_if(~good.any(), params)
    return graft(value, jnp.where(good, log_density(params, substituted), 0.0))


def _bump(d: Any) -> tuple[Any, Any] | None:
    """The rough centre and width of one of numpyro's scalar families, which have one bump each."""
    name = draws.builtin_name(d)
    if not name or name == "TruncatedPolyaGamma":
        return None
    if hasattr(d, "base_dist"):
        return _bump(d.base_dist)
    if name == "VonMises":
        return (d.loc + jnp.pi) % (2 * jnp.pi) - jnp.pi, jnp.minimum(d.concentration**-0.5, 1)
    if hasattr(d, "loc") and hasattr(d, "scale"):
        return d.loc, d.scale
    if quantile := draws.quantile_function(d):
        return quantile(0.5), quantile(0.75) - quantile(0.25)
    if name == "BetaNegativeBinomial":  # Its moments may be infinite.
        centre = d.n * d.concentration1 / d.concentration0
        return centre, centre * jnp.sqrt(1 / d.n + 1 / d.concentration1 + 1 / d.concentration0)
    return d.mean, jnp.sqrt(d.variance)


def _kind_of_draws(d: Any) -> int:
    point = jax.eval_shape(d.sample, jax.random.key(0))
    return CONTINUOUS if jnp.issubdtype(point.dtype, jnp.floating) else ATOM


def _count_outcomes(d: Any) -> int | None:
    """The size of a multinomial support with a fixed count, if it is small enough to list."""
    if isinstance(d.support, constraints.multinomial) and isinstance(d.total_count, int):
        count = math.comb(d.total_count + d.event_shape[0] - 1, d.total_count)
        return count if count * d.event_shape[0] <= _MOST_ENTRIES else None
    return None


def _compositions(total: int, parts: int) -> np.ndarray:
    """Every way to write `total` as an ordered sum of `parts` counts: stars and bars."""
    bars = np.array(list(itertools.combinations(range(total + parts - 1), parts - 1)), int)
    return np.diff(bars, prepend=-1, append=total + parts - 1) - 1


@jax.custom_jvp
def _watch_hidden_ends(member: Box) -> Box:
    """Gives a NaN derivative to each parameter that moves an end that the class did not declare.

    The derivative would miss that end's motion. It shows as a score whose mean is not zero.
    """
    return member


@_watch_hidden_ends.defjvp
def _watch_hidden_ends_jvp(primals: Any, tangents: Any) -> Any:
    member = jax.lax.stop_gradient(primals[0])
    groups = draws.sample(unbox(member), jax.random.key(0), (64, 32))
    score = jax.grad(lambda member, x: unbox(member).log_prob(x).mean(), allow_int=True)
    scores = jax.vmap(score, (None, 0))(member, groups)

    def spoil(tangent: Any, score: Any) -> Any:
        if score.dtype == jax.dtypes.float0:
            return tangent
        return tangent * jnp.where(jnp.abs(score.mean(0)) > score.std(0) + 1e-9, jnp.nan, 1.0)

    return primals[0], jax.tree.map(spoil, tangents[0], scores)
