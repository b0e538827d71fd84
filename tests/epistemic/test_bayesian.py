"""Bayesian learners: conjugate regression, numpyro models, samplers and negative transfer."""

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.module import random_nnx_module
from numpyro.infer.autoguide import AutoLaplaceApproximation, AutoNormal
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import jaxbound as jb
from tests.epistemic import finite

KEY = jax.random.key(0)


def test_conjugate_update_is_prior_times_likelihood():
    rng = np.random.default_rng(0)
    x, y, loc, v = (
        rng.normal(size=(9, 2)),
        rng.normal(size=9),
        [0.5, -1],
        np.array([[2, 0.5], [0.5, 1]]),
    )
    posterior = jb.NormalInverseGamma(loc, v, 3, 2).update(x, y)
    evidence = stats.multivariate_t(x @ loc, 2 / 3 * (np.eye(9) + x @ v @ x.T), 6)
    for *beta, log_variance in rng.normal(0, 0.5, (3, 3)):
        s2 = np.exp(log_variance)
        expected = stats.invgamma.logpdf(s2, 3, scale=2) + log_variance - evidence.logpdf(y)
        expected += stats.multivariate_normal.logpdf(beta, loc, s2 * v)
        expected += stats.norm.logpdf(y, x @ beta, s2**0.5).sum()
        assert posterior.log_prob(jnp.array([*beta, log_variance])) == pytest.approx(expected, 1e-5)
    earlier = stats.multivariate_t(evidence.loc[:8], evidence.shape[:8, :8], 6)
    predicted = jb.NormalInverseGamma(loc, v, 3, 2).update(x[:8], y[:8]).predictive(x[8])
    expected = evidence.logpdf(y) - earlier.logpdf(y[:8])
    assert predicted.log_prob(y[8]) == pytest.approx(expected, abs=1e-5)


def test_parameter_convergence():
    """When only the means differ, the TV is that of two shifted Student-t distributions."""
    first, second = (jb.NormalInverseGamma([m, 0], 1.0, 20, 10) for m in (0, 1))
    found = jb.parameter_convergence(first, second, key=KEY)
    assert found.status == 0
    assert found.value == pytest.approx(2 * stats.t.cdf(0.5 / 0.5**0.5, 40) - 1, abs=5e-3)
    assert jb.parameter_convergence(first, dist.Delta(jnp.zeros(3), event_dim=1)).value == 1
    with pytest.raises(ValueError, match="to_event"):
        jb.parameter_convergence(dist.Normal(np.zeros(2)), dist.Normal(np.ones(2)))
    with pytest.raises(ValueError, match="positive definite"):
        jb.NormalInverseGamma([0, 0], np.ones((2, 2)) - np.eye(2))
    with pytest.raises(ValueError, match="symmetric"):
        jb.NormalInverseGamma([0, 0], [[1, 0], [0.5, 1]])


@numpyro.handlers.reparam(config={"level": LocScaleReparam(0)})
def hierarchy(group, y=None):
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    with numpyro.plate("groups", 3):
        level = numpyro.sample("level", dist.Normal(mean, 2.0))
    numpyro.sample("y", dist.Normal(level[group], 1.0), obs=y)


def test_predictive_for_a_seen_and_a_new_task():
    ones = np.ones((4000, 1))
    draws = {"mean": ones[:, 0], "level_decentered": ones * [-1, 0, 1], "level": ones * [-1, 1, 3]}
    seen = jb.predictive(hierarchy, draws, site="y", args=(np.array([2, 0]),))
    np.testing.assert_allclose(seen.log_prob(0.0), stats.norm.logpdf(0, [3, -1]), rtol=1e-5)
    new = jb.predictive(hierarchy, draws, site="y", kwargs={"group": 2}, new_task="groups", key=KEY)
    np.testing.assert_allclose([new.mean, new.variance], [1, 5], rtol=0.1)
    for options, message in [
        ({"site": "z"}, "site must be one of"),
        ({"site": "y", "new_task": "groups"}, "key is needed"),
        ({"site": "y", "new_task": "level", "key": KEY}, "level_decentered"),
        ({}, "name its site"),
    ]:
        with pytest.raises(ValueError, match=message):
            jb.predictive(hierarchy, draws, args=(0,), **options)
    with pytest.raises(ValueError, match=r"no values for \['level_decentered'\]"):
        jb.predictive(hierarchy, {"mean": draws["mean"]}, site="y", args=(0,))


