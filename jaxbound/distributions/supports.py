"""What numpyro's constraints say about supports and parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution, constraints

from jaxbound.distributions.law import ATOM, CONTINUOUS, all_of_row

# Sets with no volume in the space around them. Each is a kind of point, after ATOM.
_SURFACES = (
    type(constraints.simplex),
    type(constraints.sphere),
    constraints.zero_sum,
    type(constraints.corr_cholesky),
    type(constraints.corr_matrix),
    type(constraints.scaled_unit_lower_cholesky),
    type(constraints.lower_cholesky),
    type(constraints.positive_definite),
)


def declared(d: Any) -> Any:
    """The support of `d`, or None where its class gives none."""
    return None if constraints.is_dependent(d.support) else d.support


def _core(support: Any) -> Any:
    return getattr(support, "base_constraint", support)


def kind_of(support: Any) -> int:
    """The kind of the points in a support."""
    if support.is_discrete:
        return ATOM
    found = (i for i, surface in enumerate(_SURFACES) if isinstance(_core(support), surface))
    return next((ATOM + 1 + i for i in found), CONTINUOUS)


def is_rectangular(support: Any) -> bool:
    """Whether the support constrains each coordinate on its own."""
    return _core(support).event_dim == 0


def has_ends(support: Any) -> bool:
    """Whether the support bounds some coordinate by a number."""
    return hasattr(_core(support), "lower_bound") or hasattr(_core(support), "upper_bound")


def has_parameters(support: Any) -> bool:
    """Whether the support's ends are numbers of the distribution's own."""
    return not isinstance(_core(support), constraints.ParameterFreeConstraint)


def ends(support: Any) -> tuple[Any, Any]:
    """The least and the greatest value of a coordinate."""
    core = _core(support)
    if core is constraints.boolean or core is constraints.simplex:
        return 0, 1
    if isinstance(core, constraints.multinomial):
        return 0, core.upper_bound
    return getattr(core, "lower_bound", -jnp.inf), getattr(core, "upper_bound", jnp.inf)


def around(parts: list[Any], low: Any, high: Any, *, discrete: bool) -> Any:
    """One coordinate's constraint, for a union of supports that runs from `low` to `high`.

    The types of the `parts` decide which ends are finite, so `jit` does not change the answer.
    """
    if discrete:
        return constraints.integer_interval(low, high)
    below, above = (
        all(hasattr(_core(part), end) or _core(part) is constraints.boolean for part in parts)
        for end in ("lower_bound", "upper_bound")
    )
    if below:
        return constraints.interval(low, high) if above else constraints.greater_than_eq(low)
    return constraints.less_than_eq(high) if above else constraints.real


def contains(support: Any, x: jax.Array) -> Any:
    """Whether each row of `x` meets the conditions that `ends` does not express.

    Points of a surface's kind are on it. Rounding would fail numpyro's tests of that.
    """
    if support is None or is_rectangular(support):
        return True
    if _core(support) is constraints.simplex:
        return all_of_row(jnp.abs(x.sum(-1) - 1) < 1e-4)
    return kind_of(support) > ATOM or all_of_row(support(jax.lax.stop_gradient(x)))


def parameters_in_range(d: Any) -> jax.Array:
    """Whether one member of a family has no NaN, and meets its declared constraints."""
    checks = [jnp.array(True)]
    for name, value in vars(d).items():
        if isinstance(value, Distribution) and not name.startswith("_"):
            checks.append(parameters_in_range(value))
        elif isinstance(value, jax.Array):
            checks.append(_meets(d.arg_constraints.get(name), name, value).all())
    if support := declared(d):
        low, high = ends(support)
        checks.append(jnp.all(low <= high if support.is_discrete else low < high))
    return jnp.stack(checks).all()


def _meets(constraint: Any, name: str, value: jax.Array) -> jax.Array:
    if constraint is None or constraints.is_dependent(constraint) or name in ("low", "high"):
        return ~jnp.isnan(value)
    if name == "logits":  # A logit of -inf is a probability of zero.
        return value < jnp.inf
    if constraint is constraints.lower_cholesky:
        return jnp.isfinite(value).all() & (jnp.diagonal(value, 0, -2, -1) > 0)
    if constraint is constraints.simplex:
        return (value >= 0).all() & (jnp.abs(value.sum(-1) - 1) < 1e-4)
    finite = jnp.isfinite(value).all()
    return finite & constraint(value) if is_rectangular(constraint) else finite
