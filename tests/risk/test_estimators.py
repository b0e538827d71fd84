"""The plain estimators, and their exact error terms."""

import jax
import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

from jaxbound import risk

X = np.linspace(-9, 12, 4001)
MASS = norm.pdf(X) / norm.pdf(X).sum()
RATIO, LOSS = np.exp(X - 0.5), expit(X - 1)
WRONG_RATIO, WRONG_LOSS = np.exp(0.6 * X - 0.18), expit(0.3 * X)


def population(weights, predictions):
    return risk.Population(RATIO, LOSS, weights, predictions, MASS)


def test_estimators_by_hand():
    losses, weights = [1, 0, 0.5], [4, 1, 1]
    assert risk.importance_weighted(losses, weights) == pytest.approx(1.5)
    assert risk.importance_weighted(losses, weights, tau=2) == pytest.approx(2.5 / 3)
    assert risk.self_normalized(losses, weights) == pytest.approx(0.75)
    assert risk.augmented(losses, weights, [0.5] * 3, [0.2, 0.4]) == pytest.approx(0.8)
    slope = jax.grad(lambda tau: risk.importance_weighted(losses, weights, tau=tau))(2.0)
    assert slope == pytest.approx(1 / 3)


def test_the_remainder_vanishes_if_either_model_is_exact():
    assert risk.error_terms(0.5, population(RATIO, WRONG_LOSS)).product_remainder == 0
    assert risk.error_terms(0.5, population(WRONG_RATIO, LOSS), tau=2).product_remainder == 0
    terms = risk.error_terms(0.5, population(WRONG_RATIO, WRONG_LOSS), tau=2)
    assert 0.01 < abs(terms.product_remainder) <= terms.remainder_bound
    assert terms.product_remainder == pytest.approx(float(terms.ratio_error + terms.clipping_bias))


def test_the_fluctuation_has_mean_zero():
    rng = np.random.default_rng(0)
    source, target = (rng.choice(len(X), 400_000, p=p / p.sum()) for p in (MASS, MASS * RATIO))
    losses = rng.random(len(source)) < LOSS[source]
    estimates = {
        "weighted": risk.importance_weighted(losses, WRONG_RATIO[source], tau=2),
        "augmented": risk.augmented(
            losses, WRONG_RATIO[source], WRONG_LOSS[source], WRONG_LOSS[target], tau=2
        ),
    }
    for estimate, predictions in zip(estimates.values(), (None, WRONG_LOSS), strict=True):
        terms = risk.error_terms(estimate, population(WRONG_RATIO, predictions), tau=2)
        assert terms.risk == pytest.approx(0.5, abs=1e-5)
        assert abs(terms.fluctuation) < 0.003 < abs(terms.product_remainder) / 5


def test_clipping_bias_of_a_distant_target():
    ratio = np.exp(3 * X - 4.5)
    terms = risk.error_terms(0, risk.Population(ratio, X * 0 + 1, ratio, mass=MASS), tau=10)
    assert terms.risk + terms.clipping_bias == pytest.approx(0.348730, abs=1e-5)


def test_the_tutorials_bound_at_its_best_threshold():
    taus = np.append(0, np.geomspace(0.05, 50, 200))

    @jax.jit
    @jax.vmap
    def radii(tau):
        model = population(RATIO, expit(0.7 * X - 0.6))
        return [risk.oracle_radius(model, tau=tau, n=n, target_n=n) for n in (500, 5000, 50000)]

    found = np.array(radii(taus))
    np.testing.assert_allclose(2 * found.min(1), [0.380, 0.289, 0.210], atol=2e-3)
    assert taus[found[0].argmin()] == 0  # An accurate loss model and few rows: use no weights.


@pytest.mark.parametrize("offset", [-200, -87, 200])
def test_self_normalized_ignores_the_scale_of_the_weights(offset):
    expected = np.average(expit(X), weights=np.minimum(MASS, 1e-3))
    found = risk.self_normalized(expit(X), MASS * np.exp(offset), tau=1e-3 * np.exp(offset))
    assert float(found) == pytest.approx(expected, rel=1e-5)


def test_one_threshold_at_a_time():
    with pytest.raises(ValueError, match="tau must be a scalar"):
        risk.importance_weighted(X, MASS, tau=np.ones((3, 1)))
