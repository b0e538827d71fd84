"""Bin masses that come from a CDF, against SciPy."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxbound as jb

EDGES = np.array([-1.0, 0.0, 0.01, 2.0])

# A family with its parameters at θ, in numpyro and in SciPy, and values of θ near and far.
SHIFTS = (-100.0, 0.0, 0.75, 100.0)  # At 0 the peak lies on an edge.
FAMILIES = {
    "Logistic": (lambda t: dist.Logistic(t, 0.5), lambda t: stats.logistic(t, 0.5), SHIFTS),
    "Laplace": (lambda t: dist.Laplace(t, 0.5), lambda t: stats.laplace(t, 0.5), SHIFTS),
    "SoftLaplace": (lambda t: dist.SoftLaplace(t, 1.0), stats.hypsecant, (-9.0, 0.0, 0.75, 9.0)),
    "Cauchy": (lambda t: dist.Cauchy(t, 0.5), lambda t: stats.cauchy(t, 0.5), SHIFTS),
    "df": (lambda t: dist.StudentT(t, 0, 0.3), lambda t: stats.t(t, 0, 0.3), (0.1, 1, 30, 1e6)),
    "Gumbel": (lambda t: dist.Gumbel(t, 0.5), lambda t: stats.gumbel_r(t, 0.5), (-100, 0, 1.5)),
    "Exponential": (dist.Exponential, lambda t: stats.expon(0, 1 / t), (0.01, 1, 100)),
    "Weibull": (lambda t: dist.Weibull(3, t), lambda t: stats.weibull_min(t, 0, 3), (0.2, 1, 30)),
    "LogNormal": (dist.LogNormal, lambda t: stats.lognorm(1, 0, np.exp(t)), (-20, 0, 20)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_log_masses_and_their_slopes_near_and_far(name):
    family, peer, values = FAMILIES[name]

    def ours(theta):
        return jb.binned(family(theta), EDGES).logits

    def exact(theta):
        below, above = peer(theta).cdf(EDGES), peer(theta).sf(EDGES)
        rising, falling = np.diff([0, *below, 1]), -np.diff([1, *above, 0])
        return np.log(np.where(np.append(below, 1) < 0.5, rising, falling) + 1e-300)

    both = jax.jit(lambda theta: (ours(theta), jax.jacrev(ours)(theta)))
    for theta in map(float, values):
        logs, slopes = both(theta)
        inside = exact(theta) > -690
        np.testing.assert_allclose(logs[inside], exact(theta)[inside], rtol=1e-6, atol=1e-6)
        assert np.isfinite(logs).all() and (logs[~inside] < -690).all()
        expected = (exact(theta + 1e-6) - exact(theta - 1e-6)) / 2e-6
        np.testing.assert_allclose(slopes, expected, atol=1e-3)


def test_a_mixture_of_students():
    df, loc, weights = np.array([[2.0, 9.0], [-1.0, 3.0], [0.2, 0.8]])
    found = jb.binned(jb.Mixture(dist.StudentT(df, loc), weights), EDGES).probs
    below = stats.t.cdf(EDGES[:, None], df, loc) @ weights
    np.testing.assert_allclose(found, np.diff([0, *below, 1]), rtol=1e-5)
