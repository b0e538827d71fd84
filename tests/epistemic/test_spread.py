"""Variability, diameter and the least radius, beyond small tables."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxbound as jb
from jaxbound.epistemic import neighbourhoods
from tests.epistemic import finite


def gap(distance):
    """The TV between unit normals."""
    return 2 * stats.norm.cdf(distance / 2) - 1


def test_bracket_on_many_outcomes():
    """Halving each outcome changes no variance, and takes the table past enumeration."""
    rng = np.random.default_rng(0)
    probs, weights = rng.dirichlet(np.ones(12), (100, 9)), rng.dirichlet(np.ones(9), 100)
    truth = np.array(list(map(finite.variability, probs, weights)))
    v = jax.vmap(lambda p, w: jb.variability(finite.tasks(p, w)))(probs.repeat(2, 2) / 2, weights)
    assert (v.lower <= truth + 1e-7).all() and (truth <= v.upper + 1e-7).all()
    assert np.isclose(v.lower, truth, rtol=1e-5).mean() >= 0.97
    assert np.median(v.upper / truth) < 2


def test_two_normal_tasks_and_gradients():
    def spread(loc):
        tasks = jb.Tasks(dist.Normal(loc * np.array([0, 1, 50]), 1.0), [1, 3, 0])
        v, width = jb.variability(tasks), jb.diameter(tasks)
        return (v.lower, v.upper, width), (v.lower, v.upper, width)

    slopes, values = jax.jit(jax.jacfwd(spread, has_aux=True))(1.0)
    assert values[0] == values[1]
    slope = stats.norm.pdf(0.5)
    np.testing.assert_allclose(values, [3 / 16 * gap(1) ** 2] * 2 + [gap(1)], rtol=1e-3)
    np.testing.assert_allclose(slopes, [3 / 8 * gap(1) * slope] * 2 + [slope], rtol=5e-3)


def test_many_normal_tasks():
    """Among shifted normals, the best set is a half line."""
    locs = np.random.default_rng(0).normal(0, 0.4, 200)
    tasks = jb.Tasks(dist.Normal(locs, 1.0))
    truth = stats.norm.cdf(np.linspace(-1, 1, 201)[:, None] - locs).var(1).max()
    v = jb.variability(tasks)
    assert v.lower == pytest.approx(truth, rel=5e-3)
    assert truth <= v.upper <= 1.1 * truth


def test_integers_with_different_supports():
    probs = np.array([[0.3, 0.7, 0], [0.05, 0.35, 0.6], [0.5, 0.1, 0.4]])
    tasks = jb.Tasks([finite.categorical(row[row > 0]) for row in probs])
    v = jb.variability(tasks)
    assert v.lower == pytest.approx(finite.variability(probs, np.ones(3) / 3), rel=1e-5)
    assert v.lower <= v.upper
    assert jb.boundedness(tasks).second_order == pytest.approx(0.05, rel=1e-5)


def test_mixed_families_with_covariates():
    x = np.array([0.5, 2.0])
    source = jb.Tasks([dist.Normal(x, 1.0), dist.Laplace(0 * x, 1.0), dist.Normal(-x, 1.0)])
    target = jb.Tasks(dist.Normal(np.outer([1.2, -1.5], x), 1.0))
    assert jb.least_epsilon(source, target) == pytest.approx(gap(0.5 * x).mean(), abs=1e-4)


def test_the_least_radius_is_never_too_small():
    """Each task has few of the points on which tasks are matched, so the table misjudges them."""
    locs, moves = 100.0 * np.arange(200), np.random.default_rng(0).uniform(0.9, 1, 200)
    moves = np.float32(locs + moves) - locs
    source, target = (jb.Tasks(dist.Normal(at, 1.0)) for at in (locs, locs + moves))
    assert jb.least_epsilon(source, target) == pytest.approx(gap(moves.max()), abs=1e-5)


def test_the_diameter_margin_is_sure_when_the_search_falls_short(monkeypatch):
    monkeypatch.setattr(neighbourhoods, "diameter", lambda tasks: 0.0)
    probs = np.array([[1, 0], [1, 0], [1, 0], [0, 1], [0.5, 0.5], [0.5, 0.5], [1, 0]])
    d = jb.decompose(finite.categorical(probs.mean(0)), finite.tasks(probs))
    assert jb.neighbourhood(d, 0.0).margin(0.1, "diameter") >= d.errors.max() - 1e-6


def test_published_margin_is_sound_for_two_tasks():
    tasks = finite.tasks(np.array([[0.1, 0.2, 0.7], [0.5, 0.4, 0.1]]), [1, 4], population=True)
    d = jb.decompose(finite.categorical(np.ones(3) / 3), tasks)
    assert d.margin(0.3, "published") == pytest.approx(float(d.margin(0.3, "markov")), rel=1e-6)
    near = jb.neighbourhood(d, 0.05, beta=2.0)
    spread = 2 * (0.16 * 0.6**2 + 0.65**2)
    expected = float(d.convergence) + 0.65 + (spread / 0.3) ** 0.5
    assert near.margin(0.3, "published") == pytest.approx(expected, rel=1e-5)
    assert near.margin(0.3, "diameter") == pytest.approx(float(d.convergence) + 0.65)
    assert near.tail_probability([0.1, 0.9]).tolist() == [1, 0]
    assert "sure margin" in str(near) and "vacuous" in str(jb.neighbourhood(d, 0.2, "law"))


def test_neighbourhood_errors():
    tasks, p = finite.tasks(np.eye(3)), finite.categorical(np.ones(3) / 3)
    d = jb.decompose(p, tasks)
    for call, message in [
        (lambda: jb.neighbourhood(jb.decompose(p, tasks, tasks), 0.1), "without one"),
        (lambda: jb.neighbourhood(d, -0.1), "epsilon must be between 0 and 1"),
        (lambda: jb.neighbourhood(d, 0.1, "law", nested=True), "needs beta"),
        (lambda: jb.neighbourhood(d, 0.1).margin(0.1, "published"), "needs beta"),
        (lambda: jb.neighbourhood(d, 0.1).margin(0), "delta"),
        (lambda: jb.bayesian_transfer(d, 0.5), "best="),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert np.isnan(jax.jit(jax.grad(lambda e: jb.neighbourhood(d, e).margin(0.1)))(2.0))
