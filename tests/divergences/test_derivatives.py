"""Derivatives in both arguments, in both modes and of second order."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as D
import pytest
from numpyro.distributions import transforms as T
from pytest import approx
from scipy import stats

import jaxbound as jb

KEY = jax.random.key(0)
AT = np.array([0.7, 1.3, 1.9], "f")


def affine(base, loc, scale=1.0):
    return D.TransformedDistribution(base, T.AffineTransform(loc, scale))


PAIRS = {
    "smooth": lambda a, b, c: (D.StudentT(3 * a, b, 1.0), D.Gumbel(0.0, c)),
    "ends": lambda a, b, c: (D.TruncatedNormal(a, 1.0, low=-b), D.Uniform(-2.0, c)),
    "transformed": lambda a, b, c: (D.Pareto(a, b), affine(D.LogNormal(0.0, 1.0), -0.5, c)),
    "singular end": lambda a, b, c: (affine(D.Gamma(a, b), c / 4), D.Normal(1.0, 1.0)),
    "uniform mixture": lambda a, b, c: (
        jb.Mixture(D.Uniform(jnp.stack([-a, 0.0]), jnp.stack([b, 2.5])), [1.0, a]),
        D.Laplace(0.2, c),
    ),
    "counts": lambda a, b, c: (
        D.ZeroInflatedPoisson(a / 2, 3 * b),
        D.NegativeBinomial2(2 * c, 4.0),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.slow
def test_gradients_match_differences_and_sampling_is_unbiased(name):
    divergence = jb.squared_hellinger if name == "transformed" else jb.tv

    def distance(params, **options):
        return divergence(*PAIRS[name](*params), **options).value

    both = jax.jit(jax.value_and_grad(distance))
    steps = 2e-3 * np.eye(3, dtype="f")
    differences = np.array([both(AT + h)[0] - both(AT - h)[0] for h in steps]) / 4e-3
    gradient = both(AT)[1]
    assert gradient == approx(differences, abs=1e-4)

    sampled = jax.jit(
        jax.jacfwd(lambda x, key: distance(x, method="qmc", key=key, num_samples=4096))
    )
    draws = np.array([sampled(AT, key) for key in jax.random.split(KEY, 40)])
    assert (np.abs(draws.mean(0) - gradient) < 4 * draws.std(0) / 40**0.5 + 1e-4).all()


def test_moving_end_of_kl():
    kl = jax.grad(lambda b, m: jb.kl(D.Uniform(0, b), D.Normal(), method=m, key=KEY).value)
    assert kl(1.0, "auto") == approx(-2 / 3, abs=1e-5)
    assert kl(1.0, "qmc") == approx(-2 / 3, abs=2e-3)


def test_moving_faces_of_a_box():
    def tv(corner):
        p, q = D.Uniform(0.0, corner).to_event(1), D.Uniform(jnp.full(2, 0.5), 3.0).to_event(1)
        return jb.tv(p, q, key=KEY).value  # 1 - (a - 1/2)(b - 1/2)/2.5²

    assert jax.grad(tv)(jnp.array([1.0, 2.0])) == approx([-1.5 / 6.25, -0.5 / 6.25], abs=3e-3)


def test_a_slanted_moving_boundary_is_refused():
    def tv(shear, mean):
        slant = T.LowerCholeskyAffine(jnp.zeros(2), jnp.array([[1.0, 0.0], [shear, 1.0]]))
        p = D.TransformedDistribution(D.Uniform(jnp.zeros(2), 1.0).to_event(1), slant)
        return jb.tv(p, D.Normal(jnp.full(2, mean), 1.0).to_event(1), key=KEY, num_samples=64).value

    with pytest.raises(NotImplementedError, match="not aligned"):
        jax.eval_shape(jax.grad(tv), 0.5, 0.0)
    assert jax.eval_shape(jax.grad(tv, 1), 0.5, 0.0).shape == ()


@pytest.mark.parametrize("method", ["exact", "quadrature"])
def test_hessian_of_tv_follows_the_crossing(method):
    def tv(mean):
        return jb.tv(D.Normal(mean, 1.0), D.Normal(), method=method).value

    assert jax.jit(jax.hessian(tv))(1.0) == approx(-stats.norm.pdf(0.5) / 4, rel=3e-3)


@pytest.mark.parametrize("method", ["exact", "quadrature"])
def test_hessian_sees_a_kink(method):
    def kl(loc):  # |loc| + exp(-|loc|) - 1
        return jb.kl(D.Laplace(0.0, 1.0), D.Laplace(loc, 1.0), method=method).value

    assert jax.jit(jax.grad(jax.grad(kl)))(0.5) == approx(np.exp(-0.5), rel=1e-3)


def test_hessian_of_sampled_hellinger():
    def h2(mean):
        p, q = (jb.Mixture(D.Normal(m * jnp.ones((2, 2))).to_event(1)) for m in (mean, 0.0))
        return jb.squared_hellinger(p, q, key=KEY).value  # 1 - exp(-mean²/4)

    assert jax.jit(jax.hessian(h2))(1.0) == approx(np.exp(-1 / 4) / 4, abs=5e-3)


def test_second_derivative_of_sampled_tv_is_refused():
    def tv(mean):
        return jb.tv(D.Normal(mean, 1.0), D.Normal(), method="mc", key=KEY, num_samples=64).value

    for second in (jax.hessian(tv), jax.grad(jax.grad(tv)), jax.jacfwd(jax.jacfwd(tv))):
        with pytest.raises(NotImplementedError, match="second derivative"):
            jax.eval_shape(second, 1.0)


def test_grad_and_vmap_compose_in_either_order():
    def tv(shift):
        return jb.tv(D.Logistic(shift), D.Logistic()).value

    shifts = jnp.array([0.5, 1.0, 30.0])
    expected = 1 / np.cosh(shifts / 4) ** 2 / 4
    assert jax.jit(jax.vmap(jax.grad(tv)))(shifts) == approx(expected, abs=1e-4)
    assert jax.jit(jax.grad(lambda s: jax.vmap(tv)(s).sum()))(shifts) == approx(expected, abs=1e-4)


@pytest.mark.parametrize(("budget", "error"), [(128, 1e-4), (64, 1e-3)])
def test_the_least_budgets_fit_their_mesh_and_have_derivatives(budget, error):
    def tv(loc, budget):
        p, q = (jb.Mixture(D.Logistic(a, 0.6)) for a in (loc, jnp.array([-1.0, 0.3, 2.0])))
        return jb.tv(p, q, num_samples=budget).value

    loc, x = jnp.array([-2.0, 0.5, 0.9]), np.linspace(-12, 12, 200_001)
    gaps = x[:, None] - np.asarray(loc)
    p = stats.logistic.pdf(gaps, 0, 0.6) / 3
    q = stats.logistic.pdf(x[:, None], [-1.0, 0.3, 2.0], 0.6).mean(1)
    side = np.sign(p.sum(1) - q) * (x[1] - x[0]) / 2
    value, gradient = jax.value_and_grad(tv)(loc, budget)
    np.testing.assert_allclose(value, side @ (p.sum(1) - q), atol=error)
    np.testing.assert_allclose(gradient, side @ (p * np.tanh(gaps / 1.2) / 0.6), atol=error)


def test_kl_has_its_one_sided_derivative_where_both_probabilities_are_zero():
    p, q, toward = np.float32([[0.5, 0.5, 0], [0.25, 0.75, 0], [-1, 0, 1]])
    gradient = jax.grad(lambda q: jb.kl(D.Categorical(p), D.Categorical(q)).value)(q)
    assert gradient @ toward == approx(p[0] / q[0])


def test_tv_keeps_a_bounded_gradient_where_only_rounding_parts_the_densities():
    def distance(loc, scale, weights):
        p = jb.Mixture(D.Logistic(loc, scale), weights)
        fixed = jax.lax.stop_gradient(loc)
        return jb.tv(p, jb.Mixture(D.Logistic(fixed[::-1], scale[::-1]), weights[::-1])).value

    loc, scale, weights = np.random.default_rng(0).uniform(0.3, 3, (3, 100, 6)).astype("f")
    slopes = jax.jit(jax.vmap(jax.grad(distance)))(loc, scale, weights)
    # Shifting a logistic moves TV by at most its weight times its peak density.
    assert (abs(slopes) <= 1.01 * weights / weights.sum(1, keepdims=True) / (4 * scale)).all()
