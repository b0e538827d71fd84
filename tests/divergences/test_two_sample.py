"""TV from samples: accuracy, the lower bound's coverage, and the gradient."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from jaxbound import Status, tv_from_samples

KEY = jax.random.key(0)
N, M = 4000, 2500


@pytest.mark.parametrize(
    ("draw", "truth"),
    [
        (lambda rng: (rng.normal(size=N), rng.normal(size=M)), 0),
        (lambda rng: (rng.normal(size=N), rng.normal(1, 1, M)), 0.382925),
        (lambda rng: (rng.normal(size=N), rng.normal(0, 2, M)), 0.322675),
        (lambda rng: (rng.normal(size=N), rng.uniform(-(3**0.5), 3**0.5, M)), 0.197678),
        (lambda rng: (rng.standard_cauchy(N), 3 * rng.standard_cauchy(M)), 1 / 3),
        (lambda rng: (rng.normal(size=N), rng.normal(50, 1, M)), 1),
        (lambda rng: (np.zeros(N), np.zeros(M)), 0),
    ],
)
def test_it_sees_location_spread_and_shape(draw, truth):
    tv = tv_from_samples(*draw(np.random.default_rng(0)), key=KEY)
    assert tv.value == pytest.approx(truth, abs=0.04)
    assert truth - 0.1 <= tv.lower <= truth
    assert tv.status == 0 and "no upper bound" in str(tv)


def test_tables_are_matched_by_name_and_dependence_is_seen():
    rng = np.random.default_rng(1)
    x = pd.DataFrame({"a": rng.normal(size=N), "b": rng.choice(["up", "down"], N)})
    a = rng.normal(size=M)
    y = pd.DataFrame({"b": np.where(a > 0, "up", "down"), "a": a})  # The same marginals.
    assert tv_from_samples(x, y, key=KEY).value == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("shift", [0, 0.3, 2])
def test_the_lower_bound_covers_on_sorted_rows(shift):
    rng, truth = np.random.default_rng(2), 2 * norm.cdf(shift / 2) - 1
    draws = [(np.sort(rng.normal(size=150)), np.sort(rng.normal(shift, 1, 60))) for _ in range(100)]
    for delta in (0.05, 0.5):
        lower = [
            tv_from_samples(x, y, key=jax.random.key(i), delta=delta).lower
            for i, (x, y) in enumerate(draws)
        ]
        assert np.mean(np.array(lower) <= truth) >= 1 - delta
    assert np.mean(lower) >= truth - 0.25


def test_the_gradient_is_the_estimates_own_and_near_the_truth():
    rng = np.random.default_rng(3)
    x, noise = rng.normal(size=N), rng.normal(size=M)

    @jax.jit
    def value_and_slope(shift):
        def estimate(shift):
            tv = tv_from_samples(x, noise + shift, key=KEY)
            return tv.value, tv.status

        return jax.value_and_grad(estimate, has_aux=True)(shift)

    slope = value_and_slope(1.0)[1]
    difference = (value_and_slope(1.002)[0][0] - value_and_slope(0.998)[0][0]) / 0.004
    assert slope == pytest.approx(float(difference), rel=0.02)
    assert slope == pytest.approx(norm.pdf(0.5), rel=0.15)
    (value, status), slope = value_and_slope(np.nan)
    assert np.isnan(value) and np.isnan(slope) and status & Status.INVALID_DATA


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [1.0]}, "at least 2 rows"),
        ({"y": [1.0, np.nan]}, "y column 0 has a missing"),
        ({"y": np.ones((3, 2))}, "2 columns, against 1"),
        ({"delta": 0}, "delta"),
        ({"key": None}, "key"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        tv_from_samples(**{"x": [1, 2, 3], "y": [1, 2, 3], "key": KEY} | change)


def test_it_lowers_for_a_gpu():
    value = jax.jit(lambda x, y: tv_from_samples(x, y, key=KEY).value)
    exported = jax.export.export(value, platforms=["cuda"])(np.ones(150, "f"), np.ones(60, "f"))
    assert exported.platforms == ("cuda",)
