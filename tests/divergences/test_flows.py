"""Sampled divergences between transformed laws, and between heavy tails."""

import functools

import jax
import numpy as np
import numpyro.distributions as D
import pytest
from flax import nnx
from numpyro.distributions import flows
from numpyro.distributions import transforms as T
from pytest import approx
from scipy import special, stats

import jaxbound as jb

pytestmark = pytest.mark.slow

KEY, KEYS = jax.random.key(0), jax.random.split(jax.random.key(1), 12)
ZEROS, ONES = np.zeros(3, "f"), np.ones(3, "f")
TRIL = np.array([[1, 0, 0], [0.5, 0.8, 0], [-0.3, 0.4, 1.2]], "f")


def normal(loc, scale):
    return D.Normal(loc * ONES, scale).to_event(1)


def test_a_sparse_dirichlet_against_a_logistic_normal():
    """A Dirichlet breaks its stick at independent betas, whose logits have known moments."""
    a, rest = 0.1, np.arange(3, 0, -1)
    b = a * rest
    mean = special.digamma(a) - special.digamma(b) + np.log(rest)
    square = mean**2 + special.polygamma(1, a) + special.polygamma(1, b)
    own = a * special.digamma(a) + b * special.digamma(b) - (a + b) * special.digamma(a + b)
    exact = (own - special.betaln(a, b) - stats.norm(0, 5).logpdf(np.sqrt(square))).sum()
    p, stick = D.Dirichlet(np.full(4, a)), T.StickBreakingTransform()
    for pair in [
        (p, D.TransformedDistribution(normal(0, 5.0), stick)),
        (D.TransformedDistribution(p, stick.inv), normal(0, 5.0)),
    ]:
        estimate = jb.kl(*pair, key=KEY)
        assert estimate.status == 0
        assert abs(estimate.value - exact) < 4 * estimate.stderr < 0.2


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (D.MultivariateStudentT(10.0, ZEROS, TRIL), D.Gumbel(ZEROS, 3.0).to_event(1)),
        lambda: (
            D.TransformedDistribution(
                D.MultivariateStudentT(10.0, ZEROS, TRIL / 5), T.ExpTransform()
            ),
            D.Gamma(2 * ONES, 2.0).to_event(1),
        ),
        lambda: (
            D.LogNormal(ZEROS, 0.5).to_event(1),
            D.TransformedDistribution(D.Gompertz(ONES).to_event(1), T.AffineTransform(0.0, 2.0)),
        ),
        lambda: (
            normal(0, 0.15),
            D.TransformedDistribution(
                D.Uniform(-ONES, 1.0).to_event(1), T.LowerCholeskyAffine(ZEROS, TRIL)
            ),
        ),
        lambda: (
            normal(np.float32([0, 9, 18]), 1.0),
            D.TransformedDistribution(normal(2, 1.0), T.OrderedTransform()),
        ),
    ],
)
def test_kl_is_infinite_where_no_draw_goes(pair):
    assert (jax.vmap(lambda key: jb.kl(*pair(), key=key).value)(KEYS) == np.inf).all()


def test_kl_is_finite_where_p_falls_faster_than_log_q_overflows():
    p, q = D.Pareto(1.0, 200.0), D.Weibull(1.02, 50.0)
    exact = stats.pareto(200).expect(lambda x: -stats.weibull_min.logpdf(x, 50, 0, 1.02), ub=2)
    values = jax.vmap(lambda key: jb.kl(p, q, key=key, method="qmc").value)(KEYS)
    assert values == approx(exact - stats.pareto(200).entropy(), abs=0.01)


def test_a_large_kl_is_finite():
    estimate = jb.kl(normal(0, 1.0), normal(200, 1.0), key=KEY, method="qmc")
    assert estimate.value == approx(60_000, rel=1e-4)


def test_kl_with_no_variance_never_converges():
    def status(df):
        p = D.MultivariateStudentT(df, ZEROS, TRIL)
        return jax.vmap(lambda key: jb.kl(p, normal(0, 1.0), key=key).status)(KEYS)

    assert (status(2.5) == jb.Status.NOT_CONVERGED).all()
    assert (status(3.0) == jb.Status.NOT_CONVERGED).all()
    assert (status(15.0) == 0).all()


def test_a_mixture_far_from_the_origin():
    p = jb.Mixture(D.Normal(np.full((2, 3), 5e6, "f"), 10.0).to_event(1))
    assert jb.tv(p, normal(5e6, 10.0), key=KEY).value < 1e-5


