"""Monte Carlo and randomised quasi-Monte Carlo.

Each law gives an equal share of the points, and integrals are taken against their average m. The
points and m are held fixed under differentiation, so gradients flow through log densities alone.
That is unbiased for discrete variables and mixture weights; `motion` adds the moving ends.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from scipy.special import stdtrit

from jaxbound.core.gradients import graft, refuse_gradient
from jaxbound.distributions.blend import Blend
from jaxbound.distributions.law import ATOM, CONTINUOUS, VANISHING, Law, all_of_row, kind_argument
from jaxbound.divergences.aligned import align, draw_pair
from jaxbound.divergences.integrands import KL, Integrand
from jaxbound.divergences.motion import Motion, carry, motion_of
from jaxbound.divergences.probes import probe
from jaxbound.divergences.sobol import uniforms

_MOST_ENTRIES = 2**21  # In the points that are held at once.


class Points(NamedTuple):
    """Points from each law in turn. `logs` is each law's log density plus `log_weight`."""

    x: jax.Array
    kind: Any
    logs: jax.Array
    log_weight: jax.Array
    log_slope: jax.Array  # The part of `log_weight` that comes from moving ends.
    lost: jax.Array  # Draws that rounding has spoilt.


class Control(NamedTuple):
    """A control variate: an integrand that follows TV's closely, and its exact integral.

    `guess` says that it is TV's own, with the sign of p - q guessed. Its slope is then at most one,
    and a point at which the guess is wrong counts up to twice.
    """

    pointwise: Callable[[Points], jax.Array]
    integral: jax.Array
    guess: bool = False


