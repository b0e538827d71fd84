"""The problems that the training studies and the tests share."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import jaxbound as jb
from examples.schools import normal

KEY = jax.random.key(0)
START = {"mean": 0.0, "log_scale": 0.0}


def far_starts(mean, scale, count=200):
    """Means up to 20 standard deviations away, with scales from 1/20 to 20 times the right one."""
    rng = np.random.default_rng(0)
    means = mean + scale * rng.uniform(-20, 20, count)
    log_scales = np.log(scale) + rng.uniform(-3, 3, count)
    return {"mean": np.float32(means), "log_scale": np.float32(log_scales)}


def split_schools(pupils, seed, shifted):
    """Training pupils, with a share of their schools moved by four deviations, and the rest."""
    order = np.random.default_rng(seed).permutation(np.unique(pupils.School))
    training = order[: len(order) // 2]
    moved = pupils.School.isin(training[: round(shifted * len(training))])
    changed = pupils.assign(MathAch=pupils.MathAch + 4 * pupils.MathAch.std() * moved)
    seen = pupils.School.isin(training)
    return changed[seen], pupils[~seen]


def maximum_likelihood(scores):
    return normal({"mean": scores.mean(), "log_scale": np.log(scores.std(ddof=0))})


def identical_tasks(seed, rows, count=2000):
    """Histograms of `rows` draws from N(0, 1) each, in ten bins."""
    values = np.random.default_rng(seed).normal(size=count * rows)
    return jb.Tasks.from_data(values, np.arange(len(values)) // rows, bins=np.linspace(-2, 2, 9))


def weighted_tasks(seed, shift=1.5, count=100, rows=5):
    """Source, tuning and held-out tasks. A task is N(m, 1), with m ~ N(0, 1) or N(shift, 1).

    The weights are the exact ratio of the densities of m, which is log-normal.
    """
    rng = np.random.default_rng(seed)

    def tasks(means, rows):
        values, groups = rng.normal(np.repeat(means, rows)), np.repeat(np.arange(count), rows)
        return jb.Tasks.from_data(values, groups, bins=np.linspace(-2, 4, 9))

    means = rng.normal(size=count)
    source = jb.WeightedSource.of_tasks(tasks(means, rows), np.exp(shift * means - shift**2 / 2))
    return source, *(tasks(rng.normal(shift, 1, count), 100) for _ in range(2))


@jax.jit
def margins_at(taus, source, tuning, held_out):
    """The tuning margin, the held-out margin and the held-out mean error of a fit at each τ."""

    def at(tau):
        tasks = source.at(tau)
        found = jb.fit(normal, START, tasks, tuning, key=KEY)
        terms = jb.decompose(normal(found.params), tasks, held_out)
        return jnp.stack([found.margin, terms.margin(0.1), terms.mean_error, terms.shift])

    return jax.lax.map(at, taus)


def positive_rate(x):
    """P(y = 1 | x). The boundary is a parabola, so a linear classifier is misspecified."""
    return expit(4 * (x[:, 1] - 0.5 * x[:, 0] ** 2 + 1))


def shifted_rows(seed, shift, count=2000, dims=10):
    """Rows with x ~ N(0, I), and their exact weights toward a target whose x₀ has mean `shift`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, dims))
    return (x, rng.random(count) < positive_rate(x)), np.exp(shift * x[:, 0] - shift**2 / 2)


def brier(params, rows):
    x, y = rows
    return (jax.nn.sigmoid(x @ params[1:] + params[0]) - y) ** 2


def true_risks(params, shift):
    """The Brier score and the error rate on the target, over 100,000 points and both labels."""
    x = np.random.default_rng(1000).normal(size=(100_000, len(params) - 1))
    x[:, 0] += shift
    rate, said = positive_rate(x), expit(x @ np.asarray(params[1:]) + float(params[0]))
    return np.mean((said - rate) ** 2 + rate * (1 - rate)), np.mean(np.abs((said > 0.5) - rate))
