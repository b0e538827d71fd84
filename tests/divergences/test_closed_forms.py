"""Closed forms against SciPy's integrals, and in large batches against numpyro's rules."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as D
import pytest
from pytest import approx
from scipy import integrate, stats

import jaxbound as jb

NORMAL, LAPLACE = (D.Normal, stats.norm), (D.Laplace, stats.laplace)


def check(ours, reference, *points):
    """The value, and its gradient against central differences."""
    step = jax.jit(jax.value_and_grad(lambda theta: ours(*theta).value))
    for theta in map(np.array, points):
        assert ours(*theta).method == "exact"
        value, slopes = step(theta)
        steps = 1e-5 * np.eye(len(theta))
        expected = [(reference(*(theta + h)) - reference(*(theta - h))) / 2e-5 for h in steps]
        assert float(value) == approx(reference(*theta), rel=1e-6, abs=1e-7)
        assert np.asarray(slopes) == approx(np.array(expected), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        LAPLACE,
        (D.Cauchy, stats.cauchy),
        (D.Gumbel, stats.gumbel_r),
        (D.Logistic, stats.logistic),
        (lambda a, b: D.HalfCauchy(b), lambda a, b: stats.halfcauchy(0, b)),
        (lambda a, b: D.HalfNormal(b), lambda a, b: stats.halfnorm(0, b)),
        (D.LogNormal, lambda a, b: stats.lognorm(b, scale=np.exp(a))),
        (lambda a, b: D.StudentT(a**4, 0.0, b), lambda a, b: stats.t(a**4, 0, b)),
        (lambda a, b: D.Uniform(-a, b), lambda a, b: stats.uniform(-a, a + b)),
        (D.Weibull, lambda a, b: stats.weibull_min(b, scale=a)),
    ],
)
def test_entropies(family, reference):
    points = (0.7, 0.4), (2.0, 3.0), (30.0, 1.0)
    check(lambda *t: jb.entropy(family(*t)), lambda *t: reference(*t).entropy(), *points)


@pytest.mark.parametrize(("p", "q"), [(NORMAL, LAPLACE), (LAPLACE, NORMAL), (LAPLACE, LAPLACE)])
def test_kl_between_laplace_and_normal(p, q):
    def reference(a, b, c, d):
        def term(x):
            return p[1].pdf(x, a, b) * (p[1].logpdf(x, a, b) - q[1].logpdf(x, c, d))

        cuts = np.sort([a - 40 * b, a, c, a + 40 * b])
        return integrate.tanhsinh(term, cuts[:-1], cuts[1:], rtol=1e-13).integral.sum()

    def ours(a, b, c, d):
        return jb.kl(p[0](a, b), q[0](c, d))

    check(ours, reference, (0.0, 1.0, 0.0, 1.0), (-1.0, 0.3, 2.0, 1.5), (3.0, 2.0, 1.0, 0.5))


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        (lambda a: D.Gamma(*a.reshape(2, -1)), None),
        (  # numpyro's rule for betas uses `betaln`, which has only 7 digits in jax 0.10.2.
            lambda a: D.Beta(*a.reshape(2, -1)),
            lambda p, q: D.kl_divergence(p._dirichlet, q._dirichlet),
        ),
        (lambda a: D.Dirichlet(a.reshape(-1, 4)), None),
        (D.Poisson, lambda p, q: p.rate * jnp.log(p.rate / q.rate) - p.rate + q.rate),
        (
            D.BernoulliLogits,
            lambda p, q: p.probs * (p.logits - q.logits) + jnp.log((1 - p.probs) / (1 - q.probs)),
        ),
    ],
)
def test_large_batches_of_closed_forms(family, reference):
    def with_slopes(kl):
        def total(pair):
            values = kl(*map(family, pair))
            return values.sum(), values

        return jax.jit(jax.grad(total, has_aux=True))

    pair = np.random.default_rng(0).uniform(0.1, 12, (2, 5000)).astype(np.float32)
    found = with_slopes(lambda p, q: jb.kl(p, q).value)(pair)
    with jax.enable_x64(True):
        expected = with_slopes(reference or D.kl_divergence)(np.float64(pair))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-5, atol=1e-9)
