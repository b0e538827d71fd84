"""Bin masses that come from a CDF, against SciPy."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxbound as jb

EDGES = np.array([-1.0, 0.0, 0.01, 2.0])


@pytest.mark.parametrize("name", ["Logistic", "Laplace", "Cauchy"])
def test_log_masses_and_their_slopes_near_and_far(name):
    def ours(loc):
        return jb.binned(getattr(dist, name)(loc, 0.5), EDGES).logits

    def exact(loc):
        law = getattr(stats, name.lower())(loc, 0.5)
        below, above = np.diff([0, *law.cdf(EDGES), 1]), -np.diff([1, *law.sf(EDGES), 0])
        return np.log(below if loc > 0 else above)

    both = jax.jit(lambda loc: jax.jvp(ours, (loc,), (1.0,)))
    for loc in (-100.0, 0.0, 0.75, 100.0):  # At 0 the peak lies on an edge.
        logs, slopes = both(loc)
        np.testing.assert_allclose(logs, exact(loc), rtol=1e-6, atol=1e-6)
        expected = (exact(loc + 1e-6) - exact(loc - 1e-6)) / 2e-6
        np.testing.assert_allclose(slopes, expected, atol=1e-3)
