"""Standard errors, inequalities, entropy, registered rules, bad input and compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as D
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

import jaxbound as jb

KEY = jax.random.key(0)


def shifted_normals(dims, distance):
    p, q = (D.Normal(jnp.full(dims, m / dims**0.5)).to_event(1) for m in (0.0, distance))
    return p, q, [2 * stats.norm.cdf(distance / 2) - 1, distance**2 / 2]


@pytest.mark.parametrize("method", ["qmc", "mc"])
@pytest.mark.parametrize("dims", [1, 12])
def test_two_standard_errors_cover(dims, method):
    @jax.jit
    def estimates(p, q):
        def one(key):
            return [f(p, q, key=key, method=method, num_samples=1024) for f in (jb.tv, jb.kl)]

        return jax.vmap(one)(jax.random.split(KEY, 200))

    for distance in (0.1, 1.0, 7.0):
        p, q, truths = shifted_normals(dims, distance)
        for estimate, truth in zip(estimates(p, q), truths, strict=True):
            assert np.mean(np.abs(estimate.value - truth) <= 2 * estimate.stderr) >= 0.9


def test_two_standard_errors_cover_skewed_replicates():
    """Few points between close scales, and a far component that most keys never draw."""
    near, wide = (D.Normal(jnp.zeros(2), jnp.array([s, 1])).to_event(1) for s in (1, 1.1))
    crossing = (2 * np.log(1.1) / (1 - 1.1**-2)) ** 0.5
    scales = 2 * (stats.norm.cdf(crossing) - stats.norm.cdf(crossing / 1.1))
    rare = jb.Mixture(D.Normal(jnp.array([[0.0, 0], [12, 0]]), 1.0).to_event(1), [0.999, 0.001])
    moved = D.Normal(jnp.array([0.05, 0]), 1.0).to_event(1)
    x = np.linspace(-9, 9, 18_001)
    gap = np.abs(0.999 * stats.norm.pdf(x) - stats.norm.pdf(x, 0.05)).sum() / 2000 + 0.0005
    for p, q, budget, truth in ((near, wide, 128, scales), (rare, moved, 2048, gap)):
        tv = jax.vmap(lambda key, p=p, q=q, n=budget: jb.tv(p, q, key=key, num_samples=n))
        found = tv(jax.random.split(KEY, 400))
        assert np.mean(np.abs(found.value - truth) <= 2 * found.stderr) >= 0.9


def test_sobol_points_beat_independent_ones():
    p, q, _ = shifted_normals(4, 1.0)
    qmc, mc = (jb.tv(p, q, key=KEY, method=m, num_samples=2**15).stderr for m in ("qmc", "mc"))
    assert qmc < mc / 4


def test_a_half_space_sharpens_tv_between_mixtures_and_adds_no_bias():
    """The laws differ in one coordinate, where a grid gives the truth. The plane is wrong for a
    spike, and for the tails of the wider law."""
    scale, x = np.float32([[1, 0.8, 0.01], [1.1, 1.2, 1]]), np.linspace(-12, 12, 48_001)
    at = np.float32([[[-0.5, 0, 5], [0.6, 1, 1.5]], [[0.5, 0.499, 0.001], [0.3, 0.3, 0.4]]])

    def on_grid(at):
        p, q = (stats.norm.pdf(x[:, None, None], at[0], scale) * at[1]).sum(2).T
        return np.abs(p / at[1, 0].sum() - q / at[1, 1].sum()).sum() * (x[1] - x[0]) / 2

    def law(loc, scale, weights):
        factor = np.float32([[[s, 0], [2 * s, 1]] for s in scale])
        parts = D.MultivariateNormal(jnp.stack([loc, 2 * loc], 1), scale_tril=factor)
        return jb.Mixture(parts, weights)

    def tv(key, at):
        out = jb.tv(*map(law, at[0], scale, at[1]), key=key, num_samples=512)
        return out.value, out.stderr

    toward = np.float32([[[1, -1, 0], [0, 2, 1]], [[1, 0, 0], [0, 0, 1]]])
    step = 1e-4 * np.float64(toward)
    truth, slope = on_grid(at), (on_grid(at + step) - on_grid(at - step)) / 2e-4
    each = jax.vmap(lambda key: jax.jvp(lambda at: tv(key, at), [at], [toward], has_aux=True))
    values, slopes, errors = map(np.float64, jax.jit(each)(jax.random.split(KEY, 200)))
    assert values.std() < 3e-3  # It is 4e-3 without the control.
    assert np.mean(np.abs(values - truth) <= 2 * errors) >= 0.9
    assert values.mean() == approx(truth, abs=4 * values.std() / 200**0.5)
    assert slopes.mean() == approx(slope, abs=4 * slopes.std() / 200**0.5)


def numbers(low, high):
    return st.lists(st.floats(low, high), min_size=3, max_size=3).map(np.float32)


mixtures = st.builds(
    lambda loc, log_scale, weights: jb.Mixture(D.StudentT(5.0, loc, np.exp(log_scale)), weights),
    numbers(-30, 30),
    numbers(-5, 3),
    numbers(0.01, 1),
)


@settings(max_examples=60)
@given(mixtures, mixtures, mixtures)
def test_range_symmetry_triangle_and_inequalities(p, q, r):
    tv, h2, kl = (f(p, q) for f in (jb.tv, jb.squared_hellinger, jb.kl))
    assert tv.status == h2.status == kl.status == 0
    slack = 1e-5
    assert 0 <= h2.value <= tv.value + slack
    assert tv.value <= min(1, jb.pinsker(kl), jb.bretagnolle_huber(kl)) + slack
    assert tv.value <= jb.hellinger_bounds(h2)[1] + slack
    assert jb.tv(q, p).value == approx(float(tv), abs=slack)
    assert jb.squared_hellinger(q, p).value == approx(float(h2), abs=slack)
    assert tv.value <= jb.tv(p, r).value + jb.tv(r, q).value + slack
    assert jb.tv(p, p).value == 0


@given(numbers(0, 1), numbers(0.01, 1))
def test_reverse_pinsker(p, q):
    p, q = (p + 1e-3) / (p + 1e-3).sum(), q / q.sum()
    assert stats.entropy(p, q) <= jb.reverse_pinsker(np.abs(p - q).sum() / 2, q.min()) + 1e-6


def test_conversions_match_their_formulas():
    assert jb.pinsker([0, 0.5, np.inf]) == approx([0, 0.5, np.inf])
    assert jb.bretagnolle_huber(np.log(4 / 3)) == approx(0.5)
    assert jb.reverse_pinsker(0.5, 0.25) == approx(np.log(3))
    assert jb.hellinger_bounds(0.2) == approx((0.2, 0.6))
    with pytest.raises(ValueError, match="kl must be non-negative"):
        jb.pinsker(-1)


@pytest.mark.parametrize(
    ("p", "reference"),
    [
        (D.Normal(1.0, 3.0), stats.norm(1, 3)),
        (D.Gamma(0.4, 2.0), stats.gamma(0.4, scale=0.5)),
        (D.Dirichlet(np.array([0.5, 2, 3])), stats.dirichlet([0.5, 2, 3])),
        (
            D.MultivariateNormal(np.zeros(2), np.eye(2) + 1),
            stats.multivariate_normal(cov=np.eye(2) + 1),
        ),
        (D.Bernoulli(0.2), stats.bernoulli(0.2)),
        (D.Poisson(40.0), stats.poisson(40)),
        (D.LogNormal(1.0, 2.0), stats.lognorm(2, scale=np.e)),
        (D.MultivariateStudentT(4.0, np.zeros(2), np.eye(2)), stats.multivariate_t([0, 0], df=4)),
    ],
    ids=lambda d: type(d).__name__,
)
def test_entropy(p, reference):
    estimate = jb.entropy(p, key=KEY, method="quadrature" if type(p) is D.LogNormal else "auto")
    assert estimate.status == 0
    assert abs(estimate.value - reference.entropy()) < 4 * estimate.stderr + 1e-6


def test_cross_entropy():
    expected = np.log(2 * np.pi * 4) / 2 + (1 + 1) / 8
    assert jb.cross_entropy(D.Normal(1.0, 1.0), D.Normal(0.0, 2.0)).value == approx(expected)


def test_registered_rule():
    class Shifted(D.Logistic):
        pass

    p, q = Shifted(np.array([1.0, 2.0])), D.Logistic()
    before = jb.tv(p, q)
    jb.register_closed_form("tv", Shifted, D.Logistic)(
        lambda p, q: jnp.tanh(abs(p.loc - q.loc) / 4)
    )
    for after in (jb.tv(p, q), jb.tv(q, p)):
        assert (before.method, after.method) == ("quadrature", "exact")
        assert after.value == approx(np.asarray(before.value), abs=1e-5)


def vector(size):
    return D.Normal(np.zeros(size)).to_event(1)


@pytest.mark.parametrize(
    ("p", "q", "options", "cause"),
    [
        (vector(1), vector(3), {}, r"\(1,\).*\(3,\)"),
        (D.Normal(np.zeros(2)), D.Normal(np.zeros(3)), {}, r"p has \(2,\) and q has \(3,\)"),
        (vector(2), vector(2), {}, "key is needed"),
        (vector(2), vector(2), {"key": 0}, "random key"),
        (vector(2), vector(2), {"method": "quadrature"}, "one dimension"),
        (D.Normal(), D.Cauchy(), {"method": "exact"}, "closed form"),
        (D.Normal(), D.Normal(), {"method": "grid"}, "method must be one of"),
        (D.Normal(), D.Normal(), {"num_samples": 0}, "num_samples"),
        (D.Normal(), D.Normal(), {"num_samples": 10**12}, "num_samples"),
        (D.Normal(), D.Normal(np.nan, validate_args=False), {}, "q has a parameter"),
        (D.Normal(0.0, -1.0, validate_args=False), D.Normal(), {}, "p has a parameter"),
    ],
)
def test_bad_input_names_its_cause(p, q, options, cause):
    with pytest.raises(ValueError, match=cause):
        jb.tv(p, q, **options)


@pytest.mark.parametrize("method", ["exact", "quadrature", "mc"])
def test_traced_bad_values_spoil_only_their_own_entry(method):
    def kl(scale):
        estimate = jb.kl(D.Normal(0.0, scale), D.Normal(), method=method, key=KEY, num_samples=2048)
        return estimate.value.sum(), estimate

    gradient, estimate = jax.jit(jax.grad(kl, has_aux=True))(jnp.array([0.5, -1.0, jnp.nan]))
    assert np.isnan(estimate.value).tolist() == np.isnan(gradient).tolist() == [False, True, True]
    assert estimate.status.tolist() == [0, *[jb.Status.INVALID_PARAMETERS] * 2]
    assert "out-of-range" in str(estimate)


def test_new_numbers_do_not_compile_again():
    traces = []

    class Counted(D.Normal):
        def log_prob(self, x):
            traces.append(1)
            return super().log_prob(x)

    jb.tv(Counted(0.0, 1.0), D.Cauchy(0.0, 1.0))
    first = len(traces)
    jb.tv(Counted(2.0, 3.0), D.Cauchy(1.0, 2.0))
    assert len(traces) == first > 0


def test_float64_when_jax_has_it_on():
    with jax.enable_x64(True):
        estimate = jb.tv(D.Logistic(1.0), D.Logistic())
    assert estimate.value.dtype == np.float64
    assert abs(float(estimate) - np.tanh(0.25)) < float(estimate.stderr) < 1e-7


def test_quadrature_is_the_same_in_a_gpus_wide_chunks(tune):
    def distance(scale):
        return jb.tv(D.Laplace(0.0, 1.0), D.Laplace(0.0, scale)).value

    tune("accelerator")
    value, slope = jax.jit(jax.value_and_grad(distance))(2.0)
    # The densities cross at ±2 log 2, so TV is e^(-2 log 2 / scale) - 1/4 there.
    np.testing.assert_allclose([value, slope], [0.25, np.log(2) / 4], rtol=1e-5)
