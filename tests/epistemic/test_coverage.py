"""Margins cover at their nominal level, on many families of tasks."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

import jaxbound as jb
from tests.epistemic import finite

OUTCOMES, MOST, RUNS, FRESH = 50, 60, 600, 200
SOUND = ("quantile", "cvar", "cantelli", "markov")


def binned_normals(rng, size):
    edges = np.r_[-np.inf, np.linspace(-3, 3, OUTCOMES - 1), np.inf]
    loc, scale = rng.standard_t(3, (size, 1)) / 3, rng.lognormal(0, 0.3, (size, 1))
    return np.diff(stats.norm.cdf(edges, loc, scale))


def dirichlet(concentration):
    return lambda rng, size: rng.dirichlet(np.full(OUTCOMES, concentration), size)


def with_outliers(rng, size):
    return np.where(
        rng.random((size, 1)) < 0.08, dirichlet(0.1)(rng, size), dirichlet(50)(rng, size)
    )


FAMILIES = {
    "similar": dirichlet(20),
    "varied": dirichlet(1),
    "sparse": dirichlet(0.05),
    "outliers": with_outliers,
    "binned normals": binned_normals,
    "small histograms": lambda rng, size: rng.multinomial(40, np.full(OUTCOMES, 0.02), size) / 40,
    "three kinds": lambda rng, size: (
        np.eye(OUTCOMES)[rng.choice(3, size, p=[0.8, 0.15, 0.05])] / 2 + 0.01
    ),
}


@functools.cache
def draws(family):
    rng = np.random.default_rng(0)
    sample = FAMILIES[family](rng, RUNS * MOST).reshape(RUNS, MOST, OUTCOMES)
    return sample, FAMILIES[family](rng, 20 * FRESH)


@functools.partial(jax.jit, static_argnums=3)
def simulate(predictors, samples, weights, held_out):
    """Weights of zero drop tasks, so one compilation serves every sample size."""

    def margins(predictor, sample):
        tasks = finite.tasks(sample, weights)
        d = jb.decompose(finite.categorical(predictor), tasks, tasks if held_out else None)
        sure = {
            method: d.margin(0.2, method, confidence=0.8) for method in ("quantile", "cantelli")
        }
        return d.margin(np.array([0.1, 0.3])), sure

    return jax.vmap(margins)(predictors, samples)


def run(family, n, held_out):
    """Each run's margins, and its errors on fresh tasks."""
    samples, fresh = draws(family)
    fitted = samples[:, :n].mean(1)
    predictors = np.roll(fitted, 1, 0) if held_out else fitted
    fresh = fresh[np.random.default_rng(1).integers(len(fresh), size=(RUNS, FRESH))]
    margins, sure = simulate(predictors, samples, 1.0 * (np.arange(MOST) < n), held_out)
    return np.asarray(margins), sure, finite.tv(predictors[:, None], fresh) - 1e-6


@pytest.mark.parametrize("held_out", [True, False], ids=["target", "fitted to the source"])
@pytest.mark.parametrize("family", FAMILIES)
def test_default_margin_covers(family, held_out):
    for n in (1, 3, 9, 19, 60):
        margins, sure, errors = run(family, n, held_out)
        for margin, delta in zip(margins.T, (0.1, 0.3), strict=True):
            missed = (errors > margin[:, None]).mean(1)
            assert missed.mean() <= delta + 3 * np.hypot(missed.std() / RUNS**0.5, 0.005)
            assert (n + 1) * delta >= 1 or (margin == 1).all()
        for margin in sure.values():
            failed = (errors > np.asarray(margin)[:, None]).mean(1) > 0.2
            assert failed.mean() <= 0.2 + 3 * (0.2 * 0.8 / RUNS) ** 0.5


def test_confident_margin_for_a_far_predictor_that_saw_the_tasks():
    samples, fresh = draws("similar")
    far = np.tile(np.repeat([0.035, 0.005], OUTCOMES // 2), (RUNS, 1))
    sure = simulate(far, samples, np.ones(MOST), False)[1]["quantile"]
    needed = np.quantile(finite.tv(far[0], fresh), 0.8)
    assert needed <= sure.min() and sure.max() < needed + 0.25


def test_default_margin_is_not_wasteful():
    margins, _, errors = run("varied", 19, True)
    assert (errors <= margins[:, :1]).mean() == pytest.approx(0.9, abs=0.015)


def test_the_errors_of_a_fitted_predictor_would_not_cover():
    samples = draws("varied")[0][:, :19]
    naive = np.sort(finite.tv(samples.mean(1, keepdims=True), samples))[:, 17]
    assert (run("varied", 19, False)[2] <= naive[:, None]).mean() < 0.82


@pytest.mark.parametrize("n", [9, 10, 19, 60])
def test_ranks(n):
    sample = draws("varied")[0][0]
    tasks = finite.tasks(sample, np.arange(MOST) < n)
    d = jb.decompose(finite.categorical(np.full(OUTCOMES, 0.02)), tasks, tasks)
    ordered = np.append(np.sort(d.errors[:n]), np.float32(1))
    percents = np.arange(1, 100)
    ranks = -(-(n + 1) * (100 - percents) // 100)
    np.testing.assert_array_equal(d.margin(percents / 100), ordered[ranks - 1])
    ranks = [np.argmax(stats.binom.cdf(range(n + 1), n, 1 - p / 100) >= 0.95) for p in percents]
    sure = d.margin(percents / 100, confidence=0.95)
    np.testing.assert_array_equal(sure, ordered[ranks])
    assert (d.tail_probability(sure, confidence=0.95) <= percents / 100 + 1e-6).all()
    for method in SOUND[1:]:
        assert (d.margin(percents / 100, method, confidence=0.95) >= sure - 1e-6).all()