class Design(NamedTuple):
    """How a budget is spent: independent replicates, each with `length` points from each law."""

    replicates: int
    length: int
    together: int  # Replicates that are evaluated at once.
    quasi: bool

    @staticmethod
    def of(laws: Sequence[Law], budget: int, quasi: bool) -> "Design":
        size = math.prod(laws[0].traits.event_shape)
        # Drawing from a mixture copies one component's parameters for each point.
        cost = max(size, *(_component_size(law) for law in laws if isinstance(law, Blend)), 1)
        share = max(budget // len(laws), 2)
        count = min(max(share // (16 if quasi else 64), 1), max(_MOST_ENTRIES // 2 // cost, 1))
        count = 2 ** (count.bit_length() - 1)  # Sobol points balance at powers of two.
        replicates = share // count
        fits = max(_MOST_ENTRIES // (count * len(laws) * cost), 1)
        together = max(n for n in range(1, min(fits, replicates) + 1) if replicates % n == 0)
        return Design(replicates, count, together, quasi)

    def draw(self, law: Law, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The points of `together` replicates, one after another, and their kinds."""
        uniform_key, spare_key = jax.random.split(key)
        u = self._uniforms(uniform_key, law.traits.uniforms)
        return jax.vmap(jax.lax.stop_gradient(law).draw)(u, jax.random.split(spare_key, len(u)))

    def _uniforms(self, key: jax.Array, dims: int) -> jax.Array:
        return jax.lax.collapse(uniforms(key, self.together, self.length, dims, self.quasi), 0, 2)

    def points(self, laws: Sequence[Law], motion: Motion | None, key: jax.Array) -> Points:
        """Every law's points, with every law's density at all of them."""
        if pair := self.quasi and align(laws):
            u = self._uniforms(key, max(law.traits.uniforms for law in laws))
            x = draw_pair(pair, u).reshape(-1, *laws[0].traits.event_shape)
            kinds = jnp.full(x.shape, CONTINUOUS)
        else:
            drawn = map(self.draw, laws, jax.random.split(key, len(laws)))
            x, kinds = (jnp.concatenate(column) for column in zip(*drawn, strict=True))
        kind = kind_argument(laws, kinds)
        moved, log_slope = carry(motion, x, kind)
        densities = jnp.stack([law.log_density(moved, kind) for law in laws])
        log_total = functools.reduce(jnp.logaddexp, jax.lax.stop_gradient(densities))
        log_mean = log_total - math.log(len(laws))
        usable = (log_mean > VANISHING / 2) & (log_mean < jnp.inf)
        log_weight = jnp.where(usable, log_slope - log_mean, 0)
        logs = jnp.where(usable, densities + log_weight, -jnp.inf)
        return Points(
            moved, kind, logs, log_weight, log_slope, ~usable | _on_an_end(laws, x, kinds)
        )

    def by_replicate(self, values: jax.Array, reduce: Any = jnp.mean) -> jax.Array:
        """Reduces the last axis, which runs over points, to a first axis of replicates."""
        values = values.reshape(*values.shape[:-1], -1, self.together, self.length)
        return jnp.moveaxis(reduce(reduce(values, -1), -2), -1, 0)

    def balanced(self, masses: jax.Array) -> jax.Array:
        """Whether each law's mass is one, as it is when `sample` and `log_prob` agree."""
        slack = 6 * self.stderr(masses) + 1e-4 + 8 / (self.replicates * self.length)
        return (jnp.abs(masses.mean(0) - 1) <= slack).all()

    def repeat(self, function: Callable[[jax.Array], Any], key: jax.Array) -> Any:
        """Joins the results of `function(key)`, which has one row for each of its replicates."""
        if self.together == self.replicates:
            return function(key)
        keys = jax.random.split(key, self.replicates // self.together)
        out = jax.lax.map(jax.checkpoint(function, prevent_cse=False), keys)
        return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), out)

    def stderr(self, means: jax.Array) -> jax.Array:
        """From the replicates' spread, widened so that two of them cover 95% as for a normal."""
        widening = stdtrit(self.replicates - 1, 0.97725) / 2
        return widening * jax.lax.stop_gradient(means).std(0, ddof=1) / self.replicates**0.5


def _component_size(law: Blend) -> int:
    return max(sum(math.prod(a.shape[1:]) for a in jax.tree.leaves(s)) for s in law.stacks) // 4


def default_budget(laws: Sequence[Law], quasi: bool) -> int:
    """Enough points for a standard error under 2e-3 in TV and Hellinger."""
    smooth = all(law.traits.quasi and law.traits.kinds == {CONTINUOUS} for law in laws)
    return 2**15 if quasi and smooth and not any(law.traits.moving for law in laws) else 2**17


@jax.custom_jvp
def first_order(x: jax.Array) -> jax.Array:
    """x, refusing a second derivative: part of that lives on a kink, where no point falls."""
    return x


@first_order.defjvp
def _first_order_jvp(primals: Any, tangents: Any) -> Any:
    reason = (
        "Sampling gives no second derivative of TV, or of a density with a corner: part of it "
        "comes from a kink, which points do not hit. One-dimensional quadrature does give one."
    )
    return primals[0], graft(1.0, refuse_gradient(primals[0], reason).sum()) * tangents[0]


def average(
    integrand: Integrand,
    laws: Sequence[Law],
    key: jax.Array,
    budget: int | None,
    quasi: bool,
    control: Control | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The integral, the mass found for each law, the standard error, and whether it converged."""
    design = Design.of(laws, budget or default_budget(laws, quasi), quasi)
    motion = motion_of(laws)
    # Fewer replicates cannot fit a slope, and shorter ones are too skewed for a free one.
    if control and (design.replicates < 16 or (design.length < 16 and not control.guess)):
        control = None

    def replicates(key: jax.Array) -> Any:
        points = design.points(laws, motion, key)
        terms = integrand.pointwise(points.logs, points.log_weight)
        if integrand.absolute or any(law.traits.kinked for law in laws):
            terms = first_order(terms)
        terms = jnp.sign(terms) * terms if integrand.absolute else terms
        seen = jax.lax.stop_gradient(jnp.abs(terms))
        evidence = [design.by_replicate(row) for row in (seen**2, seen**4, points.lost * 1.0)]
        evidence.append(design.by_replicate(seen, jnp.max))
        masses = design.by_replicate(jnp.exp(points.logs))
        controls = control and design.by_replicate(control.pointwise(points)) - control.integral
        return design.by_replicate(terms), masses, jnp.stack(evidence, 1), controls

    points_key, probe_key = jax.random.split(key)
    means, masses, evidence, controls = design.repeat(replicates, points_key)
    swing: Any = 1.0
    missed: Any = 0.0
    if control:
        slopes = _slopes(*jax.lax.stop_gradient((means, controls)))
        if control.guess:
            slopes = jnp.clip(slopes, 0, 1)
            # Two errors then span three wrong guesses, and all three are missed 5% of the time.
            swing += 2 * slopes.mean()
            # The control's error, past its noise, is mass that no point met: a rare component.
            gap = jnp.abs(jax.lax.stop_gradient(controls).mean())
            missed = 2 * jnp.maximum(gap - 2 * design.stderr(controls), 0)
        means -= slopes * controls
    value, total = means.mean(), design.replicates * design.length * len(laws)
    (second, fourth, lost), peak = evidence[:, :3].mean(0), evidence[:, 3].max()
    # Replicates that all miss a rare event agree. So the error is at least one point's worth.
    stderr = jnp.hypot(design.stderr(means), swing * peak / total)
    stderr += missed + lost * jnp.maximum(peak, 1)
    converged = design.balanced(masses) & (lost < 1e-3)
    if integrand.high == math.inf:  # When a few points carry the spread, the tail is too heavy.
        converged &= ~(total * second**2 < 12 * fourth) | (stderr < 1e-3 * (jnp.abs(value) + 0.1))
    if integrand is KL:
        p, q = jax.lax.stop_gradient(list(laws))
        diverges, far_second = probe(p, q, *Design(1, 16, 1, False).draw(p, probe_key))
        value = jnp.where(diverges, jnp.inf, value)
        converged &= ~(far_second > second + 1)
    return value, masses.mean(0), stderr, converged


def _slopes(y: jax.Array, x: jax.Array) -> jax.Array:
    """For each replicate, the slope of y on x in all the others, so that using it adds no bias."""
    moments = jnp.stack([y, x, x * y, x * x])
    y, x, xy, xx = (moments.sum(1, keepdims=True) - moments) / (len(x) - 1)
    spread = xx - x**2
    return jnp.where(spread > 1e-6 * xx + 1e-16, (xy - x * y) / spread, 0)


def _on_an_end(laws: Sequence[Law], x: jax.Array, kinds: jax.Array) -> jax.Array:
    """Whether a continuous draw has been rounded onto an end of the support that it came from."""
    if all(not law.traits.bounded and law.traits.kinds <= {CONTINUOUS, ATOM} for law in laws):
        return jnp.zeros(len(x), bool)
    hulls = jnp.array([jax.lax.stop_gradient(law).hull() for law in laws])
    low, high = jnp.repeat(hulls, len(x) // len(laws), axis=0).swapaxes(0, 1)
    clear = (x - low > 1e-15 * jnp.abs(x) + 1e-305) & ((high - x > 1e-15 * abs(x)) | (kinds > ATOM))
    return ~all_of_row(clear | (kinds == ATOM))
