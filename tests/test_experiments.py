"""The paper's Appendix D, as examples/paper_figures.py runs it, against independent values."""

import json
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import paper_figures as paper

pytestmark = pytest.mark.slow

REFERENCE = json.loads((Path(__file__).parent / "experiments.json").read_text())
RUNS, REFERENCE_RUNS = 500, 10_000
FIXED = (-1, -2, -3)  # Values of n that stand for each setting's three fixtures.


def fixture_data():
    """Each fixture's rows, padded with zeros, and its target's variance."""
    fixtures = REFERENCE["fixtures"]
    x, y = np.zeros((9, max(paper.SIZES), 2)), np.zeros((9, max(paper.SIZES)))
    for i, fixture in enumerate(fixtures):
        n = len(fixture["y"])
        x[i, :n], y[i, :n] = np.reshape(fixture["x"], (n, 2)), fixture["y"]
    return x, y, np.array([fixture["variance"] for fixture in fixtures])


@pytest.fixture(scope="module")
def figure_3():
    """Figure 3's sweep with the fixtures as extra cells, so that one program serves both."""
    draw, fixed = paper.draw_data, fixture_data()

    def draw_or_look_up(key, setting, n):
        looked_up = tuple(jnp.asarray(array)[3 * setting - n - 1] for array in fixed)
        return jax.tree.map(lambda *both: jnp.where(n < 0, *both), looked_up, draw(key, setting, n))

    with mock.patch.multiple(paper, draw_data=draw_or_look_up, SIZES=paper.SIZES + FIXED):
        return paper.run_figure_3(RUNS)


@pytest.fixture(scope="module")
def figure_1():
    return paper.run_figure_1(RUNS)


def assert_within_four_stderrs(found, table, share=1):
    """`found` has runs on its last axis. The reference's entries are over `share` of its runs."""
    mean, sd = np.moveaxis(np.array(table), -1, 0)
    stderr = sd * np.sqrt(1 / found.shape[-1] + 1 / (share * REFERENCE_RUNS))
    np.testing.assert_array_less(abs(found.mean(-1) - mean), np.maximum(4 * stderr, 2e-5))


@pytest.mark.parametrize("name", REFERENCE["figure_3"])
def test_the_nine_fixtures(figure_3, name):
    expected = [fixture["terms"][name] for fixture in REFERENCE["fixtures"]]
    found = figure_3[name].sel(n=list(FIXED), replicate=0).values.ravel()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", REFERENCE["figure_3"])
def test_figure_3(figure_3, name):
    found = figure_3[name].sel(n=list(paper.SIZES)).values
    assert_within_four_stderrs(found, REFERENCE["figure_3"][name])


@pytest.mark.parametrize("name", REFERENCE["figure_1b"])
def test_figure_1b(figure_1, name):
    assert_within_four_stderrs(figure_1[name].values, REFERENCE["figure_1b"][name])


@pytest.mark.parametrize("name", REFERENCE["figure_1a"])
def test_figure_1a_by_fifths_of_posterior_mass(figure_1, name):
    ordered = np.take_along_axis(figure_1[name].values, figure_1["mass"].values.argsort(), -1)
    fifths = ordered.reshape(len(paper.EPSILONS), 5, -1)
    assert_within_four_stderrs(fifths, REFERENCE["figure_1a"][name], share=1 / 5)


def test_figure_3_is_drawn_from_the_means(figure_3):
    runs = figure_3.sel(setting="b", n=list(paper.SIZES))
    figure, ax = paper.plt.subplots()
    paper.draw_3(ax, runs, "tv")
    np.testing.assert_allclose(
        ax.containers[0][0].get_ydata().astype(float), runs["tv.e"].mean("replicate")
    )
    paper.plt.close(figure)


def test_the_trend_follows_a_line():
    x = np.random.default_rng(0).exponential(size=200)
    at, fitted = paper.trend(x, 1 - 2 * x)
    np.testing.assert_allclose(fitted, 1 - 2 * at, atol=1e-9)
