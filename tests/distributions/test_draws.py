"""The pieces that turn random bits into points, against NumPy and SciPy."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxbound.distributions import draws
from jaxbound.distributions.finite import pick


def test_normal_quantiles_reach_the_last_uniform():
    tail = np.geomspace(2.0**-32, 0.4999, 5000)
    u = np.concatenate([tail, 1 - tail])
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(draws.normal)(u))
    np.testing.assert_allclose(found, stats.norm.ppf(u), rtol=1e-6)


@pytest.mark.parametrize("size", [1, 2, 16, 17, 32, 33, 300])
def test_pick_never_takes_a_weight_of_zero(size):
    weights, u = np.arange(size, 0, -1) % 3 + (size == 1), (np.arange(1024) + 0.37) / 1024
    found = jax.jit(jax.vmap(pick, (None, 0)))(np.float32(weights), np.float32(u))
    np.testing.assert_array_equal(found, np.searchsorted(weights.cumsum(), u * weights.sum()))
