"""The public divergences: checks, batches and compilation around `methods.estimate`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, TransformedDistribution

from jaxbound.core import Status, choose, flag, is_concrete, optional_key, whole_number
from jaxbound.core.devices import tuning
from jaxbound.core.gradients import hold_if, safe_sqrt, spoil
from jaxbound.core.one_pass import scalar_in_float64
from jaxbound.core.staging import flatten, in_float64
from jaxbound.distributions import members
from jaxbound.distributions.batch import common_shape, map_members
from jaxbound.distributions.boxes import Box, box, box_distribution, holds_function, unbox
from jaxbound.distributions.convert import as_laws, is_valid, single_transforms
from jaxbound.distributions.mixture import working_dtype
from jaxbound.divergences import methods
from jaxbound.divergences.closed_forms import REGISTERED
from jaxbound.divergences.integrands import ENTROPY, KL, SQUARED_HELLINGER, TV, Integrand
from jaxbound.divergences.methods import Estimate, Options

MOST_SAMPLES = 2**30


def tv(
    p: Distribution,
    q: Distribution,
    *,
    key: jax.Array | None = None,
    num_samples: int | None = None,
    method: str = "auto",
) -> Estimate:
    """The total variation distance, sup_A |P(A) - Q(A)|, in [0, 1].

    It works under `jit`, `vmap` and `grad`, and is differentiable in both arguments.

    Args:
        p: Any numpyro distribution with a normalised density.
        q: Another, with the same event shape. The batch shapes broadcast.
        key: A random key. Only the sampling methods need one.
        num_samples: The whole budget of points for each pair. Sampling spends it; quadrature and
            sums stop early once they have converged.
        method: "exact", "quadrature" (one dimension), "qmc", "mc", or "auto" for the first of
            these that applies.

    Example:
        >>> round(float(jb.tv(dist.Normal(0.0, 1.0), dist.Normal(1.0, 1.0)).value), 4)
        0.3829
    """
    return _call(TV, False, key, num_samples, method, p=p, q=q)


def kl(
    p: Distribution,
    q: Distribution,
    *,
    key: jax.Array | None = None,
    num_samples: int | None = None,
    method: str = "auto",
) -> Estimate:
    """The Kullback-Leibler divergence KL(p‖q) = E_p log(p/q), in nats. Arguments as in `tv`.

    It is inf where p has mass that q lacks, or tails too heavy for q's. Where that cannot be
    decided, the status is `NOT_CONVERGED`.
    """
    return _call(KL, False, key, num_samples, method, p=p, q=q)


def squared_hellinger(
    p: Distribution,
    q: Distribution,
    *,
    key: jax.Array | None = None,
    num_samples: int | None = None,
    method: str = "auto",
) -> Estimate:
    """The squared Hellinger distance H² = 1 - ∫√(pq), in [0, 1]. Arguments as in `tv`."""
    return _call(SQUARED_HELLINGER, False, key, num_samples, method, p=p, q=q)


def hellinger(
    p: Distribution,
    q: Distribution,
    *,
    key: jax.Array | None = None,
    num_samples: int | None = None,
    method: str = "auto",
) -> Estimate:
    """The Hellinger distance H, in [0, 1]. Its gradient at p = q is zero. Arguments as in `tv`."""
    return _call(SQUARED_HELLINGER, True, key, num_samples, method, p=p, q=q)


def entropy(
    p: Distribution,
    *,
    key: jax.Array | None = None,
    num_samples: int | None = None,
    method: str = "auto",
) -> Estimate:
    """The entropy -E_p log p, in nats: differential where p is continuous. Arguments as in `tv`."""
    return _call(ENTROPY, False, key, num_samples, method, p=p)


def cross_entropy(
    p: Distribution,
    q: Distribution,
    *,
    key: jax.Array | None = None,
    num_samples: int | None = None,
    method: str = "auto",
) -> Estimate:
    """The cross-entropy -E_p log q, as the entropy of p plus KL(p‖q). Arguments as in `tv`."""
    half = num_samples and max(whole_number("num_samples", num_samples, least=4) // 2, 4)
    boxes, plan = _plan(KL, False, half, method, p=p, q=q)
    out = _cross_entropy(boxes, optional_key(key), plan)
    raise_if_invalid(out.status, boxes)
    return out


def options_for(method: str, num_samples: int | None) -> Options:
    """The checked static choices of a call."""
    if num_samples is not None:
        num_samples = whole_number("num_samples", num_samples, least=4, most=MOST_SAMPLES)
    return Options(choose("method", method, methods.METHODS), num_samples, working_dtype())


def raise_if_invalid(status: Any, boxes: dict[str, Any]) -> None:
    """Turns a concrete `INVALID_PARAMETERS` into an error that names the argument."""
    invalid = Status.INVALID_PARAMETERS.value
    if is_concrete(status) and np.count_nonzero(np.asarray(status) & invalid):
        for name, boxed in boxes.items():
            if not np.all(is_valid(boxed)):
                raise ValueError(f"{name} has a parameter or weight that is NaN or out of range.")


class _Plan(NamedTuple):
    """All that is static in a call. `root` asks for the square root."""

    integrand: Integrand
    root: bool
    options: Options
    rule: Any = None  # A registered closed form.
    shared: int = 0  # How many outer transforms the two sides share.


def _plan(
    integrand: Integrand, root: bool, num_samples: Any, method: str, **given: Any
) -> tuple[dict[str, Box], _Plan]:
    boxes = {name: box_distribution(name, d) for name, d in given.items()}
    options = options_for(method, num_samples)
    rule = REGISTERED.get((integrand.name, *map(type, given.values())))
    rule = rule if method in ("auto", "exact") else None
    return boxes, _Plan(integrand, root, options, rule, _count_shared(*given.values()))


def _call(
    integrand: Integrand, root: bool, key: Any, num_samples: Any, method: str, **given: Any
) -> Estimate:
    boxes, plan = _plan(integrand, root, num_samples, method, **given)
    out = _compiled(boxes, optional_key(key), plan)
    raise_if_invalid(out.status, boxes)
    return out


def _count_shared(p: Any, q: Any = None) -> int:
    """How many outer transforms are the same on both sides, and will stay so under `grad`."""
    if not (isinstance(p, TransformedDistribution) and isinstance(q, TransformedDistribution)):
        return 0

    def same(a: Any, b: Any) -> bool:
        return a is b or (is_concrete(a, b) and np.array_equal(a, b))

    chains = ([box(step) for step in single_transforms(d.transforms)][::-1] for d in (p, q))
    count = 0
    for a, b in zip(*chains, strict=False):
        if flatten(a)[1] != flatten(b)[1] or not jax.tree.all(jax.tree.map(same, a, b)):
            break
        count += 1
    return count


@functools.partial(jax.jit, static_argnums=2)
def _cross_entropy(boxes: dict[str, Box], key: Any, plan: _Plan) -> Estimate:
    keys = (None, None) if key is None else jax.random.split(key)
    own = _compiled({"p": boxes["p"]}, keys[0], _Plan(ENTROPY, False, plan.options))
    extra = _compiled(boxes, keys[1], plan)
    slower = max(own.method, extra.method, key=methods.METHODS.index)
    stderr, status = jnp.hypot(own.stderr, extra.stderr), own.status | extra.status
    value = hold_if(extra.value == jnp.inf, own.value) + extra.value
    return Estimate(value, stderr, status, "cross_entropy", slower)


@functools.partial(jax.jit, static_argnums=2)
def _compiled(boxes: dict[str, Box], key: Any, plan: _Plan) -> Estimate:
    integrand, options, rule, shared = plan.integrand, plan.options, plan.rule, plan.shared
    floats = [a.dtype for a in jax.tree.leaves(boxes) if jnp.issubdtype(a.dtype, jnp.floating)]
    rounding = max(float(jnp.finfo(dtype).eps) for dtype in (options.dtype, *floats))
    options = options._replace(rounding=rounding)

    def finish(out: Estimate, laws: Any) -> Estimate:
        if plan.root:
            value = safe_sqrt(out.value)
            stderr = jnp.sqrt(out.value + out.stderr) - value
            out = Estimate(
                value, jax.lax.stop_gradient(stderr), out.status, "hellinger", out.method
            )
        bad = ~jnp.stack([law.valid() for law in laws]).all()
        status = jnp.where(bad, Status.INVALID_PARAMETERS.value, out.status)
        status |= flag(jnp.isnan(out.value) & ~bad, Status.NOT_CONVERGED)
        stderr = jnp.where(bad, jnp.nan, out.stderr)
        value = spoil(hold_if(out.value == jnp.inf, out.value), bad, laws)
        return dataclasses.replace(out, value=value, stderr=stderr, status=status)

    def member(*args: Any) -> Estimate:
        *laws, extra = args
        if rule is not None:
            return finish(methods.exact(integrand, extra), laws)
        return finish(
            methods.estimate(integrand, methods.strip(laws, shared), extra, options), laws
        )

    def run(boxes: dict[str, Box], key: Any) -> Estimate:
        shapes = {name: tuple(unbox(boxed).event_shape) for name, boxed in boxes.items()}
        if len(set(shapes.values())) > 1:
            raise ValueError(
                f"p has event shape {shapes['p']} but q has event shape {shapes['q']}."
            )
        batches = {k: as_laws(v, options.dtype) for k, v in boxes.items()}
        shape = common_shape(**{name: batch.shape for name, batch in batches.items()})
        if rule is not None:
            extra = jnp.broadcast_to(jnp.asarray(rule(*unbox(list(boxes.values()))), float), shape)
        else:
            extra = key if key is None or shape == () else jax.random.split(key, shape)
        laws = methods.strip([batch.law for batch in batches.values()], shared)
        group = tuning().held // (1 if rule else methods.points_held(integrand, laws, options))
        return map_members(member, list(batches.values()), extra, group=group)

    single = all(members.is_single(unbox(boxed)) for boxed in boxes.values())
    # The one-pass rule calls `run` again later, when what a function closes over is out of scope.
    one_pass = single and not holds_function(boxes)
    return (scalar_in_float64 if one_pass else in_float64)(run, boxes, key)