def test_a_new_task_redraws_every_level_within_it():
    def model():
        with numpyro.plate("schools", 3):
            school = numpyro.sample("school", dist.Normal(0.0, 3.0))
        with numpyro.plate("classes", 6):
            level = numpyro.sample("level", dist.Normal(school[np.arange(6) // 2], 2.0))
        numpyro.sample("y", dist.Normal(level[0], 1.0))

    draws = {"school": np.full((4000, 3), 4.0), "level": np.full((4000, 6), 4.0)}
    with pytest.raises(ValueError, match=r"\['level'\] depend on those in new_task"):
        jb.predictive(model, draws, site="y", new_task="schools", key=KEY)
    for fresh, moments in [(["schools", "classes"], [0, 14]), ("classes", [4, 5])]:
        new = jb.predictive(model, draws, site="y", new_task=fresh, key=KEY)
        np.testing.assert_allclose([new.mean, new.variance], moments, rtol=0.05, atol=0.2)


def test_a_laplace_guide_keeps_its_spread():
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x, 1.0), obs=y)

    guide, params = AutoLaplaceApproximation(model), {"auto_loc": jnp.ones(1)}
    options = {"guide": guide, "site": "y", "args": (3.0,), "key": KEY, "num_draws": 4000}
    with pytest.raises(ValueError, match="the one that SVI fitted"):
        jb.predictive(model, params, **options)
    numpyro.handlers.seed(guide, 0)(1.0, 2.0)  # The posterior is N(1, 1/2).
    new = jb.predictive(model, params, **options)
    np.testing.assert_allclose([new.mean, new.variance], [3, 5.5], rtol=0.05)


def test_predictive_from_a_guide():
    def model(y=None):
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
        with numpyro.plate("rows", 1 if y is None else len(y)):
            numpyro.sample("y", dist.Normal(mean, scale), obs=y)

    guide = AutoNormal(model)
    svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(0.1), numpyro.infer.Trace_ELBO())
    fitted = svi.run(KEY, 50, np.array([0.0, 3.0, 6.0]), progress_bar=False)
    p, params = jb.predictive(model, fitted, site="y", guide=guide, key=KEY), fitted.params
    np.testing.assert_allclose(p.mean, params["mean_auto_loc"], atol=0.15)
    variance = params["scale"] ** 2 + params["mean_auto_scale"] ** 2
    np.testing.assert_allclose(p.variance, variance, 0.05)
    with pytest.raises(ValueError, match="guide="):
        jb.predictive(model, fitted, site="y")


def test_predictive_from_a_bayesian_flax_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag the newest JAX.
    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))

    def model(x, prior):
        network = random_nnx_module("nn", layer, prior)
        numpyro.sample("y", dist.Normal(network(x)[:, 0], 1.0))

    draws, x = {"nn/kernel": np.full((3, 1, 1), 2.0), "nn/bias": np.ones((3, 1))}, np.eye(2, 1)
    p = jb.predictive(model, draws, site="y", args=(x, dist.Normal()))
    np.testing.assert_allclose(p.mean, [3, 1], rtol=1e-6)
    with pytest.raises(ValueError, match="no values for"):
        jb.predictive(model, draws, site="y", args=(x, {"bias": dist.Normal()}))


def test_tasks_from_a_prior():
    def coin():
        return dist.Bernoulli(numpyro.sample("heads", dist.Uniform()))

    d = jb.decompose(dist.Bernoulli(0.5), jb.Tasks.from_prior(coin, 5000, key=KEY))
    assert d.dispersion == pytest.approx(1 / 12, rel=0.05)
    assert d.margin(0.1) == pytest.approx(0.45, abs=0.02)


def prior_error(loc, scales):
    line = np.linspace(-12, 12, 4001)
    gaps = stats.t.pdf(line, 40, 0, 1.5**0.5) - stats.norm.pdf(line, loc, scales[:, None])
    return np.trapezoid(np.abs(gaps), line).mean() / 2


@pytest.mark.parametrize(("source_sum", "target_sum", "onset"), [(1, 2, -1), (-1, 1, 1), (2, 1, 2)])
def test_the_three_kinds_of_transfer(source_sum, target_sum, onset):
    """The paper's regression at x = (1, 1), with outcomes at their means."""
    rng, prior = np.random.default_rng(0), jb.NormalInverseGamma([0, 0], 1, 20, 10)
    x, scales = rng.uniform(size=(100, 2)), (10 / rng.gamma(20, size=(2, 200))) ** 0.5
    sizes = (0, 1, 100)
    rows = [x * (np.arange(100) < n)[:, None] for n in sizes]
    steps = [prior.update(r, r[:, 0] * source_sum, learn_variance=False) for r in rows]
    steps = [step.predictive([1, 1]) for step in steps]
    source, target = map(jb.Tasks, map(dist.Normal, (source_sum, target_sum), scales))
    curve = jb.transfer_curve(steps, source, target, labels=sizes)
    assert curve.onset == onset and (np.diff(curve.to_source) < 0).all()
    assert ("turns negative" in str(curve)) == (onset > 0)
    assert curve.error[0] == pytest.approx(prior_error(target_sum, scales[1]), abs=1e-4)
    shift = 2 * stats.t.cdf(abs(source_sum - target_sum) / 2**0.5, 40) - 1
    np.testing.assert_allclose(curve.looseness, curve.to_source + shift - curve.error, atol=0.01)
    ax = jb.plot.transfer(curve, ax=matplotlib.figure.Figure().subplots())
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), curve.to_frame().error)


