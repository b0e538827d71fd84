"""Fits to histograms: the schools example's figures, far starts, outliers and few observations."""

import numpy as np
import pytest

import jaxbound as jb
from benchmarks import training_cases as cases
from benchmarks.training_cases import KEY, START
from examples import schools
from examples.schools import normal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data():
    public, catholic, edges = schools.load()
    return public, schools.as_tasks(public, edges), schools.as_tasks(catholic, edges)


def test_the_example_reproduces_the_reference_figures(data):
    public, source, target = data
    best = normal(jb.best_approximation(normal, START, source, key=KEY).params)
    terms = jb.decompose(schools.posterior_predictive(public, KEY, 200), source, target, best=best)
    assert terms.shift == pytest.approx(0.188, abs=5e-4)
    assert terms.dispersion == pytest.approx(0.061, abs=5e-4)
    assert terms.bias == pytest.approx(0.070, abs=5e-4)
    assert terms.errors.mean() == pytest.approx(0.288, abs=5e-3)


def test_every_one_of_200_far_starts_succeeds_with_no_new_compilation(data):
    public, source, _ = data
    starts = cases.far_starts(public.MathAch.mean(), public.MathAch.std())
    jb.fit(normal, starts[0], source, key=KEY)
    with cases.compilations() as compiled:
        fits = [
            jb.fit(normal, start, source, key=KEY, delta=delta)
            for start, delta in zip(starts, np.linspace(0.05, 0.5, 200), strict=True)
        ]
    assert compiled == []
    assert not any(found.status for found in fits)
    np.testing.assert_allclose([f.decomposition.convergence for f in fits], 0.07009, atol=5e-5)


def test_the_history_ends_at_the_result(data):
    found = jb.fit(normal, START, data[1], key=KEY)
    assert found.steps < 1000 and found.history["loss"].shape == (1000,)
    assert found.history["margin"][-1] == pytest.approx(float(found.margin), abs=1e-5)
    assert found.history["convergence"][-1] == pytest.approx(0.07009, abs=5e-5)
    assert found.history["margin"][0] > found.margin + 1e-3
    assert "ok" in str(found)


@pytest.mark.parametrize(("shifted", "share"), [(0.1, 0.75), (0.0, 1.0)])
def test_the_margin_resists_shifted_schools_and_costs_nothing_on_clean_ones(data, shifted, share):
    public, source, _ = data
    found = [cases.school_distances(public, source.edges, seed, shifted) for seed in range(20)]
    margin, likelihood, _ = np.mean(found, axis=0)
    assert margin < share * likelihood


@pytest.mark.parametrize("rows", [1, 5])
def test_identical_tasks_with_few_observations_recover_the_truth(rows):
    found = jb.fit(normal, START | {"mean": 5.0}, cases.identical_tasks(0, rows), key=KEY)
    np.testing.assert_allclose(list(found.params.values()), 0, atol=3 / np.sqrt(2000 * rows))


def test_the_tail_is_flagged_near_the_noise_floor_and_only_there():
    noise = cases.identical_tasks(0, rows=1)
    found = jb.fit(normal, START, noise, key=KEY, method="cvar")
    assert found.status == jb.Status.NEAR_NOISE_FLOOR
    with pytest.warns(UserWarning, match="noise floor"):
        at_truth = jb.margin_loss(normal(START), noise, method="cvar")
    assert found.margin < at_truth - 0.01  # The loss is improper: it prefers a wrong predictor.

    rng, groups = np.random.default_rng(0), np.repeat(np.arange(2000), 20)
    values = rng.normal(rng.normal(size=2000)[groups])
    varied = jb.Tasks.from_data(values, groups, bins=noise.edges)
    assert jb.fit(normal, START, varied, key=KEY, method="cvar").status == 0


def test_a_margin_on_a_target_that_training_read_is_no_guarantee():
    _, source, target = cases.weighted_tasks(0)
    terms = jb.fit(normal, START, source, target, key=KEY, method="cvar").decomposition
    assert "no guarantee: training used" in terms.report(methods="quantile")
