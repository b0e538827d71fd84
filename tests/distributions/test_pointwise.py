"""The log density at one point for each row, and at many counts, against numpyro in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as D
import pytest

import jaxbound as jb

FAMILIES = {
    "normal": D.Normal,
    "student": lambda a, b: D.StudentT(3 * b, a, b),
    "gamma": D.Gamma,
    "log-normal": D.LogNormal,
    "Bernoulli": lambda a, b: D.Bernoulli(logits=a - b),
    "binomial": lambda a, b: D.Binomial(900, logits=a - b),
    "negative binomial": D.NegativeBinomial2,
    "zero-inflated": lambda a, b: D.ZeroInflatedPoisson(a / 4, b),
    "vector": lambda a, b: D.Laplace(jnp.stack(jnp.broadcast_arrays(a, b), -1)).to_event(1),
}


def check(family, params, x):
    """Values, and the gradient of a weighted sum of them. The second weight is zero."""
    params[2][1], masses = 0, np.linspace(0, 2, len(x))

    def ours(a, b, weights):
        return jb.Mixture(family(a, b), weights).log_prob(x)

    def plain(a, b, weights):
        a, b, weights = (v.reshape(len(v), -1) for v in (a, b, weights))
        logs = family(a, b).log_prob(x)
        peak = jax.lax.stop_gradient(logs.max(0))
        return peak + jnp.log((weights * jnp.exp(logs - peak)).sum(0) / weights.sum(0))

    def evaluate(function, dtype):
        def total(params):
            values = function(*params)
            return (masses * values).sum(), values

        out = jax.jit(jax.grad(total, has_aux=True))([p.astype(dtype) for p in params])
        return map(np.asarray, jax.tree.leaves(out))

    found = list(evaluate(ours, "float32"))
    with jax.enable_x64(True):
        for a, b in zip(found, evaluate(plain, "float64"), strict=True):
            np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5 * abs(b).max())


def uniform(*shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(0.9, 1.2, shape).astype("f") for shape in shapes]


@pytest.mark.parametrize(
    ("name", "weights"), [*((name, 6) for name in FAMILIES), ("normal", (6, 40))]
)
def test_one_point_for_each_row(name, weights):
    params = uniform((6, 40), (6, 1), weights)
    x = FAMILIES[name](params[0][0], params[1][0]).sample(jax.random.key(0))
    check(FAMILIES[name], params, np.asarray(x, float))


def test_a_row_that_is_missing_or_impossible_spoils_no_other():
    def log_prob(rate, x):
        return jb.Mixture([D.Exponential(rate * jnp.ones(5)), D.Poisson(rate)]).log_prob(x)

    x = np.array([0.5, 1, -1, np.inf, np.nan])
    expected = [-1, -2, -np.inf, -np.inf, np.nan]
    np.testing.assert_allclose(log_prob(2.0, x), expected, atol=1e-6)
    assert float(jax.grad(lambda rate: log_prob(rate, x)[:2].sum())(2.0)) == pytest.approx(-0.5)
    assert np.isnan(jax.jit(log_prob)(-2.0, x)).all()
    assert np.isnan(jax.jit(jax.grad(lambda rate: log_prob(rate, x)[0]))(-2.0))


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("binomial", 440, 460), ("binomial", 320, 600), ("negative binomial", 0, 400)],
)
def test_many_counts_that_lie_close_or_far(name, low, high):
    counts = np.append(np.random.default_rng(0).integers(low, high, 298), [low, high])
    check(FAMILIES[name], uniform(5, 5, 5), counts)


def test_many_counts_among_other_numbers():
    x = np.tile([3.0, 0.5, -1.0, np.inf, np.nan], (2, 60)) * np.array([[1], [1000]])
    found = jax.vmap(jb.Mixture([D.Geometric(0.5)]).log_prob)(x)
    possible = np.isfinite(x) & (x >= 0) & (x == np.round(x)) | np.isnan(x)
    np.testing.assert_allclose(found, np.where(possible, (x + 1) * np.log(0.5), -np.inf), 1e-6)


def test_weights_far_from_one():
    def log_prob(logs):
        return jb.Mixture(D.Normal(np.array([[0.0], [30.0]])), jnp.exp(logs)).log_prob(0.0)[0]

    step = jax.jit(jax.value_and_grad(log_prob))
    for logs in ([45.0, 44.0], [-45.0, -46.0], [-50.0, 50.0]):
        value, slopes = step(np.array(logs))
        share = 1 / (1 + np.exp(logs[1] - logs[0]))
        assert float(value) == pytest.approx(np.log(share / np.sqrt(2 * np.pi)), abs=1e-4)
        np.testing.assert_allclose(slopes, [1 - share, share - 1], atol=1e-5)


def test_points_under_vmap_do_not_copy_the_components():
    mixture = jb.Mixture(D.Normal(np.zeros((100, 16))).to_event(1))
    compiled = jax.jit(jax.vmap(mixture.log_prob)).lower(np.zeros((2000, 16))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100 * 16 * 2000 * 4
