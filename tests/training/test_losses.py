"""The margin in users' own loops, and in numpyro's."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import SVI
from scipy.optimize import minimize
from scipy.stats import norm

import jaxbound as jb
from benchmarks import training_cases as cases
from benchmarks.training_cases import KEY, START
from examples.schools import normal
from jaxbound.optimize.loop import descend

MEANS, GRID = np.linspace(-1, 2, 12), np.linspace(-12, 12, 20_001)
SOURCE = jb.Tasks(dist.Normal(MEANS, 0.5))
TASKS = norm.pdf(GRID, MEANS[:, None], 0.5)


def distance(p, q):
    return np.trapezoid(np.abs(p - q), GRID) / 2


def convergence(params):
    return distance(norm.pdf(GRID, params[0], np.exp(params[1])), TASKS.mean(0))


@pytest.fixture(scope="module")
def margin():
    return jb.prepare_margin(SOURCE, key=KEY)


def test_value_and_gradient_agree_with_a_grid(margin):
    spread = distance(TASKS, TASKS.mean(0))
    value = convergence([0, 0]) + spread.mean() + 3 * spread.std()
    slopes = [(convergence(h) - convergence(-h)) / 2e-3 for h in 1e-3 * np.eye(2)]
    losses = {lambda p: jb.margin_loss(normal(p), SOURCE): 1e-4, lambda p: margin(normal(p)): 3e-3}
    for loss, tolerance in losses.items():
        found, grad = jax.jit(jax.value_and_grad(loss))(START)
        assert found == pytest.approx(value, abs=tolerance)
        np.testing.assert_allclose([grad["mean"], grad["log_scale"]], slopes, atol=5 * tolerance)
        assert jax.export.export(jax.jit(loss), platforms=["cuda"])(START).out_avals[0].shape == ()


def test_a_thousand_steps_compile_once_and_reach_the_barycenter():
    rates = np.random.default_rng(0).uniform(0.1, 0.9, (3, 5))  # Tasks × covariate points.
    tasks, adam = jb.Tasks(dist.Bernoulli(rates)), optax.adam(optax.linear_schedule(0.05, 0, 1000))

    @jax.jit
    def step(logits, state, tasks, delta):
        grad = jax.grad(lambda a: jb.margin_loss(dist.Bernoulli(logits=a), tasks, delta=delta))
        updates, state = adam.update(grad(logits), state)
        return logits + updates, state

    state = adam.init(logits := jnp.zeros(5))
    with cases.compilations() as compiled:
        for delta in np.linspace(0.05, 0.5, 1000):
            logits, state = step(logits, state, tasks, delta)
    assert compiled == ["jit(step)"]
    np.testing.assert_allclose(jax.nn.sigmoid(logits), rates.mean(0), atol=1e-3)
    assert np.isnan(step(logits, state, tasks, np.float64(1.5))[0]).all()


def test_one_task_a_batch_reaches_the_full_batch_answer_from_afar_after_a_warm_start(margin):
    @jax.jit
    def train(warm_steps):
        def loss(params, step):
            key = jax.random.fold_in(KEY, step)
            return margin(normal(params), warm=step < warm_steps, task_batch=1, key=key), ()

        adam = optax.adam(lambda step: 0.1 / (1 + jnp.maximum(step - 1000, 0) / 20))
        return descend(loss, {"mean": 20.0, "log_scale": 0.0}, adam, 20_000).params

    best = minimize(convergence, [0.5, 0], method="Nelder-Mead").x
    found = train(1000)
    np.testing.assert_allclose([found["mean"], found["log_scale"]], best, atol=0.05)
    assert train(0)["mean"] == pytest.approx(20)


@pytest.mark.slow
def test_fit_reaches_the_minimiser_from_200_far_starts():
    best = minimize(convergence, [0.5, 0], method="Nelder-Mead").x
    for start in cases.far_starts(best[0], np.exp(best[1])):
        found = jb.fit(normal, start, SOURCE, key=KEY, num_samples=2048)
        assert found.status == 0
        np.testing.assert_allclose(
            [found.params["mean"], found.params["log_scale"]], best, atol=0.01
        )


def test_the_margin_pulls_a_variational_posterior_toward_the_tasks(margin):
    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 1)), 1), obs=-2.0)

    def guide():
        numpyro.sample("mean", dist.Normal(numpyro.param("centre", 0.0), 0.1))

    @jax.jit
    def centre(weight):
        loss = jb.MarginELBO(lambda draw: dist.Normal(draw["mean"], 1), margin, weight=weight)
        svi = SVI(model, guide, optax.adam(optax.linear_schedule(0.05, 0, 300)), loss)
        state = jax.lax.scan(lambda state, _: svi.update(state), svi.init(KEY), length=300)[0]
        return svi.get_params(state)["centre"]

    assert centre(0.0) == pytest.approx(-1, abs=0.03)  # The posterior mean.
    assert centre(1000.0) == pytest.approx(MEANS.mean(), abs=0.05)


def test_bad_input_is_named(margin):
    with pytest.raises(ValueError, match="cannot be prepared"):
        jb.prepare_margin(SOURCE, method="cvar")
    with pytest.raises(ValueError, match="key"):
        margin(normal(START), task_batch=1)
    with pytest.raises(ValueError, match="no covariate axis"):
        margin(normal(START), points=[0])
    with pytest.raises(ValueError, match="batch shape"):
        jax.grad(lambda mean: jb.margin_loss(dist.Normal(mean), SOURCE))(jnp.zeros(3))


def test_a_multivariate_step_with_a_new_key_has_the_closed_form():
    tasks = jb.Tasks(dist.Normal(np.zeros((2, 2))).to_event(1))

    def loss(mean, key):
        return jb.margin_loss(dist.Normal(mean).to_event(1), tasks, key=key)

    value, grad = jax.jit(jax.value_and_grad(loss))(np.array([0.6, 0.8]), KEY)
    assert value == pytest.approx(2 * norm.cdf(0.5) - 1, abs=2e-3)
    np.testing.assert_allclose(grad, norm.pdf(0.5) * np.array([0.6, 0.8]), atol=5e-3)


def test_a_prepared_margin_does_not_read_codes_as_numbers():
    tasks = jb.Tasks.from_data([3, 4, 4, 5], list("aabb"), categories=[3, 4, 5])
    margin = jb.prepare_margin(tasks)
    with pytest.raises(ValueError, match="must be Categorical or Bernoulli"):
        margin(dist.Poisson(4.0))
    assert margin(dist.Categorical(np.array([0.25, 0.5, 0.25]))) == pytest.approx(margin.offset)
