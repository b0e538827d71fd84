"""`estimate_risk` on simulations and real data, its figures, and lowering for a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.special import expit
from scipy.stats import norm

import jaxbound as jb
from benchmarks import risk_cases as cases

KEY = jax.random.key(0)
N, M = 1500, 1000


def draw(seed=0, shift=0.7, spread=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=N)
    return rng.random(N) < expit(x - 1), x, rng.normal(shift, spread, M)


@pytest.fixture(scope="module")
def report():
    return jb.estimate_risk(*draw(), key=KEY)


@pytest.mark.slow
def test_both_intervals_cover_and_the_standard_error_is_honest():
    truth = cases.true_risk(0.7)
    reports = [jb.estimate_risk(*draw(seed), key=jax.random.key(seed)) for seed in range(60)]
    assert np.mean([r.lower <= truth <= r.upper for r in reports]) >= 0.9
    assert (
        np.mean([i.lower <= truth <= i.upper for i in (r.interval(0.1) for r in reports)]) >= 0.95
    )
    errors = np.array([(r.estimate - truth) / r.stderr for r in reports])
    assert abs(errors.mean()) < 0.3 and 0.8 < errors.std() < 1.2
    assert np.mean([r.status == 0 for r in reports]) >= 0.95


@pytest.mark.parametrize(("shift", "spread"), [(3, 1), (20, 1), (0, 4)])
def test_poor_overlap_widens_the_interval_and_says_so(shift, spread):
    """The loss is high only where the source has no rows, so no model can learn it."""
    _, x, target = draw(shift=shift, spread=spread)
    report = jb.estimate_risk(abs(x) > 4, x, target, key=KEY)
    assert report.status & jb.Status.POOR_OVERLAP
    assert report.lower <= norm.sf(4, shift, spread) + norm.cdf(-4, shift, spread) <= report.upper


def test_a_shift_in_spread_is_not_missed():
    _, x, target = draw(shift=0, spread=0.4)
    report = jb.estimate_risk(abs(x) > 0.5, x, target, key=KEY)
    assert report.nonlinear
    assert report.lower <= 2 * norm.sf(0.5 / 0.4) <= report.upper < report.unweighted - 0.3


def test_a_far_cluster_does_not_hide_the_rest_of_its_column():
    """Its values differ, so it takes the path of a code in a traced table."""
    losses, x, target = draw()
    x[: N // 20] += 99_999
    target[: M // 20] += 99_999
    report = jb.estimate_risk(losses, x, target, key=KEY)
    truth = 0.95 * cases.true_risk(0.7) + 0.05 * cases.true_risk(0)
    assert report.unweighted < report.lower <= truth <= report.upper < truth + 0.1


def test_the_target_sample_may_lack_a_rare_kind_of_row():
    """With none of them seen, Clopper and Pearson's bound on their share is 1 − 0.025^(1/M)."""
    rare = np.arange(N) % 100 == 0
    report = jb.estimate_risk(rare, rare, np.zeros(M), key=KEY)
    assert 1 - 0.025 ** (1 / M) <= report.upper < 0.01


def test_weights_that_miss_the_shift_are_flagged_even_if_the_estimate_stands():
    _, x, target = draw(shift=0, spread=0.5)
    report = jb.estimate_risk(expit(x), x, target, key=KEY)
    assert not report.nonlinear and report.lower <= 0.5 <= report.upper
    assert report.status == jb.Status.SHIFT_MISSED | jb.Status.RATIO_ERROR_REFUTED
    assert "nonlinear" in report.message and "widened" not in report.message
    assert report.interval(0.0).status & jb.Status.SHIFT_MISSED


@pytest.mark.parametrize("gap", ["ends", "middle"])
def test_target_rows_outside_the_sources_support_may_have_any_loss(gap):
    rng = np.random.default_rng(0)
    x, target = rng.uniform(-1, 1, N), rng.uniform(-1.1, 1.1, M)
    x += 0.1 * np.sign(x) * (gap == "middle")
    report = jb.estimate_risk(rng.random(N) < 0.1, x, target, key=KEY)
    assert report.status & jb.Status.POOR_OVERLAP
    assert report.diagnostics.unreached == pytest.approx(1 / 11, abs=0.025)
    assert report.lower <= 0.1 - 0.1 / 11 and 0.1 + 0.9 / 11 <= report.upper < 0.3


@pytest.mark.parametrize("gap", ["band", "hole", "none"])
def test_a_gap_that_no_single_column_shows(gap):
    x, target = np.random.default_rng(0).uniform(-1, 1, (2, 3 * N, 2))
    inside = {
        "band": lambda x: abs(x[:, 0] - x[:, 1]) > 1.2,
        "hole": lambda x: np.hypot(*x.T) < 0.4,
        "none": lambda x: np.zeros(len(x), bool),
    }[gap]
    losses = np.arange(N) % 10 == 0
    report = jb.estimate_risk(losses, x[~inside(x)][:N], target[:M], key=KEY, model="linear")
    share = inside(target).mean()
    assert bool(report.status & jb.Status.POOR_OVERLAP) == (gap != "none")
    assert (
        report.lower <= 0.1 * (1 - share) and 0.1 + 0.9 * share <= report.upper < 0.15 + 2 * share
    )


