"""`fit` on problems with a known minimiser, and its loop's options."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit

import jaxbound as jb
from benchmarks import training_cases as cases
from benchmarks.training_cases import KEY, START
from examples.schools import normal
from jaxbound.optimize.loop import descend
from jaxbound.training.trees import split_parameters

COINS = jb.Tasks(dist.Bernoulli(np.array([0.2, 0.4])))
X = np.linspace(-2, 2, 16)[:, None]


class Diagonal(eqx.Module):
    mean: jax.Array
    log_scale: jax.Array
    link: object

    def distribution(self):
        return dist.Normal(self.mean, self.link(self.log_scale)).to_event(1)


def test_an_equinox_model_reaches_the_truth_from_far_starts_in_five_dimensions():
    rng, mean, scale = np.random.default_rng(0), np.arange(5.0), np.geomspace(0.01, 100, 5)
    tasks = jb.Tasks(dist.Normal(np.stack([mean, mean]), scale).to_event(1))
    for _ in range(30):
        far = mean + scale * rng.uniform(-20, 20, 5), np.log(scale) + rng.uniform(-3, 3, 5)
        start = Diagonal(*far, jnp.exp)
        found = jb.best_approximation(Diagonal.distribution, start, tasks, key=KEY, num_samples=256)
        assert found.status == 0 and found.params.link is jnp.exp
        np.testing.assert_allclose((found.params.mean - mean) / scale, 0, atol=0.02)
        np.testing.assert_allclose(found.params.log_scale, np.log(scale), atol=0.02)


def test_a_flax_model_in_minibatches_under_vmap_over_seeds_and_weights():
    """The likelihood wants slope 1 and the tasks want 2. The weight moves the fit between them."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag the newest JAX.
    tasks = jb.Tasks(dist.Bernoulli(expit(2 * X.T) + np.array([[-0.01], [0.01]])))
    rates = jnp.asarray(expit(X[:, 0]))

    def family(model, points):
        return dist.Bernoulli(logits=model(jnp.asarray(X)[points])[:, 0])

    def nll(model, points):
        return optax.sigmoid_binary_cross_entropy(
            family(model, points).logits, rates[points]
        ).mean()

    def slope(key, weight):
        model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(key))
        adam = optax.adam(optax.cosine_decay_schedule(0.05, 2000))
        options = {"nll": nll, "weight": weight, "optimizer": adam, "steps": 2000, "batch_size": 4}
        return jb.fit(family, model, tasks, key=key, **options).params.kernel[0, 0]

    def exact(weight):
        def loss(slope):
            p = expit(slope * X[:, 0])
            nll = -rates * np.log(p) - (1 - rates) * np.log1p(-p)
            return np.mean(np.float64(nll) + weight * np.abs(p - expit(2 * X[:, 0])))

        return minimize_scalar(loss, bounds=(0, 3)).x

    weights = np.array([0, 0.3, 0.3, 10])
    slopes = jax.jit(jax.vmap(slope))(jax.random.split(KEY, 4), weights)
    np.testing.assert_allclose(slopes, [exact(weight) for weight in weights], atol=0.03)
    assert slopes[1] != slopes[2]


def test_flax_statistics_are_not_trained():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    norm = nnx.BatchNorm(1, use_running_average=True, rngs=nnx.Rngs(0))
    floats, rest = split_parameters([norm, {"params": 1.0, "batch_stats": {"var": 1.0}}])
    moved, linen = rest.unpack([leaf + 2 for leaf in floats])
    assert [v[0] for v in (moved.scale, moved.bias, moved.mean, moved.var)] == [3, 2, 0, 1]
    assert linen == {"params": 3, "batch_stats": {"var": 1}}


def test_restarts_escape_a_stall_that_the_status_reports(capsys):
    def coin(params):  # It has no gradient below zero.
        return dist.Bernoulli(logits=-20 + 19 * jax.nn.relu(params))

    options = {"warm_start": False, "optimizer": optax.adam(0.01), "steps": 500, "progress": True}
    stuck = jb.fit(coin, -1.0, COINS, key=KEY, **options)
    assert stuck.status == jb.Status.STALLED and "stalled" in str(stuck)
    found = jb.fit(coin, -1.0, COINS, key=KEY, restarts=60, **options)
    assert found.status == 0
    assert found.params == pytest.approx((20 + logit(0.3)) / 19, abs=1e-3)
    jax.effects_barrier()
    assert "30500/30500" in capsys.readouterr().err