def test_noise_is_not_called_negative_transfer():
    """Target tasks lie on either side of all the predictors, whose true errors are then equal."""

    def found(heads):
        steps = [dist.Bernoulli(p) for p in (0.4, 0.5, 0.6)]
        sides = jb.Tasks(dist.Bernoulli(np.array([0.7]))), jb.Tasks(dist.Bernoulli(heads))
        curve = jb.transfer_curve(steps, *sides)
        return curve.onset >= 0, curve.error[2] > curve.error[0]

    heads = np.random.default_rng(0).choice([0.1, 0.9], (1000, 31))
    flagged, rises = jax.jit(jax.vmap(found))(heads)
    assert flagged.mean() <= 0.05 and rises.mean() > 0.4


def test_one_target_task_is_tested_only_as_a_population():
    steps = [dist.Bernoulli(0.4), dist.Bernoulli(logits=0.0), dist.Bernoulli(0.6)]  # Not all alike.
    source = jb.Tasks(dist.Bernoulli(np.ones(1)))
    for population, words in ((True, "turns negative at 1"), (False, "allows no test")):
        target = jb.Tasks(dist.Bernoulli(np.zeros(1)), population=population)
        curve = jb.transfer_curve(steps, source, target)
        assert words in str(curve)
        np.testing.assert_allclose(curve.error, [0.4, 0.5, 0.6], rtol=1e-6)


def test_expected_convergence_of_normals_is_exact():
    loc, weights = np.array([[0.5, 1.0], [-1.0, 2.0], [0.1, 3.0]]), np.array([0.2, 0.3, 0.5])

    def convergence(centre):
        predictor = jb.Mixture(dist.Normal(loc, 2.0), weights)
        found = jb.expected_convergence(predictor, dist.Normal(centre, 2.0))
        return found.value, found

    slope, found = jax.jit(jax.grad(convergence, has_aux=True))(0.0)
    assert found.method == "exact" and found.stderr == 0
    distances, slopes = 2 * stats.norm.cdf(abs(loc) / 4) - 1, stats.norm.pdf(loc / 4) / 2
    assert found.value == pytest.approx(weights @ distances.mean(1), rel=1e-6)
    assert slope == pytest.approx(-weights @ (np.sign(loc) * slopes).mean(1), rel=1e-5)


def test_expected_convergence_names_a_sum_exact_as_tv_does():
    probs, best = np.array([[0.2, 0.8], [0.9, 0.1]]), dist.Categorical(np.array([0.5, 0.5]))
    found = jb.expected_convergence(jb.Mixture(dist.Categorical(probs)), best)
    assert found.method == "exact" and found.value == pytest.approx(0.35)


def test_everything_lowers_for_a_gpu():
    def everything(probs, loc, key):
        tasks, p = finite.tasks(probs), finite.categorical(probs[0])
        d = jb.decompose(p, tasks, best=p)
        normals = jb.Tasks.from_sampler(
            lambda k: dist.Normal(loc + jax.random.normal(k)), 3, key=key
        )
        learner = jb.NormalInverseGamma(jnp.zeros(3)).update(probs, probs[:, 0])
        return (
            jb.bayesian_transfer(d, jb.expected_convergence(tasks.barycenter, p)).margin(
                0.1, "markov"
            ),
            jb.neighbourhood(d, 0.1, "law").margin(0.3, confidence=0.9),
            jb.loss_margins(d).kl,
            jb.variability(normals),
            jb.diameter(tasks),
            jb.beta(tasks, tasks),
            jb.least_epsilon(tasks, tasks),
            jb.noise_floor(jb.Tasks.from_data([0, 1], [0, 1], bins=[0.5])),
            jb.bootstrap(p, tasks, key=key),
            jb.transfer_curve([p, p], tasks, tasks),
            jb.binned(learner.predictive(probs[0]), [0.0]).logits,
        )

    exported = jax.export.export(jax.jit(everything), platforms=["cuda"])(np.eye(3), 0.0, KEY)
    assert exported.platforms == ("cuda",)


def test_the_learner_keeps_its_density_after_ten_million_rows():
    learner = jb.NormalInverseGamma(np.zeros(1), 1.0, 5e6, 5e6)
    exact = stats.invgamma.logpdf(1, 5e6, scale=5e6) + stats.norm.logpdf(0)
    assert learner.log_prob(np.zeros(2)) == pytest.approx(exact, abs=1e-4)


def test_regression_refuses_columns_with_other_names():
    x, y = pd.DataFrame({"a": [1.0, 0.0], "b": [0.0, 1.0]}), [4.0, 0.0]
    prior = jb.NormalInverseGamma(np.zeros(2))
    posterior = prior.update(x, y)
    with pytest.raises(ValueError, match="must have the columns"):
        posterior.predictive(x.rename(columns={"a": "A"}))
    with pytest.raises(ValueError, match="posterior has the columns"):
        jb.parameter_convergence(posterior, prior.update(x[["b", "a"]], y), key=KEY)
    np.testing.assert_allclose(posterior.predictive(pd.DataFrame(np.eye(2))).loc, [2, 0], atol=1e-6)
    named = jb.NormalInverseGamma(pd.Series({"b": 6.0, "a": 0.0})).update(x, y)
    np.testing.assert_allclose(named.predictive(x).loc, [2, 3], 1e-6)
