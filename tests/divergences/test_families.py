"""Every family in numpyro, against a dense grid or plain Monte Carlo on numpyro's own methods.

Each builder gives a member from a number. It is called with a vector, to check batches too.
"""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as D
import pytest
from numpyro.distributions import transforms as T
from scipy import stats

import jaxbound as jb

KEY = jax.random.key(0)
EYE, ONES = np.eye(2, dtype="f"), np.ones(2, "f")
TRIL = np.array([[1, 0], [0.5, 1]], "f")


def vec(t, *values):
    return jnp.stack([jnp.broadcast_to(v, jnp.shape(t)) for v in (t, *values)], -1)


def mat(t, matrix):
    return jnp.asarray(t)[..., None, None] * matrix


def simplex(t):
    return jax.nn.softmax(vec(t, 1.0, 0.5))


SCALAR = {
    "AsymmetricLaplace": lambda t: D.AsymmetricLaplace(t, 1.0, t),
    "AsymmetricLaplaceQuantile": lambda t: D.AsymmetricLaplaceQuantile(t, 1.0, 0.3),
    "Beta": lambda t: D.Beta(t, 3.0),
    "BetaProportion": lambda t: D.BetaProportion(t / 4, 6.0),
    "Cauchy": lambda t: D.Cauchy(t, t),
    "Chi2": lambda t: D.Chi2(3 * t),
    "Dagum": lambda t: D.Dagum(t, 3.0, 2.0),
    "DoublyTruncatedPowerLaw": lambda t: D.DoublyTruncatedPowerLaw(-t, 1.0, 4 * t),
    "ExpandedDistribution": lambda t: D.Logistic(t, 1.0).expand(jnp.shape(t)),
    "Exponential": lambda t: D.Exponential(t),
    "FoldedDistribution": lambda t: D.FoldedDistribution(D.Normal(t, 1.0)),
    "Gamma": lambda t: D.Gamma(t, 2.0),
    "Gompertz": lambda t: D.Gompertz(t, 0.5),
    "Gumbel": lambda t: D.Gumbel(t, t),
    "HalfCauchy": lambda t: D.HalfCauchy(t),
    "HalfNormal": lambda t: D.HalfNormal(t),
    "InverseGamma": lambda t: D.InverseGamma(t, 2.0),
    "Kumaraswamy": lambda t: D.Kumaraswamy(t, 2.0),
    "Laplace": lambda t: D.Laplace(t, t),
    "LeftTruncatedDistribution": lambda t: D.TruncatedNormal(t, 1.0, low=t - 1),
    "LeftTruncatedGamma": lambda t: D.LeftTruncatedGamma(D.Gamma(t, 1.0), 0.5),
    "Levy": lambda t: D.Levy(t, 1.0),
    "LogNormal": lambda t: D.LogNormal(t, t / 2),
    "LogUniform": lambda t: D.LogUniform(t, 5.0),
    "Logistic": lambda t: D.Logistic(t, t),
    "LowerTruncatedPowerLaw": lambda t: D.LowerTruncatedPowerLaw(-1 - t, 1.0),
    "MixtureGeneral": lambda t: D.MixtureGeneral(
        D.Categorical(jax.nn.softmax(vec(t, 1.0))), [D.Normal(t, 1.0), D.Cauchy(-t, 1.0)]
    ),
    "MixtureSameFamily": lambda t: D.MixtureSameFamily(
        D.Categorical(simplex(t)), D.Gamma(vec(t, 4.0, 9.0), 1.0)
    ),
    "Normal": lambda t: D.Normal(t, t),
    "Pareto": lambda t: D.Pareto(t, 2.0),
    "RelaxedBernoulliLogits": lambda t: D.RelaxedBernoulliLogits(2.0, t),
    "RightTruncatedDistribution": lambda t: D.TruncatedCauchy(t, 1.0, high=2.5),
    "RightTruncatedGamma": lambda t: D.RightTruncatedGamma(D.Gamma(t, 1.0), 3.0),
    "SoftLaplace": lambda t: D.SoftLaplace(t, 1.0),
    "StudentT": lambda t: D.StudentT(2 * t, t, 1.0),
    "TransformedDistribution": lambda t: D.TransformedDistribution(
        D.Normal(0.0, 1.0), [T.AffineTransform(t, -t), T.SoftplusTransform()]
    ),
    "TwoSidedTruncatedDistribution": lambda t: D.TruncatedDistribution(
        D.Laplace(t, 1.0), low=0.0, high=2 * t
    ),
    "TwoSidedTruncatedGamma": lambda t: D.TwoSidedTruncatedGamma(D.Gamma(t, 1.0), 0.5, 3.0),
    "Uniform": lambda t: D.Uniform(t, 3 * t),
    "VonMises": lambda t: D.VonMises(2 * t, 3.0),
    "Weibull": lambda t: D.Weibull(1.0, 3 * t),
}