def test_the_status_reports_too_few_steps_and_skipped_ones():
    options = {"key": KEY, "optimizer": optax.sgd(1.0), "steps": 3, "warm_start": False}
    slow, wild = (jb.fit(dist.Bernoulli, 0.9, COINS, weight=w, **options) for w in (0.1, 2))
    assert slow.status == jb.Status.NOT_CONVERGED and slow.params == pytest.approx(0.7)
    assert wild.status == jb.Status.SKIPPED_STEPS and wild.skipped == 2


def test_steps_that_are_not_finite_are_skipped_and_counted():
    def loss(x, step):
        return (x - 1) ** 2 * jnp.where(step % 10 == 3, jnp.nan, 1), ()

    path = jax.jit(lambda x: descend(loss, x, optax.sgd(0.2), 100))(5.0)
    assert path.skipped == 10 and path.params == pytest.approx(1)


def test_fit_lowers_for_a_gpu():
    def fitted(tasks):
        return jb.fit(normal, START, tasks, key=KEY).params

    tasks = cases.identical_tasks(0, rows=1)
    lowered = jax.export.export(jax.jit(fitted), platforms=["cuda"])(tasks)
    assert lowered.platforms == ("cuda",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta": 1.0}, "delta"),
        ({"weight": -1}, "weight"),
        ({"key": None}, "key"),
        ({"method": "hoeffding"}, "method"),
        ({"steps": 0}, "steps"),
        ({"optimizer": optax.adam}, "optimizer"),
        ({"batch_size": 4}, "no such axis"),
        ({"task_batch": 1, "method": "cvar"}, "bias"),
        ({"params": {"mean": np.nan, "log_scale": 0.0}}, "mean"),
        ({"params": {}}, "no floating-point"),
        ({"params": START | {"log_scale": 1e3}}, r"family\(params\)"),
        ({"params": START | {"mean": np.zeros(3)}}, "batch shape"),
        ({"family": lambda params: params}, "distribution"),
        ({"source": [0.1]}, "jb.Tasks"),
    ],
)
def test_bad_input_is_named(options, message):
    given = {"family": normal, "params": START, "source": cases.identical_tasks(0, 1), "key": KEY}
    with pytest.raises((ValueError, TypeError), match=message):
        jb.fit(**given | options)


def test_a_fit_reads_what_its_functions_close_over_now():
    def family(logit):
        return dist.Bernoulli(logits=logit)

    def nll(logit):
        return 1e4 * ((logit - goal) ** 2).sum()

    for goal in (np.ones(2), -np.ones(2)):
        found = jb.fit(family, 0.0, COINS, key=KEY, nll=nll)
        assert float(found.params) == pytest.approx(goal[0], abs=1e-3)


def test_integers_in_a_named_tuple_are_trained():
    class Start(NamedTuple):
        mean: float
        size: int
        index: np.ndarray

    assert split_parameters({"model": Start(2, 3, np.arange(2))})[0] == [2.0]


def test_a_target_that_is_the_source_gives_no_guarantee():
    assert jb.fit(dist.BernoulliLogits, 0.0, COINS, COINS, key=KEY).decomposition.trained_on


def test_fit_risk_keeps_the_order_of_columns_and_says_when_it_stops_short():
    x = np.random.default_rng(0).normal(size=(400, 2))
    rows = {"signal": x[:, 0], "noise": x[:, 1], "y": x[:, 0] > 0}

    def loss(slopes, rows):
        assert type(rows) is dict
        *features, y = rows.values()
        return (jax.nn.sigmoid(slopes @ jnp.stack(features)) - y) ** 2

    options = {"ratio_error": 0, "key": KEY, "optimizer": optax.adam(1e-2), "steps": 50}
    found = jb.fit_risk(loss, np.zeros(2), rows, np.ones(400), **options)
    assert found.params[0] > abs(found.params[1])
    assert found.status == jb.Status.NOT_CONVERGED
