"""The fastest accurate form for the log densities of a stack of components.

Normal and Student-t components depend on a point through M = |A(x - μ)|². Expanding that square
turns K × N values of M into one matrix product, but the expansion cancels when components lie far
from their centre relative to their width. So each call measures that distance, and then chooses.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxbound.core import result, static
from jaxbound.core.devices import tuning
from jaxbound.core.gradients import graft
from jaxbound.core.jaxlib_faults import unfused
from jaxbound.core.log_gamma import log_gamma
from jaxbound.core.staging import cast, largest
from jaxbound.distributions.densities import CORNER, rounded_abs
from jaxbound.distributions.draws import builtin_name
from jaxbound.distributions.exponential import exponential_form
from jaxbound.distributions.family import Family
from jaxbound.distributions.kernels import settled
from jaxbound.distributions.law import Law, all_of_row
from jaxbound.distributions.mixing import LONG_ROW, Form, product
from jaxbound.distributions.wrappers import Product

# The expansion loses about 8 roundings of the squared distance, in widths, from the centre.
# These limits keep that loss under 3e-4 when the work is in float32, and 1e-9 when in float64.
_REACH = {("float32", "float32"): 512, ("float32", "float64"): 1e11, ("float64", "float64"): 1e6}
_REACH_ON_A_LINE = 64  # Differences cost little there, so we give up fewer of a gradient's digits.

_FEW = 16  # Below this many components, a matrix product saves nothing.


def _laplace(z: jax.Array) -> jax.Array:
    return jnp.abs(z) + math.log(2)


def _rounded_laplace(z: jax.Array) -> jax.Array:
    return rounded_abs(z, CORNER) + math.log(2)


def _logistic(z: jax.Array) -> jax.Array:
    distance = jnp.where(z < 0, -z, z)  # Either sign gives the same function, and its derivatives.
    return distance + 2 * jnp.log(1 + jnp.exp(-distance))


# How the log density of a scalar family with straight tails falls, in z = (x - μ) / σ.
_FALLS = {"Laplace": _laplace, "Logistic": _logistic}


@result
class _Shape:
    """K components in d dimensions.

    The log density is `peak` less one of M/2, `power` log(1 + M), or `fall(z)`.
    """

    loc: jax.Array  # K × d
    whiten: jax.Array  # K × d for a diagonal A, or K × d × d
    peak: jax.Array  # K
    power: jax.Array | None  # K, or K × d for a Student-t in each coordinate
    fall: Callable[[jax.Array], jax.Array] | None = static(default=None)


def with_form(
    stack: Law,
    offsets: jax.Array,
    kind: Any,
    dtype: str,
    use: Callable[[Form], Any],
    *,
    summed: bool = False,
) -> Any:
    """Calls `use` with a form for the components' log densities plus `offsets`.

    Its points are `(x, kinds)`, and `kinds` is None where `kind` is one integer. `dtype` is the
    precision needed. `summed` says that the gradient of a large sum over points is wanted.
    """
    size, dims, leaf = len(offsets), math.prod(stack.traits.event_shape), _leaf(stack)
    plain = isinstance(kind, int) and stack.traits.kinds == {kind}
    if plain and isinstance(leaf, Family) and (form := exponential_form(leaf, offsets)):
        return use(form)
    if not plain or (shape := _shape_of(stack, size, dtype)) is None:

        def general(params: Any, points: Any) -> jax.Array:
            (stack, offsets), (x, kinds) = params, points
            logs = jax.vmap(lambda law: law.log_density(x, kind if kinds is None else kinds))(stack)
            return logs + offsets[:, None]

        return use(Form((stack, offsets), None, general, 2 * size * dims))
    shape = dataclasses.replace(shape, peak=shape.peak + offsets)

    def by_differences(terms: Callable[..., jax.Array], shape: _Shape) -> Any:
        shape = cast(shape, dtype)
        fixed = dataclasses.replace(shape, peak=jax.lax.stop_gradient(shape.peak))
        levels = graft(jnp.zeros_like(shape.peak), shape.peak)
        by_point = _by_point if dims == 1 else None
        return use(Form(fixed, levels, terms, size * dims, by_point, finish=_nothing_at_infinity))

    # On a line, differences give the terms fastest, but a product gives normals' gradient fastest.
    normal = shape.power is None and not shape.fall
    moments = summed and normal and size >= LONG_ROW and tuning().fused
    if (dims == 1 and not moments) or size < _FEW or getattr(shape.power, "ndim", 1) == 2:
        return by_differences(_differences, shape)

    centre, unit, reach = _centre(jax.lax.stop_gradient(shape))

    def by_product(inner: str, shape: _Shape) -> Any:
        params = (centre, unit, *_expand(shape, centre, unit))
        factorise = functools.partial(_factorise, inner, shape.whiten.ndim == 3)

        def terms(params: Any, points: Any) -> jax.Array:
            out = product(*factorise(params, points)).astype(dtype)
            return out if shape.power is None else _from_square(out, *cast(params[3:], dtype))

        def direct(params: Any, points: Any) -> jax.Array:
            return _by_point(params[-1], points)

        linear = factorise if shape.power is None else None
        form = Form(params, None, terms, size + len(params[2]), None, linear, _nothing_at_infinity)
        if dims == 1:
            form = dataclasses.replace(form, params=(*params, cast(shape, dtype)), by_point=direct)
        return use(form)

    wide = dtype == "float64" or (tuning().wide_products and dims > 1)
    inners = ["float64"] if wide else []
    if dtype == "float32" and shape.whiten.ndim == 2:  # Correlations cancel even near the centre.
        inners.insert(0, "float32")
    limits = [_REACH[dtype, inner] if dims > 1 else _REACH_ON_A_LINE for inner in inners]
    too_far = sum((~(reach <= limit) for limit in limits), jnp.int32(0))
    branches = [functools.partial(by_product, inner) for inner in inners]
    # The branch that runs writes zeros for all that the others keep, so none may keep K × d × N.
    recomputed = functools.partial(by_differences, jax.checkpoint(_differences, prevent_cse=False))
    return jax.lax.switch(largest(too_far), [*branches, recomputed], shape)


def within_range(stack: Law, weights: jax.Array, x: jax.Array, dtype: str) -> tuple[Any, Any, Any]:
    """Scalar points pulled in to where z² fits in float32, and a and b that continue the tails.

    Quadrature goes much further out. By then the mixture's log density is its leading term alone,
    which is a + b × its value at the nearer point.
    """
    shape = _shape_of(stack, len(weights), dtype) if x.ndim == 1 and dtype == "float32" else None
    if shape is None:
        return x, None, None
    loc, whiten, power = jax.lax.stop_gradient((shape.loc, shape.whiten, shape.power))
    # However narrow one component is, the widest must have reached its tail.
    reach = jnp.minimum(jnp.maximum(1e17 / whiten.max(), 1e4 / whiten.min()), 1e37)
    x, a = _finite(x), jnp.where(jnp.isfinite(x), 0, -jnp.inf)
    near = jnp.clip(x, loc.min() - reach, loc.max() + reach)
    ratio = 1 + jnp.abs(x - near) / reach
    if shape.power is None:
        return near, a, ratio if shape.fall else ratio**2
    heaviest = shape.power[jnp.argmin(jnp.where(weights > 0, power, jnp.inf))]  # type: ignore[arg-type]
    return near, a - 2 * heaviest * jnp.log(ratio), jnp.ones_like(x)


def elliptical(stack: Law, size: int) -> tuple[jax.Array, jax.Array, jax.Array | None] | None:
    """The locations, scale factors and degrees of freedom of normal or Student-t components.

    A factor is K × d where it is diagonal, and otherwise K × d × d. Other families give None.
    """
    if not (name := elliptical_name(stack)):
        return None
    d = _leaf(stack).dist
    if name.startswith("Multivariate"):
        factor = jnp.tril(d.scale_tril).reshape(size, *d.scale_tril.shape[-2:])
    else:
        factor = jnp.reshape(d.scale, (size, -1))
    loc = jnp.broadcast_to(jnp.reshape(d.loc, (size, -1)), factor.shape[:2])
    df = None if name.endswith("Normal") else jnp.reshape(d.df, (size, -1)).astype(float)
    return loc.astype(float), factor.astype(float), df


def elliptical_name(stack: Law) -> str:
    """The family's name, if it is one that `elliptical` reads, and otherwise ""."""
    leaf = _leaf(stack)
    name = builtin_name(leaf.dist) if isinstance(leaf, Family) else ""
    bare = name.removeprefix("Multivariate") if leaf is stack else name
    return name if bare in ("Normal", "StudentT") else ""


