"""Truncation thresholds, chosen on the epistemic margin or trained with a predictor."""

import copy

import jax
import numpy as np
import pandas as pd
import pytest

import jaxbound as jb
from benchmarks import training_cases as cases
from benchmarks.training_cases import KEY, START
from examples import joint_threshold as joint
from examples.schools import normal
from jaxbound.epistemic.tasks import share_tasks


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_the_selected_threshold_matches_a_fine_grid_and_beats_both_ends(seed):
    source, tuning, held_out = cases.weighted_tasks(seed, noise=2.0)
    found = jb.select_truncation(normal, START, source, tuning, held_out, key=KEY)
    margins = cases.margins_at([found.tau, *cases.grid_of(source, 60)], source, tuning, held_out)
    assert found.status == 0 and found.fit.decomposition.trained_on
    assert margins[0, 0] == pytest.approx(float(found.tuning_margin), abs=1e-4)
    assert margins[0, 0] < 1.002 * margins[1:, 0].min()
    assert margins[0, 1] < min(margins[1, 1], margins[-1, 1] + 0.01)
    assert found.margin == np.sort(found.decomposition.errors)[90]  # ⌈101 × 0.9⌉ = 91.
    assert found.margin == pytest.approx(margins[0, 2], abs=1e-4)


@pytest.mark.slow
def test_the_gradient_in_tau_passes_through_the_barycenter_and_the_fit():
    source, tuning, _ = cases.weighted_tasks(0)

    def fitted(tau):
        found = jb.fit(normal, START, source.at(tau), tuning, key=KEY)
        return found.margin, found.params["mean"]

    for tau in (0.3, 1.0):
        differences = np.subtract(fitted(1.01 * tau), fitted(0.99 * tau)) / (0.02 * tau)
        np.testing.assert_allclose(jax.jvp(fitted, (tau,), (1.0,))[1], differences, rtol=0.1)


def test_weights_on_rows_and_on_labelled_tasks():
    rows = {"values": [0.5, 0.5, -1, -1, 2], "groups": list("babab"), "bins": [0, 1]}
    source = jb.WeightedSource.of_rows(weights=[1, 9, 1, 1, 2], **rows)
    np.testing.assert_allclose(source.at(3).components.probs, [[0.25, 0.75, 0], [0.25, 0.25, 0.5]])
    assert jax.grad(lambda tau: source.at(tau).components.probs[0, 1])(3.0) == pytest.approx(1 / 16)
    by_task = jb.WeightedSource.of_tasks(source.tasks, pd.Series({"b": 1, "a": 9}))
    np.testing.assert_allclose(by_task.at(3).weights, [0.75, 0.25])


def test_bad_truncation_input_is_named():
    source, tuning, held_out = cases.weighted_tasks(0)
    with pytest.raises(ValueError, match="share tasks"):
        jb.select_truncation(normal, START, source, tuning, tuning, key=KEY)
    with pytest.raises(ValueError, match=r"family\(params\)"):
        jb.select_truncation(normal, START | {"log_scale": 1e3}, source, tuning, held_out, key=KEY)
    with pytest.raises(TypeError, match="WeightedSource"):
        jb.select_truncation(normal, START, source.tasks, tuning, held_out, key=KEY)
    for weights in (np.zeros(100), -source.weights, np.ones(3)):
        with pytest.raises(ValueError, match="weights"):
            jb.WeightedSource.of_tasks(source.tasks, weights)
    with pytest.raises(ValueError, match="tau"):
        source.at(0)


def test_the_risk_loss_is_the_bernstein_bound():
    rng = np.random.default_rng(0)
    losses, weights = rng.random(50), rng.lognormal(-0.5, 1, 50)
    gains, level = np.minimum(weights, 2) * (1 - losses), np.log(2 / 0.05)
    deviation = np.sqrt(2 * gains.var(ddof=1) * level / 50) + 7 * 2 * level / (3 * 49)
    loss = jax.jit(lambda tau: jb.risk_loss(losses, weights, tau=tau, ratio_error=0.1))
    assert loss(2.0) == pytest.approx(1 - gains.mean() + deviation + 0.1, rel=1e-5)
    assert np.isnan(loss(-1.0))
    assert jax.export.export(loss, platforms=["cuda"])(2.0).out_avals[0].shape == ()


def test_the_bound_beats_no_weights_and_heavy_tailed_weights_and_its_interval_covers():
    target, risks, covered = joint.target_points(2.0, 20_000), [], 0
    for seed in range(20):
        found, params = joint.train(*joint.source_rows(seed, 2.0, 2000), jax.random.key(seed))
        risks.append([joint.true_risks(p, target)[0] for p in params.values()])
        covered += found.risk.lower <= risks[-1][0] <= found.risk.upper
    gains = np.array(risks)[:, 1:] - np.array(risks)[:, :1]
    assert (gains.mean(0) > 2 * gains.std(0, ddof=1) / np.sqrt(20)).all()
    assert covered >= 19


def test_training_never_sees_the_held_out_rows():
    (x, y), weights = joint.source_rows(0, 2.0, 2000)
    found = joint.train((x, y), weights, KEY)[0]
    y[found.held_out] ^= True
    flipped = joint.train((x, y), weights, KEY)[0]
    assert (flipped.params == found.params).all() and flipped.tau == found.tau
    assert flipped.risk.lower > found.risk.estimate


def test_shared_tasks_are_told_from_histograms_that_agree_by_chance():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(50), 30)

    def tasks(values):
        return jb.Tasks.from_data(values, groups, categories=range(values.max() + 1))

    coins = [tasks(rng.binomial(1, 0.6, 1500)) for _ in range(21)]
    assert not any(share_tasks(coins[0], other) for other in coins[1:])
    assert share_tasks(coins[0], copy.copy(coins[0]))
    dice, others = rng.integers(12, size=(2, 1500))
    renamed = jb.Tasks.from_data(dice, (groups + 1) % 50, categories=range(12))
    assert share_tasks(tasks(dice), renamed) and not share_tasks(tasks(others), renamed)
    groups[:3] = 50, 51, 52  # Groups of one row often agree, and must not hide the one that counts.
    assert share_tasks(tasks(dice), tasks(np.where(groups == 7, dice, others)))
    source = jb.WeightedSource.of_tasks(coins[0], np.ones(50))
    with pytest.raises(ValueError, match="source and held_out share tasks"):
        jb.select_truncation(normal, START, source, coins[1], coins[0], key=KEY)


def test_the_noise_floor_counts_weighted_rows_as_fewer():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=20_000), np.arange(20_000) % 200, np.exp(rng.normal(size=20_000))
    tasks = jb.WeightedSource.of_rows(*rows, bins=np.linspace(-1.5, 1.5, 7)).at(np.inf)
    found = float(jb.decompose(tasks.barycenter, tasks).dispersion)
    assert jb.noise_floor(tasks).dispersion == pytest.approx(found, rel=0.15)


def test_integer_columns_that_do_not_fit_int32_are_floats():
    times = 1_700_000_000_000 + 10**8 * np.arange(200)

    def fitted(column):
        def loss(slope, t):
            return jax.nn.sigmoid(slope * (t / 1e10 - 171) - 1) ** 2

        return jb.fit_risk(loss, 1.0, column, np.ones(200), ratio_error=0, key=KEY).params

    assert fitted(times) == fitted(times.astype(float))
