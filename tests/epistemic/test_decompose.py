"""Every term against SciPy, and its gradient against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxbound as jb

WEIGHTS = np.array([0.5, 0.0, 0.2, 0.3])
SOURCE = np.array([-0.6, 3.0, 0.1, 0.5]), np.array([0.8, 1.0, 1.1, 0.7])
TARGET = np.array([0.9, -2.0, 0.2, 1.4]), np.array([1.2, 0.5, 0.6, 0.9])
LINE = np.linspace(-30, 30, 60_001)
PLANE = np.stack(np.meshgrid(*[np.linspace(-9, 9, 301)] * 2), -1).reshape(-1, 2)
X, LEVELS, AXIS = np.array([-1.0, 0.3, 2.0]), np.array([-1.0, 0.0, 0.5, 2.0]), np.array([1, -0.5])


class Scalar:
    """`make` gives a numpyro distribution, and `masses` the same one on a grid, by SciPy."""

    tolerance, key = 1e-4, None

    def make(self, loc, scale):
        return dist.Normal(loc, scale)

    def masses(self, loc, scale):
        return stats.norm.pdf(LINE, loc, scale) * (LINE[1] - LINE[0])

    def tasks(self, locs, scales):
        return self.make(locs, scales)

    def task_masses(self, locs, scales):
        return np.stack(list(map(self.masses, locs, scales)))


class Categorical(Scalar):
    def make(self, loc, scale):
        return dist.Categorical(logits=loc[..., None] * LEVELS - scale[..., None] * LEVELS**2)

    def masses(self, loc, scale):
        return special.softmax(loc * LEVELS - scale * LEVELS**2)


class Covariates(Scalar):
    def make(self, loc, scale):
        return dist.Normal(loc[..., None] * X, scale[..., None])

    def masses(self, loc, scale):
        return np.concatenate([Scalar.masses(self, loc * x, scale) for x in X]) / len(X)


class Multivariate(Scalar):
    tolerance, key = 5e-3, np.array([0, 1], np.uint32)

    def make(self, loc, scale):
        return dist.Normal(loc[..., None] * AXIS, scale[..., None]).to_event(1)

    def masses(self, loc, scale):
        return stats.norm.pdf(PLANE, loc * AXIS, scale).prod(1) * 0.06**2


class MixedList(Scalar):
    def tasks(self, locs, scales):
        return [(dist.Normal, dist.Logistic)[i % 2](locs[i], scales[i]) for i in range(4)]

    def task_masses(self, locs, scales):
        pdfs = [(stats.norm, stats.logistic)[i % 2].pdf(LINE, locs[i], scales[i]) for i in range(4)]
        return np.stack(pdfs) * (LINE[1] - LINE[0])


def terms(case, theta):
    """theta moves the predictor's location and scale, the target tasks, and a source weight."""
    source = jb.Tasks(case.tasks(*SOURCE), WEIGHTS + theta[3] * np.eye(4)[0])
    target = jb.Tasks(case.tasks(TARGET[0] + theta[2], TARGET[1]), WEIGHTS)
    best = case.make(np.array(-0.1), np.array(0.9))
    d = jb.decompose(case.make(theta[0], theta[1]), source, target, best=best, key=case.key)
    scalars = [d.bias, d.convergence, d.shift, d.learner_shift, d.dispersion]
    return jnp.concatenate([jnp.stack(scalars), d.errors, d.deviations]), d.status


def reference(case, theta):
    def tv(p, q):
        return np.abs(p - q).sum(-1) / 2

    weights = WEIGHTS + theta[3] * np.eye(4)[0]
    source = weights @ case.task_masses(*SOURCE) / weights.sum()
    tasks = case.task_masses(TARGET[0] + theta[2], TARGET[1])
    p, best, target = case.masses(*theta[:2]), case.masses(-0.1, 0.9), WEIGHTS @ tasks
    bias, spread = tv(best, source), tv(target, tasks)
    scalars = [bias, tv(p, best), tv(source, target), tv(best, target) - bias, WEIGHTS @ spread**2]
    return np.concatenate([scalars, tv(p, tasks), spread])


