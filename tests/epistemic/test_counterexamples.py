"""Problems that meet the paper's hypotheses and break its bounds."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.linalg import hadamard

import jaxbound as jb
from tests.epistemic import finite


def rotations(vector):
    """The predictor is the barycenter of the vector's equally weighted rotations, so Δ = 0."""
    probs = np.stack([np.roll(vector, i) for i in range(len(vector))])
    tasks = finite.tasks(probs, population=True)
    return probs, jb.decompose(finite.categorical(probs.mean(0)), tasks, tasks)


@pytest.mark.parametrize(
    ("vector", "alpha", "published"),
    [
        ([1 / 2, 1 / 4, 1 / 4], 1 / 6, 1 / 2),
        ([0.02, 0.49, 0.49], 0.23, 0.928),
        ([0.995] + [0.001] * 5, 0.52, 0.913),
    ],
)
def test_published_tail_is_below_a_certain_event(vector, alpha, published):
    probs, d = rotations(vector)
    errors = finite.tv(probs, probs.mean(0))
    assert errors.min() >= alpha - 1e-12
    assert d.tail_probability(alpha, "published") == pytest.approx(published, abs=5e-4)
    assert d.margin(published + 0.001, "published") < errors.min()
    for method in ("quantile", "cvar", "cantelli", "markov"):
        assert d.margin(published + 0.001, method) >= errors.max() - 1e-6
        assert d.tail_probability(alpha - 1e-4, method) == 1


def test_variability_of_the_first_counterexample():
    v = jb.variability(rotations([1 / 2, 1 / 4, 1 / 4])[1].tasks)
    assert v.lower == v.upper == pytest.approx(1 / 72)


def test_no_constant_repairs_it():
    rows = hadamard(16)[1:]
    tasks = finite.tasks((1 + 0.8 * np.concatenate([rows, -rows])) / 16, population=True)
    d = jb.decompose(finite.categorical(np.full(16, 1 / 16)), tasks, tasks)
    np.testing.assert_allclose(d.errors, 0.4, rtol=1e-6)
    assert d.margin(0.1, "published") == pytest.approx(0.327, abs=5e-4)
    assert d.margin(0.1) == pytest.approx(0.4)
    assert "no guarantee" in d.report(methods="published")


def test_published_cross_entropy_and_hellinger_margins_fail():
    probs, d = rotations([0.02, 0.49, 0.49])
    kl = stats.entropy(probs[0], np.full(3, 1 / 3))
    published = jb.loss_margins(d, 0.928, "published").kl
    assert published == pytest.approx(2 * 3 * 0.23**2, abs=5e-4)
    assert published < kl <= jb.loss_margins(d, 0.928).kl

    probs, d = rotations([0.995] + [0.001] * 5)
    squared = 1 - np.sqrt(probs[0] / 6).sum()
    assert jb.loss_margins(d, 0.913, "published").squared_hellinger < squared
    assert squared <= jb.loss_margins(d, 0.913).squared_hellinger


def test_published_law_neighbourhood_fails():
    def coins(heads, weights=None):
        return jb.Tasks(dist.Bernoulli(np.array(heads)), weights, population=True)

    source, target = coins([0.09, 0.11]), coins([0.09, 0.11, 0.9], [0.45, 0.45, 0.1])
    truth = jb.decompose(dist.Bernoulli(0.1), source, target)
    epsilon, beta = jb.least_epsilon(source, target, "law"), jb.beta(source, target)
    np.testing.assert_allclose([epsilon, beta, truth.shift], [0.1, 1.8, 0.08], rtol=1e-5)
    assert truth.tail_probability(0.8 - 1e-5) == pytest.approx(0.1)

    d = jb.decompose(dist.Bernoulli(0.1), source)
    near = jb.neighbourhood(d, 0.1, "law", beta=beta, shift=truth.shift)
    assert near.tail_probability(0.72 + 0.08, "published") == pytest.approx(0.0351, abs=5e-5)
    assert near.tail_probability(0.72 + 0.08) == pytest.approx(0.1)
    assert near.margin(0.05, "published") < 0.8 <= near.margin(0.05)
    assert near.margin(0.1) == pytest.approx(0.01)
    # Lemmas 7 and 11.
    assert jb.variability(target).lower > beta * (jb.variability(source).upper + epsilon**2)
