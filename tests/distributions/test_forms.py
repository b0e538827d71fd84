"""The families whose mixtures have a fast form of their own, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as D
import pytest
from scipy import special, stats

import jaxbound as jb

FAMILIES = {
    "exponential": (lambda a, b: D.Exponential(a * b), lambda a, b: stats.expon(0, 1 / a / b)),
    "gamma": (D.Gamma, lambda a, b: stats.gamma(a, 0, 1 / b)),
    "beta": (D.Beta, stats.beta),
    "poisson": (lambda a, b: D.Poisson(a * b), lambda a, b: stats.poisson(a * b)),
    "log-normal": (D.LogNormal, lambda a, b: stats.lognorm(b, 0, np.exp(a))),
    "laplace": (D.Laplace, stats.laplace),
    "logistic": (D.Logistic, stats.logistic),
}
A, B, WEIGHTS = np.float32([[1, 2.5, 40, 0.5], [1, 0.25, 3, 0.75], [0.5, 0.25, 0.25, 0]])
ORDINARY = np.float32([0.125, 0.375, 0.75, 2, 7, 130])
EXTREME = np.float32([-1, 0, 1e-30, 1, 1e6, 1e30, -1e30])


def log_density(name, a, b, weights, x):
    frozen = FAMILIES[name][1](a, b)
    logs = (frozen.logpmf if name == "poisson" else frozen.logpdf)(x[:, None])
    if name == "laplace":  # SciPy's underflows.
        logs = -abs(x[:, None] - a) / b - np.log(2 * b)
    return special.logsumexp(logs[:, weights != 0], 1, weights[weights != 0] / weights.sum())


@pytest.mark.parametrize(
    ("name", "device", "copies"),
    [(name, "cpu", 1) for name in FAMILIES] + [("gamma", "accelerator", 1), ("gamma", "cpu", 12)],
)
def test_values_and_derivatives(name, device, copies, tune):
    tune(device)
    x = np.append(ORDINARY, EXTREME)
    args = [np.float64(a) for a in (A, B, WEIGHTS, x)]
    expected = log_density(name, *args)
    counted = np.isfinite(expected) & np.isin(x, ORDINARY)

    def total(a, b, weights, x):
        a, b, weights = (jnp.tile(row, copies) for row in (a, b, weights))
        out = jb.Mixture(FAMILIES[name][0](a, b), weights).log_prob(x)
        return jnp.where(counted, out, 0).sum(), out

    gradients, found = jax.jit(jax.grad(total, (0, 1, 2, 3), has_aux=True))(A, B, WEIGHTS, x)
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-6)
    for i, gradient in enumerate(gradients[: 3 if name == "poisson" else 4]):
        assert np.isfinite(gradient).all()
        for j in range(3):
            step = [1e-6 * (np.arange(len(a)) == j) * (i == k) for k, a in enumerate(args)]
            up, down = (log_density(name, *map(op, args, step)) for op in (np.add, np.subtract))
            slope = (up[counted] - down[counted]).sum() / 2e-6
            assert gradient[j] == pytest.approx(slope, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", ["gamma", "log-normal", "laplace"])
def test_a_large_table_keeps_points_whose_densities_are_far_apart(name):
    """The points of a large block share the first one's peak, unless that would lose one."""
    a, b, weights = (np.tile(row, 12) for row in (A, B, WEIGHTS))
    log_prob = jax.jit(jb.Mixture(FAMILIES[name][0](a, b), weights).log_prob)
    for odd in [1, 60, 90, 130, 200, *EXTREME]:
        for place in (0, 1):
            x = np.linspace(0.1, 7, 2800, dtype="f")
            x[place] = odd
            expected = log_density(name, *map(np.float64, (A, B, WEIGHTS, x)))
            np.testing.assert_allclose(log_prob(x), expected, atol=2e-5, rtol=1e-6)


def test_the_gradient_of_a_long_sum_under_scalar_normals(tune):
    tune("cpu", block=2**12)
    rng = np.random.default_rng(0)
    step = jax.jit(jax.grad(lambda *a: jb.Mixture(D.Normal(*a[:2])).log_prob(a[2]).sum(), (0, 1)))
    for spread, offset in [(1, 0), (1, 1e4), (6, 0), (1e3, 0)]:
        loc, scale = np.float32([rng.normal(offset, spread, 64), rng.uniform(0.5, 2, 64)])
        x = np.float32(rng.normal(np.tile(loc, 5), 2))
        z = (np.float64(x[:, None]) - loc) / scale
        shares = special.softmax(stats.norm.logpdf(z) - np.log(scale), 1) / scale
        for found, terms in zip(step(loc, scale, x), (z, z**2 - 1), strict=True):
            exact = (shares * terms).sum(0)
            assert np.linalg.norm(found - exact) < 1e-4 * np.linalg.norm(exact)


def test_coordinates_of_an_exponential_family_add_up():
    rates = np.float32([[1, 3e6], [0.5, 3.001e6], [2, 7]])
    x = np.array([[0, 3_000_500], [3, 5], [1, -1], [0.5, 2]])
    expected = special.logsumexp(stats.poisson(np.float64(rates)).logpmf(x[:, None]).sum(2), 1)
    found = jb.Mixture(D.Poisson(rates).to_event(1)).log_prob(x)
    np.testing.assert_allclose(found, expected - np.log(3), atol=2e-5)


@pytest.mark.parametrize("size", [2, 50])
def test_derivatives_survive_a_far_tail_and_an_end(size):
    def density(t, x):
        return jnp.exp(jb.Mixture(D.Exponential(jnp.full(size, 10 * t))).log_prob(x)).sum()

    x = np.float32([0, 0.1, 1e38])  # The sum is 10 t (1 + e⁻ᵗ).
    bend, slopes = jax.jit(lambda t, x: (jax.hessian(density)(t, x), jax.grad(density, 1)(t, x)))(
        1.0, x
    )
    assert bend == pytest.approx(-10 / np.e, rel=1e-5)
    np.testing.assert_allclose(slopes, [-100, -100 / np.e, 0], rtol=1e-5)


def test_padding_that_is_masked_out_leaves_the_gradient_alone():
    def total(loc):
        x = jnp.array([0, 3, np.inf, np.nan])
        return jb.Mixture(D.Laplace(loc, 1.0)).log_prob(x)[:2].sum()

    slope = np.tanh(0.75)  # Both points lie 1.5 nearer to one component than to the other.
    np.testing.assert_allclose(jax.grad(total)(jnp.array([0.5, 2])), [-slope, slope], rtol=1e-5)


@pytest.mark.parametrize(("event", "x64"), [((1,), False), ((), True)])
def test_an_infinite_point_on_a_line_has_no_density(event, x64):
    def total(loc):
        mixture = jb.Mixture(D.Normal(loc.reshape(2, *event)).to_event(len(event)))
        out = mixture.log_prob(np.reshape([1, np.inf], (2, *event)))
        return out[0], out[1]

    with jax.enable_x64(x64):
        slopes, far = jax.grad(total, has_aux=True)(jnp.array([0.0, 2.0]))
    assert float(far) == -np.inf
    np.testing.assert_allclose(slopes, [0.5, -0.5], rtol=1e-5)