COUNTS = {
    "BernoulliLogits": lambda t: D.Bernoulli(logits=t),
    "BernoulliProbs": lambda t: D.Bernoulli(t / 4),
    "BetaBinomial": lambda t: D.BetaBinomial(t, 2.0, 30),
    "BetaNegativeBinomial": lambda t: D.BetaNegativeBinomial(t, 6.0, 3.0),
    "BinomialLogits": lambda t: D.Binomial(12, logits=t),
    "BinomialProbs": lambda t: D.Binomial(12, t / 4),
    "CategoricalLogits": lambda t: D.Categorical(logits=vec(t, 0.0, 1.0)),
    "CategoricalProbs": lambda t: D.Categorical(simplex(t)),
    "Delta": lambda t: D.Delta(jnp.round(t)),
    "DiscreteUniform": lambda t: D.DiscreteUniform(1, jnp.int32(10 * t)),
    "GammaPoisson": lambda t: D.GammaPoisson(t, 0.2),
    "GeometricLogits": lambda t: D.Geometric(logits=-t),
    "GeometricProbs": lambda t: D.Geometric(t / 10),
    "HurdleLogits": lambda t: D.HurdleLogits(D.Poisson(t), t),
    "HurdlePoisson": lambda t: D.HurdlePoisson(t / 4, 3 * t),
    "HurdleProbs": lambda t: D.HurdleProbs(D.Poisson(3.0), t / 4),
    "NegativeBinomial2": lambda t: D.NegativeBinomial2(4 * t, 3.0),
    "NegativeBinomialLogits": lambda t: D.NegativeBinomialLogits(3.0, t),
    "NegativeBinomialProbs": lambda t: D.NegativeBinomialProbs(3.0, t / 4),
    "OrderedLogistic": lambda t: D.OrderedLogistic(t, jnp.array([0.0, 1.0, 3.0])),
    "Poisson": lambda t: D.Poisson(20 * t),
    "ZeroInflatedLogits": lambda t: D.ZeroInflatedLogits(D.Poisson(t), t),
    "ZeroInflatedPoisson": lambda t: D.ZeroInflatedPoisson(t / 4, 3 * t),
    "ZeroInflatedProbs": lambda t: D.ZeroInflatedProbs(D.Binomial(9, 0.5), t / 4),
}

SAMPLED = {
    "CAR": lambda t: D.CAR(vec(t, 0.0), 0.5, t, 1 - EYE),
    "CirculantNormal": lambda t: D.CirculantNormal(vec(t, 0.0, 0.0), jnp.array([2, 0.5, 0.5])),
    "Dirichlet": lambda t: D.Dirichlet(vec(t, 0.7, 3.0)),
    "DirichletMultinomial": lambda t: D.DirichletMultinomial(vec(t, 2.0, 3.0), 6),
    "EulerMaruyama": lambda t: D.EulerMaruyama(
        jnp.arange(3.0), lambda x, s: (-x / 2, jnp.ones_like(x)), D.Normal(t, 1.0)
    ),
    "GaussianCopula": lambda t: D.GaussianCopula(D.Normal(vec(t, 0.0), 1.0), (1 + EYE) / 2),
    "GaussianRandomWalk": lambda t: D.GaussianRandomWalk(t, 3),
    "GaussianStateSpace": lambda t: D.GaussianStateSpace(3, EYE / 2, scale_tril=mat(t, TRIL)),
    "HurdleGamma": lambda t: D.HurdleGamma(t / 4, t, 1.0),
    "HurdleLogNormal": lambda t: D.HurdleLogNormal(t / 4, t, 1.0),
    "Independent": lambda t: D.Gumbel(vec(t, 0.0), 1.0).to_event(1),
    "InverseWishart": lambda t: D.InverseWishart(5 * t, EYE),
    "InverseWishartCholesky": lambda t: D.InverseWishartCholesky(5 * t, EYE),
    "LKJ": lambda t: D.LKJ(3, 2 * t),
    "LKJCholesky": lambda t: D.LKJCholesky(3, 2 * t),
    "LowRankMultivariateNormal": lambda t: D.LowRankMultivariateNormal(
        vec(t, 0.0), mat(t, TRIL[:, :1]), ONES
    ),
    "MatrixNormal": lambda t: D.MatrixNormal(mat(t, EYE), TRIL, EYE),
    "MultinomialLogits": lambda t: D.Multinomial(7, logits=vec(t, 0.0, 1.0)),
    "MultinomialProbs": lambda t: D.Multinomial(7, simplex(t)),
    "MultivariateNormal": lambda t: D.MultivariateNormal(vec(t, 0.0), scale_tril=mat(t, TRIL)),
    "MultivariateStudentT": lambda t: D.MultivariateStudentT(2 * t, vec(t, 0.0), TRIL),
    "ProjectedNormal": lambda t: D.ProjectedNormal(vec(t, 0.0, 1.0)),
    "SineBivariateVonMises": lambda t: D.SineBivariateVonMises(t, 0.0, 2.0, 3.0, 0.5),
    "SineSkewed": lambda t: D.SineSkewed(D.VonMises(vec(t), 2.0).to_event(1), vec(t / 4)),
    "Wishart": lambda t: D.Wishart(5 * t, EYE),
    "WishartCholesky": lambda t: D.WishartCholesky(5 * t, EYE),
    "ZeroSumNormal": lambda t: (jax.vmap if jnp.ndim(t) else jax.jit)(
        lambda s: D.ZeroSumNormal(s, (3,))
    )(t),
}

