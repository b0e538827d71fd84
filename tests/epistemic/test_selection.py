"""Gradients through the selection of a quantile, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core.staging import in_float64
from jaxbound.epistemic import margins

START, DIRECTION = np.random.default_rng(0).uniform(0.1, 0.9, (2, 2, 7))


def test_gradients():
    def numbers(theta):
        """theta moves the errors, their weights and the level."""
        errors, weights = START + theta * DIRECTION
        given, delta = (errors, weights / weights.sum()), 0.3 + theta / 10
        quantile, cvar = margins.quantile(*given, 0.0, delta), margins.cvar(*given, delta)
        values = jnp.stack([quantile, cvar, margins.cvar_tail(*given, 0.9 * errors.max())])
        return values, values

    both = jax.jit(jax.jacrev(lambda theta: in_float64(numbers, theta), has_aux=True))
    differences = (both(1e-3)[1] - both(-1e-3)[1]) / 2e-3
    np.testing.assert_allclose(both(0.0)[0], differences, atol=2e-4)
    assert (abs(differences) > 5e-3).all()
