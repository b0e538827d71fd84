"""Real data: the figures of the schools example, far starts and robustness."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbound as jb
from examples import schools

KEY = jax.random.key(0)
START = {"mean": 0.0, "log_scale": 0.0}


@pytest.fixture(scope="module")
def data():
    public, catholic, edges = schools.load()
    return public, schools.as_tasks(public, edges), schools.as_tasks(catholic, edges)


def test_the_example_reproduces_the_reference_figures(data):
    public, source, target = data
    best = schools.normal(jb.best_approximation(schools.normal, START, source, key=KEY).params)
    terms = jb.decompose(schools.posterior_predictive(public, KEY, 200), source, target, best=best)
    assert terms.shift == pytest.approx(0.188, abs=5e-4)
    assert terms.dispersion == pytest.approx(0.061, abs=5e-4)
    assert terms.bias == pytest.approx(0.070, abs=5e-4)
    assert terms.errors.mean() == pytest.approx(0.288, abs=5e-3)


def test_every_one_of_200_far_starts_succeeds(data):
    public, source, _ = data
    rng, scores = np.random.default_rng(0), public.MathAch
    means = scores.mean() + scores.std() * rng.uniform(-20, 20, 200)
    log_scales = np.log(scores.std()) + rng.uniform(-3, 3, 200)
    for mean, log_scale in zip(means, log_scales, strict=True):
        start = {"mean": mean, "log_scale": log_scale}
        found = jb.fit(schools.normal, start, source, key=KEY)
        assert found.status == 0
        assert found.decomposition.convergence == pytest.approx(0.07009, abs=5e-5)
    assert jnp.isfinite(found.history["loss"]).all()
