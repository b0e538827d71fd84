"""`select_threshold` against the quantile that it should find, and against a fine grid."""

import jax
import numpy as np
import pytest

import jaxbound as jb
from benchmarks import risk_cases as cases


def test_hoeffdings_threshold_is_a_quantile_of_the_weights():
    rows = cases.simulate(np.random.default_rng(0), 1.0, 5000, 1)
    sizes = np.array([30, 500, 5000, 50000])

    def select(n):
        return jb.select_threshold(
            rows["losses"], rows["weights"], ratio_error=0, n=n, method="hoeffding"
        ).tau

    slope = 2 * np.sqrt(np.log(2 / 0.05) / (2 * sizes))
    quantiles = np.quantile(rows["weights"], 1 - slope, method="inverted_cdf")
    np.testing.assert_allclose(jax.vmap(select)(sizes), quantiles, rtol=5e-3)


@pytest.mark.parametrize(
    ("method", "side", "augmented"),
    [("bernstein", "both", True), ("bernstein", "upper", False), ("hoeffding", "both", True)],
)
def test_the_bound_is_within_one_percent_of_the_best_on_a_grid(method, side, augmented):
    options = {"ratio_error": 0.01, "method": method, "side": side}

    @jax.jit
    def bounds(rows, taus):
        risk = jax.vmap(lambda tau: jb.target_risk(**rows, tau=tau, **options))(taus)
        return risk.unclipped_upper - risk.unclipped_lower

    for shift in cases.SHIFTS:
        rows = cases.simulate(np.random.default_rng(1), shift, 3000, 500)
        rows = rows if augmented else {name: rows[name] for name in ("losses", "weights")}
        source = {name: values for name, values in rows.items() if "target" not in name}
        threshold = jb.select_threshold(**source, n=3000, **options)
        found = bounds(rows, np.append(threshold.tau, np.geomspace(0.1, 300, 600)))
        assert found[0] <= 1.01 * found[1:].min()
    assert "tau" in str(threshold)


def test_a_threshold_beyond_the_end_of_the_grid():
    """A tenth of the rows hold all the weight, so Hoeffding's bound keeps it whole."""
    weights = np.where(np.arange(5000) < 500, 1000.0, 0)
    options = {"ratio_error": 0, "n": 5000, "method": "hoeffding"}
    threshold = jb.select_threshold(np.zeros(5000), weights, **options)
    assert threshold.tau == pytest.approx(1000, rel=1e-3) and threshold.taus[-1] < 150


@pytest.mark.parametrize("change", [{"n": 1}, {"method": "betting"}, {"weights": [1, -1]}])
def test_bad_input_names_its_cause(change):
    arguments = {"losses": [0, 1], "weights": [1, 1], "ratio_error": 0, "n": 100} | change
    with pytest.raises(ValueError, match=f"^{next(iter(change))} must"):
        jb.select_threshold(**arguments)