def _leaf(stack: Law) -> Any:
    return _leaf(stack.factors) if isinstance(stack, Product) else stack


def _shape_of(stack: Law, size: int, dtype: str) -> _Shape | None:
    d = stack.dist if isinstance(stack, Family) else None
    if d is not None and dtype == "float32" and (fall := _FALLS.get(builtin_name(d))):
        loc, scale = (jnp.reshape(a, (size, 1)).astype(float) for a in (d.loc, d.scale))
        fall = _rounded_laplace if stack.traits.kinked else fall
        return _Shape(loc, 1 / scale, -jnp.log(scale[:, 0]), None, fall)
    if (found := elliptical(stack, size)) is None:
        return None
    loc, factor, df = found
    if factor.ndim == 2:
        whiten, log_volume, dims = 1 / factor, jnp.log(factor), 1
    else:
        dims = loc.shape[1]
        whiten = solve_triangular(factor, jnp.broadcast_to(jnp.eye(dims), factor.shape), lower=True)
        log_volume = jnp.log(jnp.diagonal(factor, 0, 1, 2)).sum(1, keepdims=True)
    if df is None:
        peak = -log_volume - dims / 2 * math.log(2 * math.pi)
        return _Shape(loc, whiten, peak.sum(1), None)
    power = (df + dims) / 2
    peak = log_gamma(power) - log_gamma(df / 2) - dims / 2 * jnp.log(df * math.pi) - log_volume
    whiten = whiten / jnp.sqrt(df if whiten.ndim == 2 else df[..., None])
    return _Shape(loc, whiten, peak.sum(1), power[:, 0] if power.shape[1] == 1 else power)