THETAS = np.array([[0.3, 1.3, 0.0, 0.0], [-0.8, 0.7, 0.4, 0.5]])


@pytest.mark.parametrize("case", [Scalar(), MixedList()], ids=lambda case: type(case).__name__)
def test_eagerly(case):
    values, status = terms(case, THETAS[0])
    assert status == 0
    np.testing.assert_allclose(values, reference(case, THETAS[0]), atol=case.tolerance)


@pytest.mark.parametrize(
    "case", [Categorical(), Covariates(), Multivariate()], ids=lambda case: type(case).__name__
)
def test_under_jit_vmap_and_grad(case):
    mix = np.random.default_rng(0).normal(size=13) / 3

    def loss(theta):
        values, status = terms(case, theta)
        return mix @ values, (values, status)

    slopes, (values, status) = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(THETAS)
    assert not status.any()
    for theta, value, slope in zip(THETAS, values, slopes, strict=True):
        np.testing.assert_allclose(value, reference(case, theta), atol=case.tolerance)
        steps = 1e-4 * np.eye(4)
        differences = [reference(case, theta + h) - reference(case, theta - h) for h in steps]
        np.testing.assert_allclose(slope, differences @ mix / 2e-4, atol=case.tolerance + 2e-3)


def test_no_cross_entropy_margin_for_continuous_tasks():
    tasks = jb.Tasks(dist.Normal(*SOURCE), WEIGHTS)
    d = jb.decompose(dist.Normal(*THETAS[0, :2]), tasks, tasks, best=dist.Normal(*THETAS[1, :2]))
    assert jb.loss_margins(d).kl == np.inf
    with pytest.raises(ValueError, match="finitely many outcomes"):
        jb.loss_margins(d, min_probability=0.1)


def normal_tv(m, s, n, t):
    """From the distribution functions at the two points where the densities cross."""
    a, b = 1 / s**2 - 1 / t**2, 2 * (n - m) / t**2
    roots = np.sort(np.roots([a, b, -((n - m) ** 2) / t**2 + 2 * np.log(s / t)]).real)
    return abs(np.diff(stats.norm.cdf(roots, 0, s) - stats.norm.cdf(roots, n - m, t))[0])


@pytest.mark.parametrize("predictor", [(0.0, 1.0), (1000.0, 2e-3), (0.0, 3e3)])
def test_very_different_widths_far_apart(predictor):
    locs, scales = np.float32([[0.5, 1000, -5e3, 1e4], [1e-4, 1e-3, 1e3, 0.3]]).astype(float)
    tasks = jb.Tasks(dist.Normal(locs, scales), WEIGHTS)
    p = dist.Normal(*np.array(predictor))
    d = jb.decompose(p, tasks, tasks, best=p)
    expected = [normal_tv(*predictor, *task) for task in zip(locs, scales, strict=True)]
    np.testing.assert_allclose(d.errors, expected, atol=1e-4)
    np.testing.assert_allclose(d.deviations, 1 - WEIGHTS, atol=1e-3)
    assert d.status == 0


def test_a_margin_with_confidence_has_its_gradient_in_the_weights():
    rng = np.random.default_rng(0)
    probs, weights = rng.dirichlet(np.ones(4), 40), rng.uniform(0.5, 2, 40)

    @jax.jit
    def margin(t):
        source = jb.Tasks(dist.Categorical(probs))
        d = jb.decompose(source.barycenter, source, source.reweighted(1 + t * (weights - 1)))
        return d.margin(0.3, "markov", confidence=0.8)

    difference = float(margin(1.01) - margin(0.99)) / 0.02
    assert jax.grad(margin)(1.0) == pytest.approx(difference, rel=0.01)
