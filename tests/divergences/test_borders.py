"""Parameters on a border: a cut through the centre, a chance of 0 or 1, and ends that coincide."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as D
import pytest
from numpyro.distributions.transforms import AffineTransform, PowerTransform, SoftplusTransform
from pytest import approx
from scipy import integrate, special, stats

import jaxbound as jb

pytestmark = pytest.mark.slow


def with_slopes(divergence):
    """The estimate and its gradient, for a function of one vector."""

    def value(theta):
        estimate = divergence(theta)
        return estimate.value, estimate

    step = jax.jit(jax.grad(value, has_aux=True))

    def call(theta):
        slopes, estimate = step(np.float32(theta))
        assert estimate.status == 0
        return estimate.value, slopes

    return call


def differences(function, theta, step=1e-7):
    """From above, so that they can be taken at the least value of a parameter."""
    theta = np.float64(theta)
    return [(function(theta + h) - function(theta)) / step for h in step * np.eye(len(theta))]


def kl_to_normal(frozen, low, high):
    """KL from a SciPy law, cut to an interval, to the standard normal."""
    top = frozen.logpdf(np.clip(frozen.median(), low, high))

    def integral(f):
        def term(x):
            with np.errstate(all="ignore"):  # Far out, SciPy's log density may underflow.
                return np.nan_to_num(np.exp(frozen.logpdf(x) - top) * f(x))

        return integrate.quad(term, low, high, epsabs=1e-13, epsrel=1e-13)[0]

    mass = integral(np.ones_like)
    mean = integral(lambda x: frozen.logpdf(x) - stats.norm.logpdf(x)) / mass
    return mean - top - np.log(mass)


@pytest.mark.parametrize(
    ("family", "frozen", "theta", "low", "high"),
    [
        (D.Laplace, stats.laplace, [0, 1], 0, None),
        (D.Laplace, stats.laplace, [0, 2], -2, 0),
        (D.StudentT, stats.t, [5, 0, 2], 0, None),
        (D.SoftLaplace, stats.hypsecant, [1, 2], None, 1),
        (D.Normal, stats.norm, [-40, 1], 0, None),
        (D.Gamma, lambda a, rate: stats.gamma(a, 0, 1 / rate), [1, 2], 0, 3),
    ],
)
def test_truncations_at_the_centre_at_an_end_and_far_out(family, frozen, theta, low, high):
    if family is D.Gamma and not hasattr(D, "TruncatedGamma"):
        pytest.skip("This numpyro has no truncated gamma.")

    def ours(theta):
        if family is D.Gamma:
            return jb.kl(D.TruncatedGamma(*theta, low=low, high=high), D.Normal())
        return jb.kl(D.TruncatedDistribution(family(*theta), low, high), D.Normal())

    def exact(theta):
        ends = -np.inf if low is None else low, np.inf if high is None else high
        return kl_to_normal(frozen(*theta), *ends)

    value, slopes = with_slopes(ours)(theta)
    assert value == approx(exact(np.float64(theta)), rel=1e-5)
    assert slopes == approx(differences(exact, theta, 1e-5), rel=1e-3, abs=1e-4)


@pytest.mark.skipif(not hasattr(D, "TruncatedGamma"), reason="This numpyro has no truncated gamma.")
def test_a_truncated_gamma_has_a_hessian():
    def ours(a):
        return jb.kl(D.TruncatedGamma(a, 1.0, low=0.5), D.Normal()).value

    exact = [kl_to_normal(stats.gamma(a), 0.5, np.inf) for a in (1.99, 2, 2.01)]
    assert jax.jit(jax.hessian(ours))(2.0) == approx(np.diff(exact, 2)[0] / 1e-4, rel=1e-3)


def test_an_exponent_moves_the_end_of_a_support():
    def ours(t):
        chain = [SoftplusTransform(), PowerTransform(t[0])]
        return jb.kl(D.TransformedDistribution(D.HalfNormal(1.0), chain), D.Exponential(1.0))

    def exact(t):
        def term(x):
            y = np.logaddexp(0, x)
            slope = t[0] * y ** (t[0] - 1) * special.expit(x)
            return stats.halfnorm.pdf(x) * (stats.halfnorm.logpdf(x) - np.log(slope) + y ** t[0])

        return integrate.quad(term, 0, 12, epsabs=1e-13)[0]

    assert with_slopes(ours)([2])[1] == approx(differences(exact, [2]), abs=1e-4)


def test_the_cdf_of_a_truncation():
    def cdf(base):
        return jb.Mixture([D.TruncatedDistribution(base, low=0.0)]).cdf(0.02)

    assert cdf(D.Normal(-40.0, 1.0)) == approx(stats.truncnorm(40, np.inf, -40).cdf(0.02), rel=1e-5)
    # Past its centre a Laplace is exponential, so it forgets where the centre was.
    assert jax.grad(lambda loc: cdf(D.Laplace(loc, 1.0)))(0.0) == approx(0, abs=1e-6)


def test_a_mixtures_cdf_has_its_density_as_slope_at_a_centre():
    mixture = jb.Mixture([D.Laplace(0.0, 2.0), D.StudentT(3.0, 0.0, 1.0)])
    assert jax.grad(mixture.cdf)(0.0) == approx((0.25 + stats.t(3).pdf(0)) / 2, rel=1e-6)


@pytest.mark.parametrize(
    ("family", "pmf"),
    [
        (lambda t: D.Binomial(10, t), lambda k, t: stats.binom.pmf(k, 10, t)),
        (lambda t: D.Binomial(3, 1 - t), lambda k, t: stats.binom.pmf(k, 3, 1 - t)),
        (lambda t: D.Geometric(1 - t), lambda k, t: (1 - t) * t**k),
        (D.Bernoulli, stats.bernoulli.pmf),
        (D.Poisson, stats.poisson.pmf),
        (
            lambda t: D.HurdlePoisson(t, 3.0),
            lambda k, t: np.where(k == 0, t, (1 - t) * stats.poisson.pmf(k, 3) / -np.expm1(-3)),
        ),
        (
            lambda t: jb.Mixture([D.Binomial(2, 0.5), D.Poisson(4.0)], jnp.array([1 - t, t])),
            lambda k, t: (1 - t) * stats.binom.pmf(k, 2, 0.5) + t * stats.poisson.pmf(k, 4),
        ),
    ],
)
def test_tv_has_its_one_sided_slope_where_outcomes_are_ruled_out(family, pmf):
    def exact(theta):
        k = np.arange(50)
        return np.abs(pmf(k, theta[0]) - stats.poisson.pmf(k, 1.5)).sum() / 2

    value, slopes = with_slopes(lambda t: jb.tv(family(t[0]), D.Poisson(1.5)))([0])
    assert value == approx(exact([0.0]), abs=1e-6)
    assert slopes == approx(differences(exact, [0]), abs=1e-4)


def test_a_decomposition_has_the_slope_at_a_rate_of_zero():
    """Each error is the predictor's mass at 0, which is e⁻ᵗ, less the task's."""
    densities = jb.Tasks(D.Poisson(np.array([1.0, 2.0])))
    histograms = jb.Tasks.from_data([0, 1, 1, 0, 1, 2], list("aaabbb"), bins=[1, 2])
    for tasks in (densities, histograms):
        slope = jax.grad(lambda t, tasks=tasks: jb.decompose(D.Poisson(t), tasks).mean_error)(0.0)
        assert slope == approx(-1, abs=1e-5)


def test_saturated_chances_have_no_nan_in_their_gradient():
    def total(z):
        binomial = jb.kl(D.Binomial(10, jax.nn.sigmoid(z)), D.Binomial(10, 0.9))
        probs = jax.nn.softmax(jnp.array([z, 0, 0]))
        multinomial = jb.kl(D.Multinomial(3, probs), D.Multinomial(3, jnp.ones(3) / 3))
        return binomial.value + multinomial.value

    value, slope = jax.jit(jax.value_and_grad(total))(200.0)
    assert value == approx(3 * np.log(3) - 10 * np.log(0.9), rel=1e-6)
    assert slope == 0


def test_kl_is_finite_where_only_rounding_parts_two_ends():
    def exact(ends):
        low, high = ends
        return np.log((high - low) / np.log(high / low)) - np.log(low * high) / 2

    ours = with_slopes(lambda ends: jb.kl(D.LogUniform(*ends), D.Uniform(*ends)))
    for ends in [(1, 10), (1, 100), (2, 5), (1e-4, 0.1), (0.01, 10)]:
        value, slopes = ours(ends)
        assert value == approx(exact(ends), abs=1e-5)
        assert slopes == approx(differences(exact, ends, 1e-5 * ends[0]), rel=1e-3, abs=1e-5)


def test_kl_to_computed_ends_from_integer_ones():
    exact = np.log(np.log(5) / 4) + (5 * np.log(5) - 4) / 4
    assert jb.kl(D.Uniform(1, 5), D.LogUniform(1, 5)).value == approx(exact, abs=1e-5)


def test_kl_is_finite_at_an_inner_end_of_a_mixture():
    q = jb.Mixture(D.Uniform(np.array([1.0, 20.0]), np.array([10.0, 50.0])))
    exact = np.log(18 / np.log(10)) - np.log(10) / 2
    assert jb.kl(D.LogUniform(1.0, 10.0), q).value == approx(exact, abs=1e-5)


def test_kl_is_infinite_where_more_than_rounding_does():
    @jax.jit
    def kl(p, q):
        return jb.kl(D.LogUniform(*p), D.TruncatedDistribution(D.Normal(), *q)).value

    assert kl((1.0, 2.0), (1.0, np.inf)) < np.inf
    assert kl((1.0, 2.0), (1.0, 1.9999)) == kl((1e-9, 1.0), (1e-7, 1.0)) == np.inf
    assert jb.kl(D.TruncatedNormal(low=1.0, high=np.inf), D.LogUniform(1.0, 2.0)).value == np.inf
    shifts = (AffineTransform(loc, 1.0) for loc in (1e6, 1e6 + 0.375))
    p, q = (D.TransformedDistribution(D.Exponential(9.0), shift) for shift in shifts)
    assert jb.kl(p, q).value == np.inf


def test_sampled_kl_is_finite_on_a_stretched_box():
    low, high = np.float32([[0.1, 0.2, -0.3], [0.7, 0.9, 0.4]])
    unit = D.Beta(np.full(3, 2.0), 2.0).to_event(1)
    p = D.TransformedDistribution(unit, AffineTransform(low, high - low))
    estimate = jb.kl(p, D.Uniform(low, high).to_event(1), key=jax.random.key(0))
    each = -special.betaln(2, 2) + 2 * (special.digamma(2) - special.digamma(4))
    assert abs(estimate.value - 3 * each) < 4 * estimate.stderr < 0.02


def test_an_end_that_an_optimiser_moves():
    p = D.TruncatedNormal(jnp.zeros(()), jnp.ones(()), low=jnp.array(0.5))
    slopes = jax.grad(lambda p: jb.kl(p, D.Normal()).value)(p)
    assert float(slopes.low) == approx(stats.norm.pdf(0.5) / stats.norm.sf(0.5), rel=1e-4)


def test_shared_ends_in_float32_while_jax_has_64_bits():
    ends = np.float32(1), np.float32(10)
    with jax.enable_x64(True):
        found = float(jb.kl(D.LogUniform(*ends), D.Uniform(*ends)))
        wider = D.TransformedDistribution(D.Uniform(), AffineTransform(1000.0, 1.0001))
        assert float(jb.kl(wider, D.Uniform(1000.0, 1001.0))) == np.inf
    assert found == approx(np.log(9) - stats.loguniform(1, 10).entropy(), abs=1e-5)
