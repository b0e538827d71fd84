"""Kinds of input on which divergences tend to go wrong, against SciPy or closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as D
import pytest
from numpyro.distributions import transforms as T
from pytest import approx
from scipy import special, stats

import jaxbound as jb

KEY = jax.random.key(0)
INF = np.inf


def value(estimate):
    assert not estimate.status.any(), estimate.message
    return np.asarray(estimate.value)


def one_crossing(p, q):
    """TV between SciPy distributions whose densities cross once."""
    x = np.concatenate([d.ppf(np.linspace(0, 1, 20_001)[1:-1]) for d in (p, q)])
    return np.abs(p.cdf(x) - q.cdf(x)).max()


def shifted(base, loc, scale=1.0):
    return D.TransformedDistribution(base, T.AffineTransform(loc, scale))


def test_zeros_in_a_categorical():
    p, q = D.Categorical(np.array([0, 0.25, 0.75])), D.Categorical(np.array([0.2, 0.3, 0.5]))
    found = [jb.kl(p, q), jb.kl(q, p), jb.tv(p, q), jb.squared_hellinger(p, q)]
    assert list(map(value, found)) == approx([0.258518, INF, 0.25, 0.113766], abs=1e-6)
    logits = jnp.log(p.probs)
    gradient = jax.grad(lambda z: jb.kl(D.Categorical(logits=z, validate_args=False), q).value)
    assert gradient(logits) == approx([0, -0.11021, 0.11021], abs=1e-5)
    assert not jax.grad(lambda probs: jb.kl(D.Categorical(probs), p).value)(q.probs).any()


def test_nested_uniforms_as_jit_arguments():
    @jax.jit
    def divergences(p, q):
        return jb.kl(p, q), jb.kl(q, p), jb.tv(p, q), jb.squared_hellinger(p, q)

    found = divergences(D.Uniform(0, 2), D.Uniform(0, 1))
    assert list(map(value, found)) == approx([INF, np.log(2), 0.5, 0.292893], abs=1e-6)


@pytest.mark.parametrize("method", ["exact", "quadrature"])
def test_normals_that_are_near_equal_and_far(method):
    p, q = D.Normal(0.0, 1.0), D.Normal(np.array([1e-4, 0, 8]), 1.0)
    assert value(jb.kl(p, q, method=method)) == approx([5e-9, 0, 32], rel=1e-5)
    assert value(jb.tv(p, q, method=method)) == approx([3.989423e-5, 0, 0.999937], rel=1e-5)
    hellinger = value(jb.hellinger(p, q, method=method))
    assert hellinger == approx([3.535534e-5, 0, 0.999665**0.5], rel=1e-5)


@pytest.mark.parametrize("divergence", [jb.tv, jb.kl, jb.hellinger])
def test_identical_distributions_have_zero_gradient(divergence):
    gradient = jax.grad(lambda m, s: divergence(D.Normal(m, s), D.Normal()).value, (0, 1))(0.0, 1.0)
    assert gradient == (0, 0)


@pytest.mark.parametrize("method", ["qmc", "mc"])
def test_sampled_kl_where_the_ratio_has_infinite_variance(method):
    estimate = jb.kl(D.Normal(0, 1), D.Normal(0, 3), key=KEY, method=method)
    assert abs(value(estimate) - 0.654168) < 4 * estimate.stderr + 1e-6


def test_tails_decide_whether_kl_is_infinite():
    df = np.array([1, 1.9, 2, 2.2, 3])
    entropy = stats.t(df).entropy()
    expected = np.where(df > 2, 0.5 * np.log(2 * np.pi) + df / (df - 2 + 1e-99) / 2 - entropy, INF)
    assert value(jb.kl(D.StudentT(df), D.Normal())) == approx(expected, rel=1e-5)
    assert value(jb.kl(D.Normal(), D.Cauchy())) == approx(0.259245, abs=1e-6)
    assert value(jb.tv(D.Normal(), D.Cauchy())) == approx(0.251165, abs=1e-6)


@pytest.mark.parametrize(
    ("p", "q"),
    [
        (D.Cauchy(), D.Laplace()),
        (D.LogNormal(), D.Gompertz(1.0)),
        (D.Exponential(1.0), D.InverseGamma(2.0)),
        (D.Normal(50.0, 1.0), D.Exponential(1.0)),
        (D.Poisson(1.0), D.Binomial(1000, 0.001)),
        (D.Bernoulli(0.5), D.Bernoulli(1.0)),
        (D.Binomial(3, 0.5), D.Binomial(3, 1.0)),
        (D.BetaNegativeBinomial(2.0, 0.8, 2.0), D.Poisson(3.0)),
        (D.Delta(0.0), D.Normal(0.0, 0.1)),
        (D.Dirichlet(np.ones(2)), D.Normal(np.zeros(2)).to_event(1)),
        (D.MultivariateStudentT(1.5, np.zeros(2), np.eye(2)), D.Normal(np.zeros(2)).to_event(1)),
        (D.MultivariateNormal(np.full(2, 9.0), np.eye(2)), D.Gamma(np.ones(2)).to_event(1)),
    ],
    ids=lambda d: type(d).__name__,
)
def test_infinite_kl(p, q):
    assert value(jb.kl(p, q, key=KEY, num_samples=None if p.event_shape == () else 1024)) == INF


def test_a_light_tail_that_overflows_is_not_infinite():
    expected = np.exp(0.5) - stats.norm.entropy()
    estimate, slope = jax.value_and_grad(lambda m: jb.kl(D.Normal(), D.Gumbel(m)).value)(0.0)
    assert (estimate, slope) == approx((expected, np.exp(0.5) - 1), rel=1e-5)


@pytest.mark.parametrize("method", ["exact", "quadrature"])
def test_singular_ends(method):
    assert value(jb.kl(D.Gamma(0.01), D.Gamma(0.02), method=method)) == approx(0.306933, abs=2e-6)
    p, q = D.Beta(0.05, 0.05), D.Beta(0.1, 0.1)
    assert value(jb.kl(p, q, method=method)) == approx(0.303725, abs=2e-6)


def test_a_pole_does_not_magnify_the_rounding_in_a_mixture():
    a, scale = np.float64(np.float32([0.002, 0.005, 0.01])), 30.0
    mean = special.digamma(a)
    square = (special.polygamma(1, a) + mean**2) / scale**2
    truth = mean + np.log(scale * (2 * np.pi) ** 0.5) + square / 2 - stats.gamma(a).entropy()
    found = jb.kl(D.Gamma(np.float32(a), 1.0), jb.Mixture(D.LogNormal(jnp.zeros(2), scale)))
    assert (abs(value(found) - truth) <= np.minimum(found.stderr, 1e-4 * truth)).all()


def test_kl_is_not_trusted_where_the_budget_does_not_reach():
    """The far component is too light to be missed as mass, but it is all of a KL of 0.48."""
    loc = np.float32([0, 10, 20, 1000])
    p, q = jb.Mixture(D.Normal(loc, 1.0), [1, 1, 1, 3e-6]), jb.Mixture(D.Normal(loc[:3], 1.0))
    found = jb.kl(p, q, num_samples=144)
    assert found.status == jb.Status.NOT_CONVERGED
    assert abs(found.value - 0.48) <= found.stderr


def test_the_error_counts_mass_too_near_a_pole_to_be_seen():
    shapes = np.float32([0.01, 0.02, 0.024, 0.0274, 0.033, 0.05])
    found = jb.entropy(D.Weibull(1.0, shapes), method="quadrature")
    assert (
        abs(found.value - stats.weibull_min(shapes.astype(float)).entropy()) < found.stderr
    ).all()
    assert found.status[-1] == jb.Status.OK


def test_tv_for_extreme_shapes():
    a, b = np.array([0.01, 0.3, 1e5]), np.array([0.02, 4, 1.003e5])
    expected = [
        one_crossing(stats.loggamma(x), stats.loggamma(y)) for x, y in zip(a, b, strict=True)
    ]
    assert value(jb.tv(D.Gamma(a), D.Gamma(b))) == approx(expected, abs=1e-5)


def test_draws_lost_to_rounding_are_reported():
    estimate = jb.tv(D.Beta(0.05, 0.05), D.Beta(0.1, 0.1), method="mc", key=KEY, num_samples=4096)
    assert estimate.status == jb.Status.NOT_CONVERGED


def test_large_parameters_do_not_cancel():
    a, b, c = 1e5, 1e5, 1.001e5
    expected = special.betaln(c, b) - special.betaln(a, b)
    expected += (a - c) * (special.digamma(a) - special.digamma(a + b))
    assert value(jb.kl(D.Beta(a, b), D.Beta(c, b))) == approx(expected, rel=1e-6)


def test_any_place_and_scale():
    loc, scale = np.array([0, 2.0**20, 0, -3]), np.array([2.0**-60, 0.125, 2.0**60, 1])
    found = value(jb.tv(D.StudentT(0.5, loc, scale), D.StudentT(0.5, loc + scale, scale)))
    assert found == approx(2 * stats.t(0.5).cdf(0.5) - 1, abs=1e-6)


def test_mixture_and_its_weight():
    def divergences(w):
        p = jb.Mixture(D.Normal(np.array([-2.0, 2.0])), [w, 1 - w])
        found = [f(p, D.Normal(1.0, 2.0)).value for f in (jb.kl, jb.tv, jb.squared_hellinger)]
        return found[0], found

    slope, found = jax.jit(jax.grad(divergences, has_aux=True))(0.3)
    assert [slope, *found] == approx([0.212267, 0.186997, 0.254806, 0.051575], abs=2e-6)


@pytest.mark.parametrize("family", [D.Normal, D.Logistic])
@pytest.mark.slow
def test_hundreds_of_spikes(family):
    rng = np.random.default_rng(0)
    scale = np.exp(rng.uniform(-9, -3 if family is D.Normal else -4, 300)).astype("f")
    loc, weights = np.arange(300, dtype="f") - 150, rng.dirichlet(np.ones(300), 2)
    p, q = (jb.Mixture(family(loc, scale), w) for w in weights)
    assert value(jb.tv(p, q)) == approx(np.abs(weights[0] - weights[1]).sum() / 2, abs=1e-5)
    for budget in (64, 512):
        short = jb.tv(p, q, num_samples=budget)
        assert short.status == jb.Status.NOT_CONVERGED
        assert short.value == approx(value(jb.tv(p, q)), abs=float(short.stderr))


def test_counts_of_any_size():
    rate = np.array([1e-3, 3, 700, 1e6, 1e9], "f")
    other = rate + np.sqrt(rate)
    cut = np.floor((other - rate) / np.log(np.float64(other) / rate))
    expected = stats.poisson.cdf(cut, np.float64(rate)) - stats.poisson.cdf(cut, np.float64(other))
    assert value(jb.tv(D.Poisson(rate), D.Poisson(other))) == approx(expected, abs=3e-5)
    assert value(jb.tv(D.Geometric(1e-6), D.Geometric(2e-6))) == approx(0.25, abs=3e-5)
    found = jax.value_and_grad(lambda r: jb.kl(D.Poisson(r), D.Poisson(5.0)).value)(3.0)
    assert found == approx((0.467523, -0.510826), abs=1e-6)


def test_atoms_beside_a_density():
    spike = jb.Mixture([D.Delta(0.5), D.Normal(), D.Poisson(2.0), D.Delta(1.0)], [1, 4, 3, 2])
    assert value(jb.tv(spike, D.Normal())) == approx(0.6, abs=1e-6)
    assert value(jb.kl(D.Poisson(2.0), jb.Mixture([D.Poisson(2.0), D.Normal()]))) == approx(
        np.log(2)
    )
    sampled = jb.tv(spike, D.Delta(1.0), method="mc", key=KEY, num_samples=4096)
    assert abs(value(sampled) - 0.8 + 0.3 * stats.poisson(2).pmf(1)) < 4 * sampled.stderr


def test_transformed_atoms_keep_their_mass():
    p = shifted(D.Categorical(np.array([0.2, 0.3, 0.5])), 0.0, 0.5)
    assert value(jb.tv(p, D.Bernoulli(0.5))) == approx(0.3, abs=1e-6)


def test_independent_discrete_coordinates_are_summed_exactly():
    p, q = (D.Bernoulli(np.full(10, r)).to_event(1) for r in (0.3, 0.5))
    assert value(jb.tv(p, q)) == approx(one_crossing(stats.binom(10, 0.3), stats.binom(10, 0.5)))


def test_transformed_support_is_masked():
    assert value(jb.tv(shifted(D.Exponential(1.0), 1.0), D.Exponential(1.0))) == approx(
        1 - 1 / np.e
    )
    assert value(jb.tv(shifted(D.Exponential(1.0), 0.0, -1.0), D.Exponential(1.0))) == approx(1)


def test_a_shared_bijection_is_stripped():
    expected = 2 * stats.norm.cdf(0.5) - 1
    assert value(jb.tv(D.LogNormal(0, 1), D.LogNormal(1, 1), method="exact")) == approx(expected)

    def distance(loc, other):
        return jb.tv(shifted(D.Normal(), loc, 2.0), shifted(D.Normal(1.0), other, 2.0))

    assert jax.jit(lambda loc: distance(loc, loc))(3.0).method == "exact"
    # Equal values are not enough: the two sides may move apart.
    assert jax.grad(lambda a: distance(a, 3.0).value)(3.0) == approx(-stats.norm.pdf(0.5) / 2, 1e-4)


def test_batches_from_vmap_have_stale_shapes():
    means = jnp.arange(3.0)
    assert value(jb.kl(jax.vmap(D.Normal)(means), D.Normal())) == approx([0, 0.5, 2])
    assert jax.vmap(lambda p: jb.kl(p, D.Normal()).value)(D.Normal(means, np.ones(3))) == approx(
        [0, 0.5, 2]
    )
    wide = jax.vmap(lambda m: D.Normal(m).expand([3]).to_event(1))(means)
    sampled = jb.kl(wide, D.Normal(np.zeros(3)).to_event(1), method="mc", key=KEY, num_samples=4096)
    assert (np.abs(value(sampled) - 3 * means**2 / 2) <= 4 * sampled.stderr).all()
    mixtures = jax.vmap(lambda m: jb.Mixture(D.Normal(m * jnp.ones(2))))(means)
    assert value(jb.kl(mixtures, D.Normal())) == approx([0, 0.5, 2], abs=1e-6)


def test_large_batches_run_in_groups():
    shift = np.linspace(0, 3, 601)
    found = value(jb.tv(D.Logistic(shift[:, None]), D.Logistic(np.zeros(2))))
    assert found == approx(np.tanh(shift[:, None] / 4) * np.ones(2), abs=1e-5)


class Rayleigh(D.Distribution):
    """A user's class with nothing declared: no support, no constraints and no masking."""

    def __init__(self, scale):
        self.scale = scale
        super().__init__(jnp.shape(scale))

    def sample(self, key, sample_shape=()):
        return self.scale * jnp.sqrt(2 * jax.random.exponential(key, self.shape(sample_shape)))

    def log_prob(self, x):
        return jnp.log(x / self.scale**2) - (x / self.scale) ** 2 / 2


