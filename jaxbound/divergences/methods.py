"""Chooses a method for one divergence between single laws, from their static traits."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbound.core import Status, flag, merge, need_key, result, static
from jaxbound.core.devices import tuning
from jaxbound.core.gradients import clamp, graft
from jaxbound.core.results import Result, table
from jaxbound.core.staging import flatten
from jaxbound.distributions import nudges
from jaxbound.distributions.law import Law, take
from jaxbound.distributions.wrappers import Image, Product
from jaxbound.divergences import crossings, deterministic, sampling
from jaxbound.divergences.aligned import half_space
from jaxbound.divergences.closed_forms import closed_form
from jaxbound.divergences.integrands import KL, SQUARED_HELLINGER, TV, Integrand
from jaxbound.divergences.probes import is_curved
from jaxbound.divergences.problem import Problem, log_densities

METHODS = ("auto", "exact", "quadrature", "qmc", "mc")


@result
class Estimate(Result):
    """A number with its evidence.

    Attributes:
        value: The estimate, with the broadcast batch shape.
        stderr: Its standard error. For quadrature and sums, an estimate of the numerical error
            that includes any mass that was missed. Zero for a closed form.
        status: `Status` bits for each entry. `message` puts them in words.
        name: What was estimated.
        method: How: "exact", "quadrature", "qmc" or "mc".
    """

    value: jax.Array
    stderr: jax.Array
    status: jax.Array
    name: str = static()
    method: str = static()

    def __float__(self) -> float:
        return float(self.value)

    def __str__(self) -> str:
        rows = [("value", self.value), ("stderr", self.stderr), ("status", self.message)]
        return table(f"{self.name} ({self.method})", rows)


class Options(NamedTuple):
    """The static choices of one call. `dtype` is the precision that the caller works in."""

    method: str
    budget: int | None
    dtype: str
    rounding: float = 2.0**-23  # The relative error of the least precise parameter.


def route(integrand: Integrand, laws: list[Any], method: str) -> str:
    """The way to compute it, which is one of the cases in `estimate`."""
    for law in laws:
        if law.traits.refusal:
            raise ValueError(f"This distribution has no usable density: {law.traits.refusal}.")
    if not frozenset.intersection(*(law.traits.kinds for law in laws)):
        return "singular"
    if method in ("qmc", "mc"):
        return method
    products = all(isinstance(law, Product) for law in laws)
    if products and (integrand is not TV or laws[0].traits.event_shape[0] == 1):
        return "factors"
    if closed_form(integrand, laws):
        if method != "quadrature":
            return "formula"
    elif integrand is TV and method != "exact" and crossings.applies(laws):
        return "crossings"
    if deterministic.is_solvable(laws):
        if deterministic.is_discrete(laws):
            return "sum"
        if method != "exact":
            return "quadrature"
    if method != "auto":
        needs = "a closed form or a discrete support" if method == "exact" else "one dimension"
        raise ValueError(f'method="{method}" needs {needs} here. Use "auto" or "qmc".')
    return "qmc"


def points_held(integrand: Integrand, laws: list[Any], options: Options) -> int:
    """Roughly how many numbers one call works on at once, which decides how to group a batch."""
    laws = strip(laws)
    traits = [law.traits for law in laws]
    size = math.prod(traits[0].event_shape)
    match route(integrand, laws, options.method):
        case "factors":
            factors = [law.factors for law in laws]
            return traits[0].event_shape[0] * points_held(integrand, factors, options)
        case "qmc" | "mc":
            return size * (options.budget or 2**15)
        case "crossings":
            return 2**12 + 9 * tuning().panels * sum(
                sum(getattr(law, "sizes", [1])) for law in laws
            )
        case "sum" | "quadrature":
            return 2**14 + size * sum(trait.atoms or 0 for trait in traits)
    return 1


def estimate(integrand: Integrand, laws: list[Law], key: Any, options: Options) -> Estimate:
    """The integrand's functional of one law or two."""
    laws = strip(laws)
    way = route(integrand, laws, options.method)
    if integrand is TV and way == "sum":
        laws = list(map(nudges.with_every_outcome, laws))
    if integrand is KL and way in ("quadrature", "qmc", "mc"):
        laws = [nudges.within(laws[0], laws[1], options.rounding), laws[1]]
    match way:
        case "singular":
            return exact(integrand, jnp.array(integrand.high))
        case "factors":
            return _by_factors(integrand, laws, key, options)
        case "formula" if formula := closed_form(integrand, laws):
            return exact(integrand, formula(integrand, *laws))
        case "crossings":
            value, error = crossings.total_variation(laws, options.budget, options.dtype)
            converged = error <= deterministic.ACCEPTED_ERROR
            return _finish(integrand, laws, "quadrature", value, jnp.ones(2), error, converged)
        case "sum" | "quadrature":
            problem = _problem(integrand, laws)
            sums, converged = deterministic.solve(problem, options.budget, options.dtype)
            found = sums.values[0], sums.masses, sums.errors[0], converged
            return _finish(integrand, laws, "exact" if way == "sum" else way, *found)
    key = need_key(key, f"estimate {integrand.name} by sampling")
    control = _control(laws, options) if integrand is TV and way == "qmc" else None
    found = sampling.average(integrand, laws, key, options.budget, way == "qmc", control)
    return _finish(integrand, laws, way, *found)


