"""TV between mixtures of normals on a line, against SciPy's roots and CDFs."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as D
import pytest
from pytest import approx
from scipy import optimize, special, stats

import jaxbound as jb


def exact(sides):
    """TV and its gradient, for the locations, scales and weights of two mixtures."""
    loc, scale, weights = np.float64(sides).transpose(1, 0, 2)
    shares = weights / weights.sum(1, keepdims=True)

    def log_ratio(x):
        logs = stats.norm.logpdf(np.asarray(x)[..., None, None], loc, scale)
        return special.logsumexp(logs, -1, shares) @ [1, -1]

    grid = np.unique(loc[..., None] + scale[..., None] * np.linspace(-9, 9, 501))
    above = log_ratio(grid) > 0
    roots = [optimize.brentq(log_ratio, *grid[i : i + 2]) for i in np.flatnonzero(np.diff(above))]
    z = np.clip((np.r_[-np.inf, roots, np.inf] - loc[..., None]) / scale[..., None], -40, 40)
    signs = np.outer([1, -1], (above[0] - 0.5) * (-1) ** np.arange(len(roots) + 1))[:, None]
    bell = stats.norm.pdf(z)
    masses, by_loc, by_scale = (
        (np.diff(a) * signs).sum(2) for a in (special.ndtr(z), bell, z * bell)
    )
    parts = (shares * masses).sum(1, keepdims=True)
    by_weight = (masses - parts) / weights.sum(1, keepdims=True)
    return parts.sum(), np.stack(
        [-shares * by_loc / scale, -shares * by_scale / scale, by_weight], 1
    )


def distance(sides, budget=None):
    pair = (jb.Mixture(D.Normal(loc, scale), weights) for loc, scale, weights in sides)
    found = jb.tv(*pair, num_samples=budget)
    return found.value, found


def random_sides(seed):
    """Widths that differ by up to e¹⁶. Some lie far from zero, and some share a spike."""
    rng = np.random.default_rng(seed)
    loc = rng.normal(1e6 * (seed % 4 == 1), rng.choice([0.3, 1, 10]), (2, 5))
    scale, weights = np.exp(rng.normal(0, rng.choice([0.1, 1, 4], (2, 1, 1)), (2, 2, 5)))
    if seed % 4 == 2:
        loc, scale, weights = rng.normal(size=(2, 5)), rng.uniform(0.7, 2, (2, 5)), np.ones((2, 5))
        loc[:, 0], scale[:, 0] = 0, 10 ** rng.uniform(-4, -1)
    return np.stack([loc, scale, weights], 1).astype("f")


@pytest.mark.parametrize(
    ("device", "wide", "copies"),
    [("cpu", False, 1), ("cpu", False, 4), ("accelerator", False, 4), ("cpu", True, 1)],
)
def test_values_and_gradients(tune, device, wide, copies):
    """With copies there are enough components for the work to be in float32."""
    tune(device)
    sides = np.stack([random_sides(seed) for seed in range(40)])
    with jax.enable_x64(wide):
        gradient = jax.grad(lambda sides: distance(jnp.tile(sides, copies)), has_aux=True)
        gradients, found = jax.device_get(jax.jit(jax.vmap(gradient))(sides.astype(float)))
    values, slopes = map(np.array, zip(*map(exact, sides), strict=True))
    assert (found.status == 0).all() and (abs(found.value - values) <= found.stderr).all()
    assert found.value == approx(values, abs=1e-12 if wide else 1e-6)
    units = np.stack([sides[:, :, 1], sides[:, :, 1], sides[:, :, 2]], 2)
    np.testing.assert_allclose(gradients * units, slopes * units, atol=1e-4)


def test_the_error_covers_a_budget_that_is_too_small():
    sides = np.stack([random_sides(seed) for seed in range(40)])
    found = jax.jit(jax.vmap(lambda sides: distance(sides, 64)[1]))(sides)
    assert (abs(found.value - np.array([exact(pair)[0] for pair in sides])) <= found.stderr).all()
    assert set(found.status.tolist()) == {jb.Status.OK, jb.Status.NOT_CONVERGED}


def test_a_crossing_of_wide_components_does_not_step_over_a_spike():
    sides = np.float32([[[0, 1e-4], [1e-4, 1], [1, 1]], [[0, -1e-4], [3e-4, 1], [1, 1]]])
    assert distance(sides)[0] == approx(exact(sides)[0], abs=1e-6)


def test_mixtures_that_all_but_agree_keep_their_gradient():
    sides = np.float32([[[1e-7, 2], [1, 1], [1, 1]], [[0, 2], [1, 1], [1, 1]]])
    assert jax.grad(distance, has_aux=True)(sides)[0][0, 0, 0] == approx(stats.norm.pdf(0) / 2)


def test_hundreds_of_crossings():
    loc, ones = 2.5 * np.arange(100), np.ones(100)
    sides = np.float32([[loc, ones, ones], [loc + 1.25, ones, ones]])
    assert jax.jit(distance)(sides)[0] == approx(exact(sides)[0], abs=2e-6)


def test_higher_derivatives_follow_the_crossing():
    def shifted(mean):  # TV is 2Φ(mean/2) - 1.
        return jb.tv(jb.Mixture(D.Normal(jnp.full(2, mean), 1.0)), D.Normal()).value

    second = jax.grad(jax.grad(shifted))
    found = jax.jit(lambda mean: jax.jvp(second, (mean,), (1.0,)))(1.0)
    assert found == approx(stats.norm.pdf(0.5) * np.array([-1 / 4, -3 / 16]), rel=1e-4)


def test_a_shallow_crossing_moves_too():
    def shifted(mean):
        p, q = (jb.Mixture(D.Normal(jnp.array([a, 50]), 1.0), [1e-10, 1]) for a in (mean, 0.0))
        return jb.tv(p, q).value

    assert jax.hessian(shifted)(1.0) * 1e10 == approx(-stats.norm.pdf(0.5) / 4, rel=1e-4)


def test_the_same_components_in_another_order_have_no_distance_or_gradient():
    side = random_sides(0)[0]
    gradient, found = jax.grad(distance, has_aux=True)(np.stack([side, side[:, ::-1]]))
    assert found.value == 0 and not gradient.any()


def test_vectors_of_one_coordinate_need_no_key():
    sides = random_sides(3)
    (loc, scale, weights), (mean, width, shares) = sides[..., None]
    p = jb.Mixture(D.Normal(loc, scale).to_event(1), weights[:, 0])
    q = jb.Mixture(D.MultivariateNormal(mean, scale_tril=width[..., None]), shares[:, 0])
    assert jb.tv(p, q).value == approx(exact(sides)[0], abs=2e-6)
