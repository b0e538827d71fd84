"""The log-gamma function and its derivatives, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import special

from jaxbound.core.log_gamma import log_gamma


@pytest.mark.parametrize("size", [10, 3000])
def test_it_and_three_derivatives_are_right_to_rounding(size):
    x = np.concatenate([np.geomspace(1e-60, 1e60, size), np.linspace(0.01, 20, size)])
    function = log_gamma
    for expected in (special.gammaln(x), *(special.polygamma(n, x) for n in range(3))):
        with jax.enable_x64(True):
            found = np.asarray(jax.jit(jax.vmap(function))(x))
        np.testing.assert_allclose(found, expected, rtol=1e-13, atol=1e-14)
        function = jax.grad(function)


def test_its_ends_are_infinite():
    with jax.enable_x64(True):
        assert np.isposinf(jax.jit(log_gamma)(np.tile([0.0, np.inf], 1000))).all()
