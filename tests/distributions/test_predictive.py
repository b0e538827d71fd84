"""`predictive` with guides that were not fitted, and inside another model."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as D
import pytest
from numpyro.infer import autoguide
from numpyro.infer.util import log_density
from pytest import approx

import jaxbound as jb

KEY = jax.random.key(0)


def model(y=None):
    numpyro.sample("y", D.Normal(numpyro.sample("mu", D.Normal(0, 10)), 1), obs=y)


def test_a_guide_needs_its_own_parameters():
    def predict(guide, params):
        return jb.predictive(model, params, site="y", guide=guide(model), key=KEY)

    apart = {"mu_auto_loc": 5.0, "mu_auto_scale": 0.01}
    joint = {"auto_loc": np.full(1, 5.0), "auto_scale": np.full(1, 0.01)}
    assert float(predict(autoguide.AutoNormal, apart).mean) == approx(5, abs=0.01)
    for guide, params in [(autoguide.AutoNormal, joint), (autoguide.AutoDiagonalNormal, apart)]:
        with pytest.raises(ValueError, match="lacks the guide's parameters"):
            predict(guide, params)
    with pytest.raises(ValueError, match="mu_auto_scale"):
        predict(autoguide.AutoNormal, {"mu_auto_loc": 5.0})
    with pytest.raises(ValueError, match="other latent sites"):
        predict(autoguide.AutoDiagonalNormal, joint)


def test_it_is_no_part_of_a_model_that_calls_it():
    def outer():
        mu = numpyro.sample("mu", D.Normal())
        with numpyro.plate("rows", 4):
            reference = jb.predictive(model, {"mu": np.full(5, 3.0)}, site="y")
        numpyro.factor("pull", reference.log_prob(mu))

    total, trace = log_density(outer, (), {}, {"mu": 1.0})
    assert set(trace) == {"mu", "rows", "pull"}
    assert float(total) == approx(-2.5 - np.log(2 * np.pi))