@pytest.mark.parametrize("share", [0, 0.2])
def test_a_target_that_breaks_a_collinearity_of_the_source(share):
    rng = np.random.default_rng(0)
    x, target = (rng.normal(mean, 1, (n, 1)) * [1, 3] + [0, 7] for mean, n in ((0, N), (0.3, M)))
    target[:, 1] += (np.arange(M) < share * M) * rng.choice([-0.3, 0.3], M)
    report = jb.estimate_risk(np.arange(N) % 10 == 0, x, target, key=KEY, model="linear")
    assert bool(report.status & jb.Status.POOR_OVERLAP) == (share > 0)
    assert report.diagnostics.unreached == pytest.approx(share, abs=0.01)
    assert 0.1 + 0.9 * share <= report.upper < 0.15 + share


def test_the_largest_budget_is_where_the_interval_reaches_the_level(report):
    budget = report.max_ratio_error(0.6)
    assert 0.6 - 1e-4 < report.interval(budget).upper <= 0.6 + 1e-6
    assert report.max_ratio_error(0.3) == -np.inf and report.max_ratio_error(1) == np.inf
    assert "asymptotic" in str(report) and "effective sample size" in str(report)


def test_held_out_rows_do_not_influence_their_own_models(report):
    losses, x, target = draw()
    held = np.isin(np.arange(N), jb.risk.folds.split(jax.random.split(KEY, 3)[0], N, None).held_out)
    changed = jb.estimate_risk(losses ^ held, x, target, key=KEY).held_out
    np.testing.assert_array_equal(changed.losses, 1 - report.held_out.losses)
    np.testing.assert_allclose(changed.source_predictions, report.held_out.source_predictions)
    moved = jb.estimate_risk(losses, np.where(held, x**3, x), target, key=KEY).held_out
    np.testing.assert_allclose(moved.target_weights, report.held_out.target_weights, rtol=1e-3)


def test_groups_keep_repeated_rows_from_narrowing_the_interval():
    """Ten copies of each row carry no more information than one."""
    truth, rows = cases.true_risk(0.7), np.tile(np.arange(150), 10)
    options = {"model": "linear", "cross_fit": False, "loss_range": (0, 10)}
    options |= {"source_groups": [f"patient {i}" for i in rows], "target_groups": np.arange(M) // 2}
    errors = []
    for seed in range(100):
        losses, x, target = draw(seed)
        report = jb.estimate_risk(10 * losses[rows], x[rows], target, key=KEY, **options)
        errors.append((report.estimate - 10 * truth) / report.stderr)
    assert 0.8 < np.std(errors) < 1.3
    assert (len(report.held_out.losses), len(report.held_out.target_weights)) == (75, 250)


@pytest.mark.slow
def test_the_default_agrees_with_independent_logistic_fits_on_the_schools():
    """Here nonlinear terms would move the estimates. The benchmark has two more data sets."""
    data = cases.real_data()["MathAchieve"]
    reports = [cases.assess(*data, seed) for seed in range(6)]
    found = [
        (r.diagnostics.labelled_risk, r.unweighted, r.importance_weighted, r.estimate)
        for r in reports
    ]
    np.testing.assert_allclose(np.mean(found, axis=0), (0.373, 0.337, 0.311, 0.332), atol=0.01)
    assert np.mean([bool(r.status & jb.Status.SHIFT_VIOLATED) for r in reports]) > 0.5
    assert all(r.status & jb.Status.RATIO_ERROR_REFUTED for r in reports)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"losses": np.zeros(7)}, "same length, but have 7 and 8"),
        ({"losses": np.full(8, 2)}, "loss_range"),
        ({"losses": pd.Series(np.zeros(8))[::-1], "source_x": pd.Series(range(8))}, "orders"),
        ({"target_x": [1, 2]}, "target needs at least 5 rows"),
        ({"source_groups": [1, 2] * 4}, "source needs at least 5 groups"),
        ({"source_groups": [1, 2]}, "one label for each of 8 rows"),
        ({"target_groups": [None] * 8}, "target_groups has a missing value"),
        ({"folds": 1}, "folds"),
        ({"key": None}, "key"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    arguments = {"losses": np.zeros(8), "source_x": np.ones(8), "target_x": np.ones(8), "key": KEY}
    with pytest.raises(ValueError, match=message):
        jb.estimate_risk(**arguments | change)


def test_figures_show_the_results(report):
    left, middle, right = Figure().subplots(3)
    assert jb.plot.weights(report, tau=3, ax=left) is left
    assert [patch.get_data().values.sum() for patch in left.patches] == pytest.approx([1, 1])
    threshold = jb.select_threshold(draw()[0], report.weights, ratio_error=0, n=N)
    curves = {
        line.get_label(): line for line in jb.plot.threshold_terms(threshold, ax=middle).lines
    }
    assert curves["sum"].get_ydata().min() == pytest.approx(float(threshold.bound), rel=0.02)
    band = jb.plot.risk_sensitivity(report, up_to=0.2, ax=right).collections[0].get_paths()[0]
    assert band.vertices[:, 1].max() == pytest.approx(float(report.interval(0.2).upper))


def test_everything_lowers_for_a_gpu():
    def everything(losses, x, target):
        weights = jb.density_ratio(x, target, key=KEY)(x)
        tau = jb.select_threshold(losses, weights, ratio_error=0, n=N).tau
        risk = jb.target_risk(losses, weights, ratio_error=0, tau=tau, method="bernstein")
        report = jb.estimate_risk(losses, x, target, key=KEY)
        return risk.upper, report.upper, jb.risk.self_normalized(losses, weights)

    arguments = (jnp.asarray(values, float) for values in draw())
    exported = jax.export.export(jax.jit(everything), platforms=["cuda"])(*arguments)
    assert exported.platforms == ("cuda",)