def _rounded(points: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The points in `dtype`, and what that takes from them: far from zero, a share of a width."""
    wide, info = _finite(points[0]).reshape(len(points[0]), -1), jnp.finfo(dtype)
    rest = jax.lax.stop_gradient(wide - jax.lax.reduce_precision(wide, info.nexp, info.nmant))
    return wide.astype(dtype), rest.astype(dtype)


def _on_a_line(shape: _Shape, points: Any, axis: int) -> jax.Array:
    """The terms of scalar components, which run along `axis`."""
    x, rest = (jnp.expand_dims(settled(a[:, 0]), axis) for a in _rounded(points, shape.loc.dtype))
    loc, whiten, peak, power = jax.tree.map(
        lambda a: jnp.expand_dims(a.ravel(), 1 - axis),
        (shape.loc, shape.whiten, shape.peak, shape.power),
    )
    if shape.fall:
        return peak - shape.fall((x - loc + rest) * whiten)
    if power is None:
        return peak - _square(loc, whiten * math.sqrt(0.5), x, rest)
    return peak - power * jnp.log1p(_square(loc, whiten, x, rest))


_by_point = functools.partial(_on_a_line, axis=1)


def _differences(shape: _Shape, points: Any) -> jax.Array:
    if shape.loc.shape[1] == 1:
        return _on_a_line(shape, points, 0)
    x, rest = map(_finite, _rounded(points, shape.loc.dtype))  # Rounding may overflow.
    gap = x.T - shape.loc[:, :, None] + settled(rest).T
    if shape.whiten.ndim == 2:
        z = gap * shape.whiten[:, :, None]
    else:
        z = unfused(jnp.matmul(shape.whiten, gap, precision="highest"))
    if shape.power is not None and shape.power.ndim == 2:
        return shape.peak[:, None] - (shape.power[:, :, None] * jnp.log1p(z * z)).sum(1)
    return _from_square((z * z).sum(1), shape.peak, shape.power)


@jax.custom_jvp
def _square(loc: jax.Array, whiten: jax.Array, x: jax.Array, rest: jax.Array) -> jax.Array:
    return ((x - loc + rest) * whiten) ** 2


@functools.partial(_square.defjvp, symbolic_zeros=True)
def _square_jvp(primals: Any, tangents: Any) -> Any:
    """In terms of z alone, so that the backward pass stores one K × N array and not three."""
    loc, whiten, x, rest = primals
    zero = jax.custom_derivatives.SymbolicZero
    d_loc, d_whiten, d_x, _ = (0.0 if isinstance(t, zero) else t for t in tangents)
    z = (x - loc + rest) * whiten
    return z * z, z * (2 * whiten * (d_x - d_loc) + z * (2 * d_whiten / whiten))


def _finite(x: jax.Array) -> jax.Array:
    """A point that is not finite must not spoil the others' gradient."""
    return jnp.where(jnp.isfinite(x), x, 0)


def _nothing_at_infinity(out: jax.Array, points: Any) -> jax.Array:
    return jnp.where(all_of_row(jnp.isfinite(points[0])), out, -jnp.inf)


def _from_square(square: jax.Array, peak: jax.Array, power: jax.Array | None) -> jax.Array:
    fall = square / 2 if power is None else power[:, None] * jnp.log1p(square)
    return peak[:, None] - fall


def _centre(shape: _Shape) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The origin and the units of the expansion, and the largest squared distance from there."""
    full = shape.whiten.ndim == 3
    precision = (shape.whiten**2).sum(1) if full else shape.whiten**2
    centre = (precision * shape.loc).sum(0) / precision.sum(0)
    gap = jnp.abs(shape.loc - centre)
    z = (jnp.abs(shape.whiten) * gap[:, None]).sum(2) if full else shape.whiten * gap
    reach = ((z**2).sum(1) * (1 if shape.power is None else 2 * shape.power)).max()
    return centre, precision.mean(0) ** -0.5, reach


def _expand(shape: _Shape, centre: jax.Array, unit: jax.Array) -> tuple[jax.Array, Any, Any]:
    """The coefficients of the features (xᵢxⱼ, xᵢ, 1): in M, or for a normal in the log density."""
    loc, whiten = (shape.loc - centre) / unit, shape.whiten * unit
    if whiten.ndim == 2:
        second = whiten**2
        first = second * loc
    else:
        precision = whiten.swapaxes(1, 2) @ whiten
        i, j = np.triu_indices(len(centre))
        second, first = precision[:, i, j] * (2 - (i == j)), (precision * loc[:, None]).sum(2)
    constant = (first * loc).sum(1, keepdims=True)
    if shape.power is None:
        return jnp.hstack([-second / 2, first, shape.peak[:, None] - constant / 2]).T, None, None
    return jnp.hstack([second, -2 * first, constant]).T, shape.peak, shape.power


def _factorise(inner: str, full: bool, params: Any, points: Any) -> tuple[jax.Array, jax.Array]:
    centre, unit, coefficients = params[:3]
    x = (_finite(points[0]).reshape(len(points[0]), -1) - centre) * (1 / unit)
    x = settled(settled(x.astype(inner)).T)  # XLA vectorises no step that it joins to a transpose.
    i, j = np.triu_indices(len(centre))
    features = jnp.vstack([x[i] * x[j] if full else x * x, x, jnp.ones_like(x[:1])])
    return coefficients.astype(inner), features