def _control(laws: list[Law], options: Options) -> sampling.Control | None:
    """A control variate for TV, where one has a closed form.

    Hellinger's integrand removes over half of the variance. For mixtures of normals, ½(p - q) with
    the sign of a half-space leaves only the points at which the plane mistakes the greater density.
    """
    if closed_form(SQUARED_HELLINGER, laws) and not deterministic.is_discrete(laws):
        known = estimate(SQUARED_HELLINGER, laws, None, options._replace(method="auto")).value
        return sampling.Control(
            lambda at: SQUARED_HELLINGER.pointwise(at.logs, at.log_weight), known
        )
    if plane := half_space(laws):
        side, known = plane
        return sampling.Control(
            lambda at: TV.pointwise(at.logs, at.log_weight) * side(at.x), known, guess=True
        )
    return None


def strip(laws: list[Law], shared: int = 0) -> list[Any]:
    """Removes the outer bijections that two laws share, which change no divergence.

    Those with no parameters are seen here. The outer `shared` ones are known to be equal.
    """
    p, q = laws[0], laws[-1]
    if len(laws) == 2 and isinstance(p, Image) and isinstance(q, Image):
        (numbers, form), (_, other) = flatten(p.bijection), flatten(q.bijection)
        fits = p.base.traits.event_shape == q.base.traits.event_shape
        if fits and form == other and (shared > 0 or not numbers):
            return strip([p.base, q.base], shared - 1)
    return laws


def exact(integrand: Integrand, value: jax.Array) -> Estimate:
    """A value that has no error."""
    value = clamp(value, integrand.low, integrand.high)
    return Estimate(value, jnp.zeros_like(value), flag(False, Status.OK), integrand.name, "exact")


def _problem(integrand: Integrand, laws: list[Law]) -> Problem:
    return Problem(
        params=laws,
        log_densities=log_densities,
        terms=lambda laws, logs, log_weight, x: integrand.pointwise(logs, log_weight)[None],
        laws=laws,
        absolute=integrand.absolute,
        unbounded=integrand.high == math.inf,
    )


def _finish(
    integrand: Integrand,
    laws: list[Law],
    method: str,
    value: jax.Array,
    masses: jax.Array,
    stderr: jax.Array,
    converged: jax.Array,
) -> Estimate:
    if any(law.traits.moving for law in laws):
        value = graft(value, value + masses @ jnp.array(integrand.overlap))
    infinite = value > 1e30  # Only a density that has overflowed to "vanishing" gives so much.
    # Behind a curved transform, it may be only the transform that overflowed.
    doubted = integrand is KL and is_curved(laws[1]) and value < jnp.inf
    value = jnp.where(infinite, jnp.inf, clamp(value, integrand.low, integrand.high))
    status = flag(jnp.where(infinite, doubted, ~converged), Status.NOT_CONVERGED)
    stderr = jnp.where(infinite, 0, jax.lax.stop_gradient(stderr))
    return Estimate(value, stderr, status, integrand.name, method)


def _by_factors(integrand: Integrand, laws: list[Any], key: Any, options: Options) -> Estimate:
    """Over independent coordinates KL and entropy add, and 1 - H² multiplies."""
    size = laws[0].traits.event_shape[0]
    keys = None if key is None else jax.random.split(key, size)
    factors = [law.factors for law in laws]
    if size == 1:
        return estimate(integrand, take(factors, 0), key, options)
    parts = jax.vmap(lambda laws, key: estimate(integrand, laws, key, options))(factors, keys)
    value = 1 - (1 - parts.value).prod() if integrand is SQUARED_HELLINGER else parts.value.sum()
    random = parts.method in ("qmc", "mc")
    stderr = jnp.linalg.norm(parts.stderr) if random else parts.stderr.sum()
    surely_infinite = ((parts.value == jnp.inf) & (parts.status == 0)).any()
    status = jnp.where(surely_infinite, 0, merge(parts.status))
    return Estimate(value, jax.lax.stop_gradient(stderr), status, parts.name, parts.method)
