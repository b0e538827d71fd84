"""`Mixture` against float64 NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as D
import pandas as pd
import pytest
from pytest import approx
from scipy import special, stats

import jaxbound as jb

KEY = jax.random.key(0)
K, N = 50, 300


def components(family, loc, scale):
    dims = loc.shape[1]
    tril = scale[:, :, None] * np.tril(0.5 + 0.5 * np.eye(dims, dtype="f"))
    return {
        "normal": lambda: D.Normal(loc, scale).to_event(1),
        "full": lambda: D.MultivariateNormal(loc, scale_tril=tril),
        "student": lambda: D.StudentT(4.0, loc, scale).to_event(1),
        "full student": lambda: D.MultivariateStudentT(4.0, loc, tril),
        "logistic": lambda: D.Logistic(loc, scale).to_event(1),
    }[family]()


FORMS = [("normal", 1), ("student", 1), ("normal", 8), ("full", 3), ("student", 3)]
FORMS += [("full student", 3), ("logistic", 2)]


@pytest.mark.parametrize(
    ("family", "dims", "device"),
    [(*form, "cpu") for form in FORMS] + [("normal", dims, "accelerator") for dims in (1, 8)],
)
@pytest.mark.slow
def test_values_and_gradients_keep_float64_accuracy(family, dims, device, tune):
    tune(device, block=2**12)  # Small blocks, so that the blocked path runs.

    def with_gradient(log_prob):
        def both(*args):
            out, pullback = jax.vjp(log_prob, *args)
            return out, pullback(jnp.cos(jnp.arange(N, dtype=out.dtype)))

        return jax.jit(both)

    @with_gradient
    def ours(weights, loc, scale, x):
        return jb.Mixture(components(family, loc, scale), weights).log_prob(x)

    @with_gradient
    def plain(weights, loc, scale, x):
        logs = components(family, loc, scale).log_prob(x[:, None])
        return jax.nn.logsumexp(logs + jnp.log(weights / weights.sum()), 1)

    rng = np.random.default_rng(0)
    for spread, offset in [(1, 0), (3, 0), (1, 1e4), (100, 0), (1e4, 0), (1e7, 0)]:
        loc = np.float32(offset + spread * rng.normal(size=(K, dims)))
        scale, chosen = np.float32(rng.uniform(0.5, 2, (K, dims))), rng.integers(K, size=N)
        x = loc[chosen] + rng.normal(size=(N, dims)) * np.where(np.arange(N) < 10, 30, 1)[:, None]
        args = (np.float32(rng.uniform(0.1, 1, K)), loc, scale, np.float32(x))
        out, gradients = ours(*args)
        with jax.enable_x64(True):
            expected, references = jax.tree.map(np.asarray, plain(*map(np.float64, args)))
        np.testing.assert_allclose(out, expected, atol=3e-4, rtol=1e-6)
        for found, reference in zip(gradients, references, strict=True):
            assert np.linalg.norm(found - reference) < 1e-3 * np.linalg.norm(reference)


@pytest.mark.parametrize(
    ("family", "dims", "device"),
    [
        ("normal", 1, "cpu"),
        ("normal", 2, "cpu"),
        ("normal", 2, "accelerator"),
        ("logistic", 1, "cpu"),
    ],
)
@pytest.mark.slow
def test_a_log_likelihood_has_every_derivative(family, dims, device, tune):
    """A sum over many blocks has a faster gradient, which must serve only where it is right."""
    tune(device, block=2**11)
    rng = np.random.default_rng(1)
    loc, x = (np.float32(rng.normal(size=(n, dims))) for n in (K, N + 1))
    weights = np.float32(np.arange(K) % 5)

    def ours(weights, loc, x):
        return jb.Mixture(components(family, loc, jnp.ones_like(loc)), weights).log_prob(x)

    def plain(weights, loc, x):
        logs = components(family, loc, jnp.ones_like(loc)).log_prob(x[:, None])
        return jnp.log(jnp.exp(logs) @ weights / weights.sum())

    def derivatives(log_prob):
        def gradient(loc, emphasis):
            return jax.grad(lambda *args: emphasis @ log_prob(*args), (0, 1, 2))(weights, loc, x)

        even, uneven = jnp.full(N + 1, 0.5), jnp.cos(jnp.arange(N + 1))
        both = jax.vmap(gradient, (None, 0))(loc, jnp.stack([even, uneven]))
        return both, jax.jvp(lambda *a: gradient(*a)[1:], (loc, even), (loc**2, uneven))

    found, expected = (jax.jit(derivatives, static_argnums=0)(f) for f in (ours, plain))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) < 1e-4 * np.linalg.norm(b)


@pytest.mark.parametrize(("dims", "moving"), [(1, (0, 1, 2)), (8, (0, 1)), (8, (0, 1, 2))])
def test_scratch_memory_is_linear(dims, moving):
    def loss(loc, scale, x):
        return jb.Mixture(D.Normal(loc, scale).to_event(1)).log_prob(x).sum()

    params, x = (jax.ShapeDtypeStruct((n, dims), np.float32) for n in (10**4, 10**6))
    compiled = jax.jit(jax.value_and_grad(loss, moving)).lower(params, params, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * 2**20


def test_components_are_masked_outside_their_supports():
    def log_prob(high, x):
        parts = [D.Uniform(0.0, high), D.Gamma(2.0, 1.0), D.Uniform(-1.0, 1.0)]
        return jb.Mixture(parts, [1, 2, 5]).log_prob(x)

    x = np.array([-3, -0.5, 0.5, 1.5, 5, np.nan])
    density = (
        stats.uniform(0, 2).pdf(x) + 2 * stats.gamma(2).pdf(x) + 5 * stats.uniform(-1, 2).pdf(x)
    )
    np.testing.assert_allclose(np.exp(jax.jit(log_prob)(2.0, x)), density / 8, rtol=1e-6)
    slope = jax.grad(lambda high: log_prob(high, x[1:5]).sum())(2.0)
    assert slope == approx(-(0.25 / density[2:4]).sum(), rel=1e-5)


def test_a_weight_of_zero_keeps_its_derivative():
    def log_prob(weights, loc, x):
        return jb.Mixture(D.Normal(loc, 1.0), weights).log_prob(x)

    gradient = jax.grad(log_prob, (0, 1, 2))(jnp.array([1.0, 0.0]), jnp.array([0.0, 1.0]), 1.0)
    assert np.hstack(gradient) == approx([0, np.exp(0.5) - 1, 1, 0, -1], abs=1e-6)


def test_categorical_components():
    probs = np.array([[0.5, 0.5, 0], [0.1, 0.9, 0]])
    mixture = jb.Mixture(D.Categorical(probs), pd.Series([3, 1]))
    assert np.exp(mixture.log_prob([-1, 0, 1, 2, 3])) == approx([0, 0.4, 0.6, 0, 0])
    draws = mixture.sample(KEY, (4000,))
    assert draws.dtype == np.int32
    assert draws.mean() == approx(0.6, abs=0.03)


def test_batch_axes_and_weights_that_vary_along_them():
    rng = np.random.default_rng(0)
    loc, weights, x = (
        rng.normal(size=(4, 3)),
        rng.dirichlet(np.ones(4), 3).T,
        rng.normal(size=(5, 1)),
    )
    mixture = jb.Mixture(D.Normal(loc, 2.0), weights)
    assert mixture.batch_shape == (3,)
    each = stats.norm(loc, 2)
    assert np.exp(mixture.log_prob(x)) == approx((weights * each.pdf(x[:, None])).sum(1), rel=1e-5)
    assert np.asarray(mixture.cdf(x)) == approx((weights * each.cdf(x[:, None])).sum(1), rel=1e-5)
    mean = (weights * loc).sum(0)
    assert mixture.mean == approx(mean, rel=1e-5)
    assert mixture.variance == approx((weights * (4 + (loc - mean) ** 2)).sum(0), rel=1e-5)
    assert mixture.sample(KEY, (2, 5)).shape == (2, 5, 3)


def test_draws_follow_the_density():
    parts = [D.Gamma(0.3, 2.0), D.StudentT(3.0, -2.0), D.Beta(2.0, 0.5), D.Weibull(2.0, 3.0)]
    parts.append(D.TruncatedDistribution(D.StudentT(3.0), low=1.0))
    scipy_parts = [stats.gamma(0.3, scale=0.5), stats.t(3, -2), stats.beta(2, 0.5)]
    scipy_parts.append(stats.weibull_min(3, scale=2))

    def cdf(x):
        truncated = np.maximum(1 - stats.t(3).sf(x) / stats.t(3).sf(1), 0)
        return (sum(d.cdf(x) for d in scipy_parts) + truncated) / 5

    assert stats.kstest(np.asarray(jb.Mixture(parts).sample(KEY, (20_000,))), cdf).pvalue > 0.01


def test_it_is_a_numpyro_distribution():
    mixture = jb.Mixture(D.Normal(jnp.array([-1.0, 1.0]), 1.0))
    x = np.array([0.0, 2.0])

    def model():
        with numpyro.plate("rows", 2):
            numpyro.sample("x", mixture, obs=x)

    expected = special.logsumexp(stats.norm([[-1], [1]]).logpdf(x), 0, 0.5)
    assert numpyro.infer.util.log_density(model, (), {}, {})[0] == approx(expected.sum())
    assert jax.jit(lambda d: d.log_prob(x))(mixture) == approx(expected)
    assert mixture.support is D.constraints.real


def test_predictive_mixes_over_draws():
    draws = pd.DataFrame({"mean": [0, 1, 5], "sd": [1.0, 2.0, 1.0]})
    p = jb.predictive(lambda d: D.Normal(d["mean"], d["sd"]).expand([2]), draws)
    assert p.batch_shape == (2,)
    assert np.exp(p.log_prob(0.5)) == approx(
        [stats.norm(draws["mean"], draws.sd).pdf(0.5).mean()] * 2
    )
    with pytest.raises(ValueError, match="leading axis"):
        jb.predictive(lambda d: D.Normal(d["a"]), {"a": np.zeros(2), "b": np.zeros(3)})


@pytest.mark.parametrize(
    ("parts", "weights", "cause"),
    [
        (D.Normal(np.zeros(2)), [1, -1], "weights must be finite and non-negative"),
        (D.Normal(np.zeros(2)), [0, 0], "all be zero"),
        (D.Normal(np.zeros(2)), [1, np.nan], "weights"),
        (D.Normal(np.zeros(2)), [1, 1, 1], "each of the 2 components"),
        (D.Normal(np.array([0, np.nan]), validate_args=False), None, r"components\[1\]"),
        (D.Normal(), None, "leading batch axis"),
        (D.Normal(np.zeros(0)), None, "at least one"),
        ([], None, "empty"),
        ([D.Normal(), D.Dirichlet(np.ones(2))], None, "event shape"),
    ],
)
def test_bad_input_names_its_cause(parts, weights, cause):
    with pytest.raises(ValueError, match=cause):
        jb.Mixture(parts, weights)


def test_traced_bad_weights_give_nan():
    def log_prob(weights):
        return jb.Mixture(D.Normal(jnp.arange(2.0)), weights).log_prob(0.0)

    values, gradients = jax.vmap(jax.value_and_grad(log_prob))(
        jnp.array([[1.0, 1], [-1, -1], [0, 0]])
    )
    assert np.isnan(values).tolist() == np.isnan(gradients).all(1).tolist() == [False, True, True]


def test_as_many_components_as_batch_entries():
    loc = np.array([[0.0, 10.0], [1.0, 12.0]])
    expected = np.log(stats.norm.pdf(9.0, loc).mean(0))
    np.testing.assert_allclose(jb.Mixture(D.Normal(loc, 1.0)).log_prob(9.0), expected, rtol=1e-5)


def test_moments_keep_components_apart_from_a_batch_of_the_same_size():
    loc, weights = np.array([0.0, 10.0]), np.array([[0.9, 0.5], [0.1, 0.5]])
    for mixture in (
        jb.Mixture(D.Normal(loc, 1.0), weights),
        jb.Mixture([D.Normal(np.zeros(2), 1.0), D.Normal(10.0, 1.0)], weights),
        jax.vmap(lambda w: jb.Mixture(D.Normal(loc, 1.0), w))(weights.T),
        jb.Mixture(jax.vmap(lambda m: D.Normal(m, 1.0))(loc), weights),
    ):
        assert mixture.mean == approx(np.array([1, 5]))
        assert mixture.variance == approx(np.array([10, 26]))


def test_integer_parameters_neither_wrap_nor_clash():
    p, q = (D.Normal(np.uint8(loc), 1.0) for loc in (1, 2))
    assert jb.kl(p, q).value == approx(0.5)
    wide = D.Normal(np.zeros(2, int), np.full(2, 100_000)).to_event(1)
    shifted = D.Normal(np.array([100_000, 0]), np.full(2, 100_000)).to_event(1)
    assert jb.tv(wide, shifted, key=KEY).value == approx(0.38292, abs=1e-3)
    draws = jb.Mixture(D.Binomial(3, np.array([0.2, 0.7]))).sample(KEY, (4000,))
    assert draws.mean() == approx(1.35, abs=0.07)


def test_a_spike_leaves_the_slab_as_it_is():
    mixture = jb.Mixture(D.Normal(0.0, np.array([1e-20, 1.0])))
    assert mixture.log_prob(1.0) == approx(np.log(stats.norm.pdf(1) / 2), abs=1e-5)


@pytest.mark.parametrize("weights", [np.ma.masked_array([1, 1], [0, 1]), np.array([1, 1j])])
def test_masked_and_complex_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights must"):
        jb.Mixture(D.Normal(np.zeros(2), 1.0), weights)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda a: jb.Mixture([D.Normal(a, 1.0), D.Uniform(0.0, a)]), (0.0, 0.0)),
        (lambda a: jb.Mixture(D.Normal(a * np.ones((2, 1)), 1.0).to_event(1)), (0.0, 0.0)),
        (lambda a: jb.Mixture([D.Pareto(a, 3.0), D.Uniform(4.0, 5.0)]), (3.0, 1.0)),
        (lambda a: jb.Mixture([D.Uniform(0.0, a), D.Beta(2.0, 2.0)]), (1.0, 0.5)),
    ],
)
def test_a_traced_support_has_the_bijection_that_inference_needs(build, expected):
    def image_of_zero(a):
        mixture = build(a)
        return D.biject_to(mixture.support)(jnp.zeros(mixture.event_shape)).sum()

    assert jax.jit(jax.value_and_grad(image_of_zero))(2.0) == approx(expected)


def test_a_float_count_can_be_sampled():
    draws = jb.Mixture(D.Binomial(3.0, np.array([0.2, 0.7]))).sample(KEY, (4000,))
    assert draws.mean() == approx(1.35, abs=0.07)


def test_strict_promotion_settings_change_nothing():
    def distance(loc):
        return jb.tv(jb.Mixture(D.Normal(loc, 1.0), [0.3, 0.7]), D.Normal(1.0, 2.0)).value

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        value, slope = jax.value_and_grad(distance)(jnp.array([-2.0, 2.0]))
    assert (value, slope[0]) == approx((0.254806, -0.0934), abs=1e-4)


@pytest.mark.parametrize("size", [4, 50])
def test_vast_units_and_infinite_padding_leave_a_multivariate_mixture_alone(size):
    rng = np.random.default_rng(0)
    loc, x, weights = 3 * rng.normal(size=(size, 2)), rng.normal(size=(5, 2)), np.arange(size)

    def total(stretch, unit):
        mixture = jb.Mixture(D.Normal(unit * loc, unit * stretch).to_event(1), weights)
        out = mixture.log_prob(unit * np.vstack([x, [np.inf, 0]]))
        return out[:-1].sum(), out

    shares = weights * stats.norm.pdf(x[:, None], loc).prod(2) / weights.sum()
    slope = ((shares * (((x[:, None] - loc) ** 2).sum(2) - 2)).sum(1) / shares.sum(1)).sum()
    found, out = jax.jit(jax.grad(total, has_aux=True))(1.0, 1e20)
    assert found == approx(slope, rel=1e-4)
    assert out == approx([*np.log(shares.sum(1) / 1e40), -np.inf], abs=1e-4)


def test_a_heavy_tail_keeps_its_gradient_far_out():
    def log_prob(scale):
        tril = scale * jnp.broadcast_to(jnp.eye(2), (20, 2, 2))
        return jb.Mixture(D.MultivariateStudentT(3.0, jnp.zeros(2), tril)).log_prob([1e16, 0])

    assert jax.grad(log_prob)(1.0) == approx(3, rel=1e-4)  # The tail grows as scale^df.


def test_hessian_of_a_multivariate_mixture():
    loc = np.random.default_rng(0).normal(size=(20, 2))
    found = jax.hessian(jb.Mixture(D.Normal(loc, 1.0).to_event(1)).log_prob)(jnp.ones(2))
    shares = special.softmax(-((loc - 1) ** 2).sum(1) / 2)
    expected = np.cov(loc.T, aweights=shares, bias=True) - np.eye(2)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_family_with_no_weight_keeps_the_derivative_of_each_weight():
    parts = [D.Normal(0.0, 1.0), D.Laplace(0.0, 1.0), D.Laplace(5.0, 1.0)]
    gradient = jax.grad(lambda w: jb.Mixture(parts, w).log_prob(0.5))(jnp.array([1.0, 0, 0]))
    assert gradient[1:] == approx(stats.laplace.pdf(0.5, [0, 5]) / stats.norm.pdf(0.5) - 1, 1e-4)


def test_a_weight_of_zero_keeps_its_second_derivatives():
    def ours(a):
        return jb.Mixture(D.Normal(a[2:4], 1.0), a[:2]).log_prob(a[4])

    def plain(a):
        return jnp.log(jax.scipy.stats.norm.pdf(a[4], a[2:4]) @ a[:2] / a[:2].sum())

    found, expected = (jax.jit(jax.hessian(f))(jnp.array([1, 0, 0, 1, 0.3])) for f in (ours, plain))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_pole_is_infinite_unless_it_has_no_weight():
    log_prob = jax.jit(lambda w: jb.Mixture(D.Beta(jnp.array([0.5, 1.0]), 2.0), w).log_prob(0.0))
    assert log_prob(jnp.ones(2)) == np.inf
    assert log_prob(jnp.arange(2.0)) == approx(np.log(2))


def test_a_masked_point_that_overflows_does_not_spoil_the_gradient(tune):
    tune("cpu", block=2**6)
    x = np.append(np.linspace(-2, 2, 99), 1e20)

    def loss(scale):
        return jb.Mixture(D.Normal(jnp.zeros(2), scale)).log_prob(x)[:-1].sum()

    assert jax.jit(jax.grad(loss))(1.0) == approx((x[:-1] ** 2 - 1).sum(), rel=1e-5)


def test_moments_that_a_component_lacks():
    assert jb.Mixture(D.StudentT(np.array([1.5, 5])), [0, 1]).variance == approx(5 / 3)
    assert jb.Mixture(D.Pareto(1.0, np.array([0.9, 5]))).variance == np.inf


def test_draws_at_large_poisson_rates():
    draw = jax.jit(lambda rate: jb.Mixture([D.Poisson(rate)]).sample(KEY, (20_000,)))
    for rate in (900.0, 1100.0, 1e8):
        cuts = stats.poisson(rate).ppf([0.01, 0.3, 0.5, 0.99])
        below = (np.asarray(draw(rate))[:, None] <= cuts).mean(0)
        np.testing.assert_allclose(below, stats.poisson(rate).cdf(cuts), atol=0.01)
    assert (draw(4e9) == 2**31 - 1).all()


@pytest.mark.parametrize(
    ("family", "base", "settings"),
    [
        (D.HurdlePoisson, stats.poisson, [(1e-7,), (2.0,), (1e8,)]),
        (
            D.HurdleNegativeBinomial2,
            lambda mean, shape: stats.nbinom(shape, shape / (shape + mean)),
            [(1e-6, 2.0), (3.0, 0.7), (1.0, 1e-4), (1e8, 1e9)],
        ),
    ],
)
def test_hurdle_draws_at_any_rate(family, base, settings):
    draw = jax.jit(lambda *args: jb.Mixture([family(0.3, *args)]).sample(KEY, (20_000,)))
    for args in settings:
        law = base(*args)
        cuts = np.append(0, law.isf(law.sf(0) * np.array([0.99, 0.7, 0.5, 0.2, 0.01])))
        above = (np.asarray(draw(*args))[:, None] > cuts).mean(0)
        np.testing.assert_allclose(above, 0.7 * law.sf(cuts) / law.sf(0), atol=0.01)


def test_beta_negative_binomial_draws():
    draws = np.asarray(jb.Mixture([D.BetaNegativeBinomial(5.0, 2.0, 3.0)]).sample(KEY, (20_000,)))
    cuts = np.array([0, 3, 10, 30, 100])
    expected = stats.betanbinom(3, 2, 5).cdf(cuts)
    np.testing.assert_allclose((draws[:, None] <= cuts).mean(0), expected, atol=0.01)


def test_a_subclass_with_its_own_density_is_refused():
    class Shifted(jb.Mixture):
        def log_prob(self, value):
            return super().log_prob(value - 1)

    with pytest.raises(TypeError, match="overrides"):
        jb.kl(Shifted([D.Normal()]), D.Normal())


def test_draws_do_not_claim_a_gradient():
    with pytest.raises(NotImplementedError):
        jb.Mixture(D.Normal(np.zeros(2))).rsample(KEY)


@pytest.mark.parametrize("family", [D.Laplace, lambda loc: D.AsymmetricLaplace(loc, 1.0, 2.0)])
def test_second_derivatives_beside_a_corner(family):
    components, x = family(np.array([0.0, 3.0])), np.array([1e-5, -1e-4, 1e-3, 0.5])

    def bends(log_prob):
        return np.asarray(jax.jit(jax.vmap(jax.hessian(log_prob)))(x))

    expected = bends(lambda x: jax.nn.logsumexp(components.log_prob(x)))
    assert bends(jb.Mixture(components).log_prob) == approx(expected, abs=1e-5)


def test_keys_of_another_generator():
    draws = jb.Mixture([D.Poisson(3.0)]).sample(jax.random.key(0, impl="rbg"), (5000,))
    assert stats.ttest_1samp(np.asarray(draws), 3).pvalue > 1e-3
