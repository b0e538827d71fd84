"""Coverage and width by simulation. The benchmark runs all nine settings 1,000 times."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom

import jaxbound as jb
from benchmarks import risk_cases as cases
from jaxbound.risk.concentration import norm_bound
from jaxbound.risk.wealth import mean_lower_bound

RUNS = 1000


def coverage(ends, truth):
    lower, upper = np.asarray(ends).T
    return np.mean((lower <= truth) & (truth <= upper))


def every_method(rows, shift, ratio_error=0.0):
    tuning = cases.simulate(np.random.default_rng(99), shift, 200, 1, (RUNS,))
    return cases.many_intervals(rows, tuning, ratio_error)


@pytest.mark.parametrize("shift", cases.SHIFTS)
@pytest.mark.parametrize("order", ["loss", "covariate"])
def test_every_method_covers_on_sorted_rows_of_unequal_number(shift, order):
    rows = cases.simulate(np.random.default_rng(0), shift, 500, 170, (RUNS,), order)
    ends = every_method(rows, shift)
    assert len(ends) == 10
    for name in ends:
        assert coverage(ends[name], cases.true_risk(shift)) >= 0.95, name


def test_wrong_weights_cover_with_an_honest_budget():
    shift, believed = 0.6, 0.4
    rows = cases.simulate(np.random.default_rng(1), shift, 500, 170, (RUNS,))
    for name in ("weights", "target_weights"):
        x = (np.log(rows[name]) + shift**2 / 2) / shift
        rows[name] = np.exp(believed * x - believed**2 / 2)
    error = np.sqrt(np.exp(shift**2) + np.exp(believed**2) - 2 * np.exp(shift * believed))
    for name, ends in every_method(rows, shift, float(error)).items():
        assert coverage(ends, cases.true_risk(shift)) >= 0.95, name


def test_the_budget_is_needed_and_enough_in_the_worst_case():
    """The weights err exactly where the loss model does, so Cauchy–Schwarz is an equality."""
    rng = np.random.default_rng(2)
    x, target = rng.random((RUNS, 500)) < 0.5, rng.random((RUNS, 170)) < 0.8
    rows = {
        "losses": x.astype(np.float32),
        "weights": np.ones(x.shape, np.float32),
        "source_predictions": np.full(x.shape, 0.5, np.float32),
        "target_predictions": np.full(target.shape, 0.5, np.float32),
        "target_weights": np.ones(target.shape, np.float32),
    }
    assert coverage(every_method(rows, 0.0)["augmented betting"], 0.8) < 0.05
    for name, ends in every_method(rows, 0.0, ratio_error=0.6).items():
        assert coverage(ends, 0.8) >= 0.95, name


@pytest.mark.parametrize(("n", "runs", "factor"), [(500, 400, 1.75), (5000, 60, 4), (50000, 8, 6)])
def test_the_default_is_far_narrower_than_the_tutorials_bound(n, runs, factor):
    default = jax.jit(jax.vmap(lambda rows: jb.target_risk(**rows, ratio_error=0)))
    for shift, tutorial in zip(cases.SHIFTS, cases.TUTORIAL_WIDTHS[n], strict=True):
        risk = default(cases.simulate(np.random.default_rng(3), shift, n, n, (runs,)))
        assert np.mean(risk.upper - risk.lower) < tutorial / factor
        assert coverage(np.stack([risk.lower, risk.upper], 1), cases.true_risk(shift)) >= 0.95


@pytest.mark.parametrize("m", [3, 3000])
def test_one_sided_betting_covers_at_a_large_delta_with_a_bad_model(m):
    """At δ = 0.4 a missing term would show, where at 0.05 slack could hide it."""
    rows = cases.simulate(np.random.default_rng(4), 1.0, 200, m, (RUNS,))
    for name in ("source_predictions", "target_predictions"):
        rows[name] = expit(-20 * (rows[name] - 0.5))
    bound = jax.jit(
        jax.vmap(
            lambda rows, tau: jb.target_risk(
                **rows, ratio_error=0, delta=0.4, tau=tau, side="upper"
            ),
            (0, None),
        )
    )
    for tau in (1.5, np.inf):
        risk = bound(rows, tau)
        assert np.all(risk.lower == 0)
        assert np.mean(risk.upper >= cases.true_risk(1.0)) >= 0.6


def test_exact_coverage_of_the_building_blocks_on_coin_flips():
    n, delta = 60, 0.1
    flips = (np.arange(n) < np.arange(n + 1)[:, None]).astype(np.float32)
    lower = np.asarray(jax.jit(jax.vmap(lambda v: mean_lower_bound(v, delta)))(flips))
    norm = np.asarray(jax.jit(jax.vmap(lambda v: norm_bound(v, n, delta)))(jnp.asarray(flips)))
    for p in np.linspace(0.005, 0.995, 100):
        chance = binom.pmf(np.arange(n + 1), n, p)
        assert chance @ (lower > p) <= delta
        assert chance @ (norm < np.sqrt(p)) <= delta
