"""The densities that are made of gamma functions, against SciPy."""

import jax
import numpy as np
import numpyro.distributions as D
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import special, stats

from jaxbound.distributions import densities, gammas

log_prob, log_mass = jax.jit(densities.log_prob), jax.jit(gammas.log_gamma_mass)
sizes = st.floats(-3, 5).map(lambda power: 10**power)
COUNTS = np.array([0, 1, 7, 30])


@pytest.fixture(autouse=True, scope="module")
def double_precision():
    with jax.enable_x64(True):
        yield


@given(sizes, sizes)
def test_log_densities(a, b):
    for ours, exact in [
        (D.GammaPoisson(a, b), stats.nbinom(a, b / (1 + b))),
        (D.BetaBinomial(a, b, 30), stats.betabinom(30, a, b)),
        (D.BetaNegativeBinomial(a, b, 4.0), stats.betanbinom(4, b, a)),
    ]:
        assert log_prob(ours, COUNTS) == approx(exact.logpmf(COUNTS), rel=1e-8, abs=1e-8)
    x = np.array([1e-30, 0.3, 0.5, 1 - 1e-12])
    assert log_prob(D.Beta(a, b), x) == approx(stats.beta(a, b).logpdf(x), rel=1e-8, abs=1e-8)


def test_vast_concentrations_give_the_limit():
    near = log_prob(D.GammaPoisson(3e14, 1e14), COUNTS)
    assert near == approx(stats.poisson(3).logpmf(COUNTS), abs=1e-9)


@given(sizes, st.floats(1e-3, 1e3))
def test_the_mass_of_a_gamma_between_ends(a, x):
    for cut in (x, a + np.sqrt(a * x) / 3):
        below, above = (log_mass(D.Gamma(a, 2.0), np.array(e)) for e in ([0, cut], [cut, np.inf]))
        exact = special.gammainc(a, 2 * cut), special.gammaincc(a, 2 * cut)
        assert np.exp([below, above]) == approx(exact, rel=1e-7, abs=1e-300)