class Slab(D.Distribution):
    """Uniform on (0, end), without saying so."""

    def __init__(self, end):
        self.end = end
        super().__init__()

    def sample(self, key, sample_shape=()):
        return self.end * jax.random.uniform(key, sample_shape)

    def log_prob(self, x):
        return jnp.where((x > 0) & (x < self.end), -jnp.log(self.end), -jnp.inf)


@pytest.mark.parametrize("method", ["auto", "mc"])
def test_a_class_with_only_sample_and_log_prob(method):
    def kl(scale):
        estimate = jb.kl(Rayleigh(scale), Rayleigh(1.0), method=method, key=KEY)
        return estimate.value.sum(), estimate

    scale = np.array([0.5, 1.2], "f")
    gradient, estimate = jax.grad(kl, has_aux=True)(scale)
    error = np.abs(value(estimate) - (scale**2 - 1 - 2 * np.log(scale)))
    assert (error < 4 * estimate.stderr + 1e-6).all()
    assert gradient == approx(2 * scale - 2 / scale, rel=1e-4 if method == "auto" else 0.03)


def test_an_undeclared_moving_end_gives_no_wrong_gradient():
    found, slope = jax.value_and_grad(lambda b: jb.tv(Slab(b), D.Uniform(0, 4)).value)(3.0)
    assert found == approx(0.25, abs=1e-5)
    assert np.isnan(slope)


def test_a_density_that_does_not_integrate_to_one_is_reported():
    class Doubled(D.Normal):
        def log_prob(self, x):
            return super().log_prob(x) + 0.1

    assert jb.tv(Doubled(), D.Normal()).status == jb.Status.NOT_CONVERGED


@pytest.mark.parametrize("dims", [3, 16])
def test_many_points_of_a_narrow_product(dims):
    """jaxlib 0.10.2 miscompiles these shapes if it may fuse them: see `core.jaxlib_faults`."""
    shift = np.linspace(0.1, 0.5, dims)
    p, q = (D.Normal(jnp.float32(loc), 1.0).to_event(1) for loc in (0 * shift, shift))
    estimate = jb.tv(p, q, key=jax.random.key(0), method="qmc")
    assert float(estimate) == pytest.approx(
        2 * stats.norm.cdf(np.linalg.norm(shift) / 2) - 1, abs=2e-4
    )
