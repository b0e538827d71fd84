"""Gradients through selections and searches, under jit and vmap, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbound as jb
from tests.epistemic import finite

LOGITS, DIRECTION = np.random.default_rng(0).normal(size=(2, 3, 7, 5))


def numbers(theta):
    """theta moves the tasks, their weights, the predictors and the level."""
    logits = LOGITS + theta * DIRECTION
    weights = jnp.exp(logits[2, :, 0] / 2)
    source, target = (
        jb.Tasks(dist.Categorical(logits=a), weights, population=True) for a in logits[:2]
    )
    p, q = (dist.Categorical(logits=a) for a in logits[2, :2])
    d, delta = jb.decompose(p, source), 0.3 + theta / 10
    values = jnp.hstack(
        [
            d.margin(delta),
            d.margin(delta, "cvar"),
            d.tail_probability(0.97 * d.errors.max(), "cvar"),
            jb.least_epsilon(source, target),
            jb.transfer_curve([p, q], source, target).looseness,
        ]
    )
    return values, values


def test_gradients():
    step = 2e-3
    slopes, values = jax.jit(jax.vmap(jax.jacrev(numbers, has_aux=True)))(
        np.array([0, step, -step])
    )
    np.testing.assert_allclose(slopes[0], (values[1] - values[2]) / (2 * step), atol=2e-4)
    assert (abs(slopes[0]) > 5e-3).all()


def test_unlike_predictors_keep_their_order():
    probs = np.random.default_rng(0).dirichlet(np.ones(3), 7)
    steps = [
        dist.Categorical(probs[0]),
        dist.Categorical(logits=np.log(probs[1])),
        dist.Categorical(probs[2]),
    ]
    tasks = finite.tasks(probs[3:])
    expected = finite.tv(probs[:3, None], probs[3:]).mean(1)
    np.testing.assert_allclose(jb.transfer_curve(steps, tasks, tasks).error, expected, atol=1e-6)
