"""The problems that the training studies and the tests share."""

import contextlib

import jax
import numpy as np
from scipy.optimize import minimize
from scipy.stats import norm

import jaxbound as jb
from examples.schools import as_tasks, normal

KEY = jax.random.key(0)
START = {"mean": 0.0, "log_scale": 0.0}


@contextlib.contextmanager
def compilations():
    """A list that gains the name of each program that is compiled inside the block."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def far_starts(mean, scale, count=200):
    """Means up to 20 standard deviations away, with scales from 1/20 to 20 times the right one."""
    rng = np.random.default_rng(0)
    means = mean + scale * rng.uniform(-20, 20, count)
    log_scales = np.log(scale) + rng.uniform(-3, 3, count)
    return [dict(zip(START, pair, strict=True)) for pair in zip(means, log_scales, strict=True)]


def split_schools(pupils, seed, shifted):
    """Training pupils, with a share of their schools moved by four deviations, and the rest."""
    order = np.random.default_rng(seed).permutation(np.unique(pupils.School))
    training = order[: len(order) // 2]
    moved = pupils.School.isin(training[: round(shifted * len(training))])
    changed = pupils.assign(MathAch=pupils.MathAch + 4 * pupils.MathAch.std() * moved)
    seen = pupils.School.isin(training)
    return changed[seen], pupils[~seen]


def maximum_likelihood(values):
    return {"mean": np.mean(values), "log_scale": np.log(np.std(values))}


def school_distances(pupils, edges, seed, shifted):
    """TV to the unseen schools' barycenter, after the margin, likelihood and binned likelihood."""
    training, unseen = split_schools(pupils, seed, shifted)
    source, scores = as_tasks(training, edges), training.MathAch
    plain = maximum_likelihood(scores)

    def binned_nll(p):
        masses = np.diff(norm.cdf(edges, p[0], np.exp(p[1])), prepend=0, append=1)
        return -source.counts.sum(0) @ np.log(masses) / len(scores)

    binned = dict(zip(START, minimize(binned_nll, list(plain.values())).x, strict=True))
    fits = jb.fit(normal, START, source, key=KEY).params, plain, binned
    return [jb.decompose(normal(p), as_tasks(unseen, edges)).convergence for p in fits]


def identical_rows(seed, rows, count=2000):
    return np.random.default_rng(seed).normal(size=count * rows)


def identical_tasks(seed, rows, count=2000):
    """Histograms of `rows` draws from N(0, 1) each, in ten bins."""
    values = identical_rows(seed, rows, count)
    return jb.Tasks.from_data(values, np.arange(len(values)) // rows, bins=np.linspace(-2, 2, 9))


def weighted_tasks(seed, noise=0.0, shift=1.5, count=100):
    """Source, tuning and held-out tasks. A task is N(m, 1), with m ~ N(0, 1) or N(shift, 1).

    The weights are the ratio of the densities of m, which is log-normal, times an error whose
    log has standard deviation `noise`.
    """
    rng = np.random.default_rng(seed)

    def tasks(means, rows):
        values, groups = rng.normal(np.repeat(means, rows)), np.repeat(np.arange(count), rows)
        return jb.Tasks.from_data(values, groups, bins=np.linspace(-2, 4, 9))

    means = rng.normal(size=count)
    weights = np.exp(shift * means - shift**2 / 2) * rng.lognormal(-(noise**2) / 2, noise, count)
    source = jb.WeightedSource.of_tasks(tasks(means, rows=5), weights)
    return source, *(tasks(rng.normal(shift, 1, count), rows=100) for _ in range(2))


def margins_at(taus, source, tuning, held_out):
    """For a fit at each τ: the tuning margin, and the held-out margin, 90% error and mean error."""

    def at(tau):
        tasks = source.at(tau)
        found = jb.fit(normal, START, tasks, tuning, key=KEY)
        terms = jb.decompose(normal(found.params), tasks, held_out)
        return found.margin, terms.margin(0.1, "cantelli"), terms.margin(0.1), terms.mean_error

    return np.array([at(tau) for tau in taus])


def grid_of(source, count):
    """Thresholds from the least weight, which weights nothing, to the greatest, which cuts none."""
    return np.geomspace(source.weights.min(), source.weights.max(), count)