def test_the_gradient_in_the_weights_of_a_flow():
    def kl(shift):
        mask = jax.numpy.arange(3) < 0  # Traced under `jit`, as those of numpyro's networks are.

        def network(shift, x):
            return shift + mask * x, mask * x

        flow = flows.InverseAutoregressiveTransform(functools.partial(network, shift))
        p = D.TransformedDistribution(normal(0, 1.0), flow)
        return jb.kl(p, normal(0, 1.0), key=KEY).value

    shift = np.float32([0.5, -1.0, 0.0])
    for slope in (jax.grad(kl), jax.jit(jax.grad(kl))):
        assert slope(shift) == approx(shift, abs=0.02)


def test_kl_to_a_dirichlet_that_is_made_unconstrained():
    """A bijection changes no divergence, and numpyro's densities are accurate in the bulk."""
    prior, stick, guide = (
        D.Dirichlet(np.float32([2, 3, 4, 1])),
        T.StickBreakingTransform(),
        normal(0, 0.5),
    )
    halved = T.ComposeTransform([T.AffineTransform(0.0, 2.0), stick]).inv
    ordered = D.TransformedDistribution(guide, T.OrderedTransform())
    for p, transform in [
        (guide, stick.inv),
        (guide, halved),
        (ordered, T.SimplexToOrderedTransform(1.0)),
    ]:
        q = D.TransformedDistribution(prior, transform, validate_args=False)
        with jax.enable_x64(True):
            x = p.sample(KEY, (100_000,))
            terms = np.asarray(p.log_prob(x) - q.log_prob(x))
        estimate = jb.kl(p, q, key=KEY)
        assert estimate.status == 0
        assert abs(estimate.value - terms.mean()) < 4 * np.hypot(stats.sem(terms), estimate.stderr)


def test_sampling_at_vast_counts():
    rates = np.float32([1e8, 1e8]), np.float32([1e8, 1e8 + 10_000])
    found = jb.tv(*(D.Poisson(rate).to_event(1) for rate in rates), key=KEY)
    assert abs(found.value - (2 * stats.norm.cdf(0.5) - 1)) < 4 * found.stderr
    found = jb.entropy(D.Multinomial(10**8, np.float32([0.1, 0.2, 0.7])), key=KEY)
    assert abs(found.value - np.log(2 * np.pi * np.e * 1e8 * 0.014**0.5)) < 4 * found.stderr


def test_the_log_of_a_positive_variable():
    def log_of(d):
        return D.TransformedDistribution(d, T.ExpTransform().inv)

    assert float(jb.kl(D.Normal(), log_of(D.LogNormal()))) == approx(0, abs=1e-6)
    expected = 2 * np.exp(0.5) - np.log(4) - stats.norm.entropy()
    assert float(jb.kl(D.Normal(), log_of(D.InverseGamma(3.0, 2.0)))) == approx(expected, abs=1e-5)
    # This one is 0.0267, but p has mass where exp overflows.
    assert jb.kl(D.StudentT(5.0), log_of(D.HalfCauchy())).status == jb.Status.NOT_CONVERGED


def test_a_rotation_of_a_standard_normal():
    base = D.Normal(ZEROS).to_event(1)
    if not hasattr(T, "DiscreteCosineTransform"):
        pytest.skip("This numpyro has no cosine transform.")
    rotated = D.TransformedDistribution(base, T.DiscreteCosineTransform())
    assert float(jb.tv(rotated, base, key=KEY, num_samples=256)) == approx(0, abs=1e-5)


def test_a_method_of_a_module_whose_weights_change():
    class Drift(nnx.Module):
        def __init__(self, pull):
            self.pull, self.noise = nnx.Param(jax.numpy.array(pull)), 1.0

        def step(self, x, t):
            return -self.pull[...] * x, self.noise

    def tv(*drifts):
        paths = (D.EulerMaruyama(np.linspace(0, 1, 3), d.step, D.Normal()) for d in drifts)
        return float(jb.tv(*paths, key=KEY, num_samples=256))

    drift, other = Drift(1.0), Drift(1.0)
    assert tv(drift, other) == 0
    drift.pull[...] = 3.0
    assert tv(drift, other) == tv(Drift(3.0), other) > 0.3
    drift.pull[...], drift.noise = 1.0, 3.0
    assert tv(drift, other) > 0.3