REFUSED = {
    "ImproperUniform": (lambda: D.ImproperUniform(D.constraints.real, (), ()), "integrate to one"),
    "IntervalCensoredDistribution": (
        lambda: D.IntervalCensoredDistribution(D.Normal(), False, False),
        "likelihood",
    ),
    "LeftCensoredDistribution": (
        lambda: D.LeftCensoredDistribution(D.Normal(), True),
        "likelihood",
    ),
    "MaskedDistribution": (lambda: D.Normal().mask(False), "masked"),
    "RightCensoredDistribution": (lambda: D.RightCensoredDistribution(D.Normal(), True), "likel"),
    "TruncatedPolyaGamma": (lambda: D.TruncatedPolyaGamma(), "series"),
    "Unit": (lambda: D.Unit(0.0), "factor"),
}


def test_every_family_is_listed():
    families = {
        name
        for name, cls in vars(D).items()
        if inspect.isclass(cls) and issubclass(cls, D.Distribution) and cls is not D.Distribution
    }
    assert families <= {*SCALAR, *COUNTS, *SAMPLED, *REFUSED, "GaussianCopulaBeta"}


def ours(name, build):
    if not hasattr(D, name):
        pytest.skip(f"This numpyro has no {name}.")
    estimate = jax.jit(lambda t, s: jb.tv(build(t), build(s), key=KEY))(jnp.array([1.2, 2.0]), 2.0)
    assert not estimate.status.any()
    np.testing.assert_allclose(estimate.value[1], 0, atol=1e-6)
    return estimate.value[0], estimate.stderr[0]


def densities(build, x):
    """Both members' densities in float64, masked by their declared supports."""
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):

        @jax.jit
        def density(t, x):
            d = build(t)
            return jnp.where(d.support(x), jnp.nan_to_num(jnp.exp(d.log_prob(x))), 0)

        return [np.asarray(density(t, x)) for t in (1.2, 2.0)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SCALAR)
def test_scalar_families(name):
    value, _ = ours(name, SCALAR[name])
    edges = 0.01 * np.sinh(np.linspace(-32, 32, 2_000_001))
    p, q = densities(SCALAR[name], (edges[1:] + edges[:-1]) / 2)
    assert value == pytest.approx(np.abs(p - q) @ np.diff(edges) / 2, abs=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTS)
def test_families_of_counts(name):
    value, _ = ours(name, COUNTS[name])
    p, q = densities(COUNTS[name], np.arange(5_000))
    assert value == pytest.approx(np.abs(p - q).sum() / 2, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLED)
def test_other_families(name):
    value, stderr = ours(name, SAMPLED[name])

    @jax.jit
    def plain(t, s):
        p, q = SAMPLED[name](t), SAMPLED[name](s)
        x = p.sample(jax.random.key(1), (20_000,))
        return jnp.maximum(1 - jnp.exp(q.log_prob(x) - p.log_prob(x)), 0)

    terms = np.asarray(plain(1.2, 2.0))
    assert stderr < 2e-3
    assert abs(value - terms.mean()) < 4 * np.hypot(stderr, terms.std() / len(terms) ** 0.5)


@pytest.mark.parametrize("name", REFUSED)
def test_refused_families(name):
    build, reason = REFUSED[name]
    with pytest.raises(ValueError, match=reason):
        jb.tv(build(), build(), key=KEY)


def test_beta_copula_needs_no_tensorflow_probability():
    # Sharing their marginals, the two copulas are as far apart as the normals beneath them.
    p, q = (D.GaussianCopulaBeta(2 * ONES, 3 * ONES, c) for c in (EYE, (1 + EYE) / 2))
    estimate = jb.kl(p, q, key=KEY, num_samples=4096)
    x = np.random.default_rng(0).normal(size=(400_000, 2))
    logs = [stats.multivariate_normal(cov=c).logpdf(x) for c in (EYE, (1 + EYE) / 2)]
    assert abs(estimate.value - np.mean(logs[0] - logs[1])) < 4 * np.hypot(estimate.stderr, 1e-3)
