"""`target_risk` against independent formulas, through the transformations, and on bad input."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

import jaxbound as jb
from benchmarks import risk_cases as cases
from jaxbound.risk import wealth
from jaxbound.risk.interval import certify

METHODS = ["betting", "bernstein", "hoeffding"]
N, M = 2000, 700


def sample(shift=0.7, seed=0, augmented=True):
    rows = cases.simulate(np.random.default_rng(seed), shift, N, M)
    return rows if augmented else {name: rows[name] for name in ("losses", "weights")}


def ends(risk):
    return np.array([risk.lower, risk.upper])


def test_hoeffding_is_the_tutorials_bound_plus_the_truncation_bias():
    rows, tau, level = sample(), 2.0, np.log(4 / 0.05)
    truncated = np.minimum(rows["weights"], tau)
    residuals = rows["losses"] - rows["source_predictions"]
    estimate = rows["target_predictions"].mean() + np.mean(truncated * residuals)
    radius = np.sqrt(level / (2 * M)) + tau * np.sqrt(2 * level / N) + 1 - truncated.mean()
    risk = jb.target_risk(**rows, ratio_error=0, tau=tau, method="hoeffding")
    np.testing.assert_allclose(ends(risk), [estimate - radius, estimate + radius], atol=1e-5)


def test_bernstein_is_maurer_and_pontils_bound():
    rows, tau, level = sample(augmented=False), 4.0, np.log(2 / 0.025)

    def lower(losses):
        values = np.minimum(rows["weights"], tau) * losses
        deviation = np.sqrt(2 * values.var(ddof=1) * level / N) + 7 * tau * level / (3 * (N - 1))
        return values.mean() - deviation - 0.01

    risk = jb.target_risk(**rows, ratio_error=0.01, tau=tau, method="bernstein")
    expected = [lower(rows["losses"]), 1 - lower(1 - rows["losses"])]
    np.testing.assert_allclose(ends(risk), expected, atol=1e-5)


def test_betting_ends_are_where_the_wealth_reaches_one_over_delta():
    rows = sample(augmented=False)
    stakes = np.asarray(wealth.stakes(N, 0.025), float)[:, None]
    assert sum(wealth._SHARES) == pytest.approx(1)

    def lower(values):
        def excess(mean):
            logs = np.log((1 + stakes * values) / (1 + stakes * mean)).sum(1)
            return logsumexp(logs, b=wealth._SHARES) + np.log(0.025)

        return brentq(excess, 0, 1)

    expected = (
        lower(rows["weights"] * rows["losses"]),
        lower(rows["weights"] * (1 - rows["losses"])),
    )
    risk = jb.target_risk(**rows, ratio_error=0)
    np.testing.assert_allclose(ends(risk), [expected[0], 1 - expected[1]], atol=5e-5)
    widened = jb.target_risk(**rows, ratio_error=0.1)
    np.testing.assert_allclose(ends(widened) - ends(risk), [-0.1, 0.1], atol=1e-6)


@pytest.mark.parametrize("augmented", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_order_range_and_truncation(method, augmented):
    rows = sample(augmented=augmented)
    options = {"ratio_error": 0.02, "method": method, "tau": 10.0}
    risk = jb.target_risk(**rows, **options)
    np.testing.assert_allclose(
        risk.unclipped_upper - risk.estimate, sum(risk.terms["upper"].values()), 1e-5
    )

    orders = {n: np.random.default_rng(0).permutation(n) for n in (N, M)}
    shuffled = {name: values[orders[len(values)]] for name, values in rows.items()}
    np.testing.assert_allclose(ends(jb.target_risk(**shuffled, **options)), ends(risk), atol=2e-6)

    scaled = {name: v if "weights" in name else 7 * v - 2 for name, v in rows.items()}
    stretched = jb.target_risk(**scaled, **options, loss_range=(-2, 5))
    np.testing.assert_allclose(ends(stretched), 7 * ends(risk) - 2, atol=2e-5)

    # The loss is 1 everywhere, and truncation hides two thirds of the target.
    far = sample(shift=3.0, augmented=augmented) | {"losses": np.ones(N)}
    risk = jb.target_risk(**far, **options | {"ratio_error": 0})
    assert risk.upper == 1
    assert risk.status & jb.Status.POOR_OVERLAP
    assert augmented or risk.estimate == pytest.approx(0.348730, abs=0.08)


@pytest.mark.parametrize("augmented", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_gradients_match_finite_differences(method, augmented):
    rng = np.random.default_rng(1)
    rows = {name: values.astype(float) for name, values in sample(augmented=augmented).items()}
    point = rows | {"losses": 0.1 + 0.8 * rows["losses"], "tau": np.float64(3.0)}

    def both(point):
        risk = jb.target_risk(**point, ratio_error=0.03, method=method)
        return 0.3 * risk.lower + risk.upper

    with jax.enable_x64():
        differentiate = jax.jit(jax.value_and_grad(both))
        gradient = differentiate(point)[1]
        for name, value in point.items():
            direction = rng.random(np.shape(value)) * value
            up, down = (
                differentiate(point | {name: value + h * direction})[0] for h in (1e-7, -1e-7)
            )
            slope = np.sum(gradient[name] * direction)
            assert slope == pytest.approx(float(up - down) / 2e-7, rel=1e-3, abs=1e-7), name
            assert slope != 0 or (name == "target_weights" and method != "betting")


@pytest.mark.parametrize("method", METHODS)
def test_vmap_agrees_with_eager_calls_and_poisons_only_the_bad_element(method):
    def upper(rows):
        risk = jb.target_risk(**rows, ratio_error=0.02, method=method, tau=10.0)
        return risk.upper, risk.status

    flat = sample() | {"losses": np.zeros(N), "source_predictions": np.zeros(N)}
    samples = [sample(), flat, sample() | {"losses": np.full(N, 2.0)}]
    batch = jax.tree.map(lambda *parts: np.stack(parts), *samples)
    (values, status), gradient = jax.jit(jax.vmap(jax.value_and_grad(upper, has_aux=True)))(batch)
    np.testing.assert_allclose(values[:2], [upper(rows)[0] for rows in samples[:2]], atol=2e-6)
    assert all(np.isfinite(part[:2]).all() for part in gradient.values())
    assert np.isnan(values[2]) and np.isnan(gradient["losses"][2]).all()
    assert status[2] & jb.Status.INVALID_LOSSES and status[0] == 0


def test_numeric_settings_share_one_compilation():
    rows = sample(augmented=False)
    jb.target_risk(**rows, ratio_error=0, tau=10.0)
    compiled = certify._cache_size()
    for delta, tau in ((0.1, 2), (0.01, np.float64(3)), (0.2, 7.5)):
        jb.target_risk(**rows, ratio_error=delta, delta=delta, tau=tau)
    assert certify._cache_size() == compiled


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 999), st.floats(0, 4), st.floats(1e-9, 0.9), st.sampled_from(METHODS))
def test_intervals_are_ordered_and_grow_with_the_budget(seed, shift, delta, method):
    rows = sample(shift, seed)
    options = {"delta": delta, "method": method, "tau": 0.5 + seed / 50}
    tight, loose = (jb.target_risk(**rows, ratio_error=rho, **options) for rho in (0, 0.05))
    assert 0 <= loose.lower <= tight.lower <= np.clip(tight.estimate, 0, 1) + 1e-6
    assert np.clip(tight.estimate, 0, 1) - 1e-6 <= tight.upper <= loose.upper <= 1
    assert not tight.status & jb.Status.RATIO_ERROR_REFUTED


@pytest.mark.parametrize("factor", [0, 1 / N, 1.5, 1e30])
@pytest.mark.parametrize("augmented", [False, True])
def test_misscaled_weights_give_no_confident_wrong_answer(factor, augmented):
    rows = sample(augmented=augmented)
    rows = {name: v * np.float32(factor) if "weights" in name else v for name, v in rows.items()}
    risk = jb.target_risk(**rows, ratio_error=0)
    assert risk.lower <= cases.true_risk(0.7) <= risk.upper
    assert risk.status & jb.Status.POOR_OVERLAP
    refuted = bool(risk.status & jb.Status.RATIO_ERROR_REFUTED)
    assert refuted == ("not a density ratio" in risk.message) == (augmented or factor > 1)


@pytest.mark.parametrize("augmented", [False, True])
@pytest.mark.parametrize("huge", [1e6, 1e13])
def test_one_huge_weight_gives_no_confident_wrong_answer(augmented, huge):
    rows = sample(augmented=augmented)
    rows["weights"][np.argmax(rows["losses"])] = huge
    risk = jb.target_risk(**rows, ratio_error=0)
    assert risk.lower <= cases.true_risk(0.7) <= risk.upper
    assert risk.status & jb.Status.POOR_OVERLAP


def test_an_inverted_ratio_refutes_a_small_budget_only():
    rows = {name: 1 / v if "weights" in name else v for name, v in sample(shift=0.4).items()}
    risk = jb.target_risk(**rows, ratio_error=0)
    assert risk.status & jb.Status.RATIO_ERROR_REFUTED and risk.ratio_error > 0.1
    assert not jb.target_risk(**rows, ratio_error=1).status & jb.Status.RATIO_ERROR_REFUTED


def test_predictions_without_target_weights_keep_a_valid_interval_and_say_so():
    rows = sample()
    risk = jb.target_risk(**rows | {"target_weights": None}, ratio_error=0)
    assert risk.estimate == pytest.approx(float(jb.target_risk(**rows, ratio_error=0).estimate))
    weighted = jb.target_risk(**sample(augmented=False), ratio_error=0)
    np.testing.assert_allclose(ends(risk), ends(weighted), atol=1e-6)
    assert "target_weights" in str(risk)


def test_diagnostics():
    rows = sample()
    weights, target = rows["weights"], rows["target_weights"]
    options = {"ratio_error": 0, "tau": 3.0, "method": "hoeffding"}
    labels = np.arange(300) < 300 * cases.true_risk(0.7)
    risk = jb.target_risk(**rows, **options, target_losses=labels)
    found = risk.diagnostics
    auc = roc_auc_score(np.arange(N + M) >= N, np.append(weights, target))
    assert found.domain_auc == pytest.approx(auc, abs=1e-3)
    assert found.effective_sample_size == pytest.approx(weights.sum() ** 2 / (weights @ weights))
    assert found.mean_weight == pytest.approx(weights.mean())
    assert found.clipped_mass == pytest.approx(np.maximum(weights - 3, 0).mean(), rel=1e-5)
    assert risk.status == 0 and "domain AUC" in str(risk)
    violated = jb.target_risk(**rows, **options, target_losses=np.arange(300) < 220)
    assert violated.status == jb.Status.SHIFT_VIOLATED
    implied = jb.target_risk(rows["losses"], weights, ratio_error=0).diagnostics.domain_auc
    assert implied == pytest.approx(auc, abs=0.02)


def test_data_as_users_hold_it():
    rows = sample(augmented=False)
    expected = ends(jb.target_risk(**rows, ratio_error=0))
    for losses in (rows["losses"] > 0, pd.Series(rows["losses"]).astype("Int64")):
        found = jb.target_risk(losses, rows["weights"].tolist(), ratio_error=0)
        np.testing.assert_array_equal(ends(found), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"losses": [0, 1.5, 1]}, r"losses must be within loss_range=\(0, 1\).*1.5 at index 1"),
        ({"losses": [0, np.nan, 1]}, "losses.*missing"),
        ({"weights": [1, -1, 1]}, "weights must be finite and non-negative"),
        ({"weights": [1, np.nan, 1]}, "weights.*nan"),
        ({"weights": [1, 1]}, "same length.*losses has 3, weights has 2"),
        ({"weights": [[1], [1], [1]]}, "weights must be one-dimensional"),
        ({"losses": [], "weights": []}, "losses is empty"),
        ({"losses": pd.Series([0, 1, 1]), "weights": pd.Series([1, 2, 1])[::-1]}, "orders"),
        ({"source_predictions": [0, 0, 0]}, "both source_predictions and target_predictions"),
        ({"source_predictions": [0, 0, 0], "target_predictions": [2]}, "target_predictions"),
        ({"target_weights": [-1]}, "target_weights"),
        ({"target_losses": [3]}, "target_losses"),
        ({"ratio_error": -0.1}, "ratio_error"),
        ({"ratio_error": None}, "ratio_error"),
        ({"delta": 1}, "delta"),
        ({"tau": 0}, "tau"),
        ({"method": "exact"}, "method"),
        ({"side": "left"}, "side"),
        ({"loss_range": (1, 0)}, "loss_range"),
        ({"loss_range": (0, np.inf)}, "loss_range"),
        ({"losses": [1], "weights": [1], "method": "bernstein"}, "at least 2 rows"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        jb.target_risk(**{"losses": [0, 1, 1], "weights": [1, 1, 1], "ratio_error": 0} | change)


def test_ratio_error_has_no_default():
    with pytest.raises(TypeError, match="ratio_error"):
        jb.target_risk([0, 1], [1, 1])
