"""Losses and fits, beside SciPy's optimisers and hand-written JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import Trace_ELBO
from scipy.optimize import minimize
from scipy.special import expit, ndtr

import jaxbound as jb
from benchmarks.catalogue import risk
from benchmarks.catalogue.cases import (
    EDGES,
    HOST,
    KEY,
    NO_GRADIENT,
    Job,
    bin_masses,
    cantelli,
    case,
    compiled,
    distance,
    draw_mixture,
    grouped_rows,
    histograms,
    log_mean,
    monte_carlo,
    uniform,
)

TASKS = (8, 200, "tasks")
START = np.float32([0.8, 0.3])


def logistic(params):
    return dist.Logistic(params[0], jnp.exp(params[1]))


def normal(params):
    return dist.Normal(params[0], jnp.exp(params[1]))


def closest(shares, cdf, start=START):
    """The law that is nearest in TV, by the usual method for a loss with kinks."""

    def loss(params):
        return distance(bin_masses(params[0], np.exp(params[1]), cdf), shares)

    return minimize(loss, np.float64(start), method="Nelder-Mead")


@case("margin_loss (histograms)", *TASKS, "NumPy", costly=True)
def margin_loss(n):
    (source, old), (target, new) = histograms(n), histograms(n, 0.4)
    args = dist.Logistic(0.2, 0.8), source, target
    return Job(jb.margin_loss, args, lambda: cantelli(bin_masses(0.2, 0.8), old.mean(0), new))


@case("prepare_margin (each later call)", *TASKS, "Monte Carlo", costly=True)
def prepared(n):
    def terms(key, predictor, loc, scale):
        x = draw_mixture(key, dist.Logistic, loc, scale)
        log_ratio = predictor.log_prob(x) - log_mean(dist.Logistic(loc, scale), x)
        return jax.nn.relu(-jnp.expm1(log_ratio))

    params, predictor = (uniform(0, -1.5, 1.5, n), uniform(1, 0.5, 1.2, n)), dist.Normal(0.6, 1.6)
    margin = jb.prepare_margin(jb.Tasks(dist.Logistic(*params)), key=KEY)
    baseline = monte_carlo(terms, predictor, *params)
    return Job(lambda p, margin: margin(p) - margin.offset, (predictor, margin), baseline)


@case("fit, best_approximation (logistic law, histograms)", *TASKS, "SciPy", costly=True)
def fit(n):
    def ours(tasks, key):
        return jb.best_approximation(logistic, START, tasks, key=key).decomposition.convergence

    tasks, table = histograms(n)
    return Job(ours, (tasks, KEY), lambda: closest(table.mean(0), expit).fun, 1e-3)


@case("MarginELBO (32 draws)", 50, 5000, "rows", "numpyro", costly=True)
def elbo(n):
    def model(y):
        loc = numpyro.sample("loc", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Logistic(loc, 0.8), obs=y)

    def guide(y):
        numpyro.sample("loc", dist.Normal(numpyro.param("centre", 0.0), 1e-3))

    def ours(params, margin, y, key):
        loss = jb.MarginELBO(lambda draw: dist.Logistic(draw["loc"], 0.8), margin, weight=n)
        return loss.loss(key, params, model, guide, y) / n

    def plain(params, offset, shares, y, key):
        loc = params["centre"] + 1e-3 * jax.random.normal(key, (32, 1))
        masses = jnp.diff(dist.Logistic(loc, 0.8).cdf(EDGES).mean(0), prepend=0, append=1)
        evidence = Trace_ELBO().loss(key, params, model, guide, y)
        return evidence / n + offset + abs(masses - shares).sum() / 2

    (tasks, table), params, y = histograms(8), {"centre": jnp.float32(0.3)}, uniform(0, -2, 2, n)
    margin = jb.prepare_margin(tasks)
    baseline = compiled(plain, params, margin.offset, table.mean(0), y, KEY)
    return Job(ours, (params, margin, y, KEY), baseline, 1e-3 + 1 / n)


@case("WeightedSource (of_rows, then at)", *TASKS, "NumPy", HOST)
def weighted_source(n):
    def ours(*rows):
        return jb.WeightedSource.of_rows(*rows, bins=EDGES).at(2.0).components.probs

    def plain():
        task = np.unique(groups, return_inverse=True)[1]
        cells = task * 12 + np.searchsorted(EDGES, values, side="right")
        totals = np.bincount(cells, np.minimum(weights, 2), 12 * n).reshape(n, 12)
        return totals / totals.sum(1, keepdims=True)

    values, groups = grouped_rows(n)
    weights = np.exp(0.4 * values)
    return Job(ours, (values, groups, weights), plain)


@case("select_truncation", 8, 100, "tasks", "SciPy on 32 thresholds", ("eager", "jit"), True)
def select_truncation(n):
    def ours(source, tuning, held_out, key):
        found = jb.select_truncation(normal, START, source, tuning, held_out, key=key)
        return found.tuning_margin

    def plain():
        margins, params = [], START
        for tau in np.geomspace(weights.min(), weights.max(), 32):
            centre = np.average(old, 0, np.minimum(weights, tau))
            params = closest(centre, ndtr, params).x
            margins.append(cantelli(bin_masses(params[0], np.exp(params[1]), ndtr), centre, new))
        return min(margins)

    (tasks, old), (tuning, new) = histograms(n), histograms(n, 0.4)
    weights = np.exp(old @ np.linspace(-5, 5, 12))
    args = jb.WeightedSource.of_tasks(tasks, weights), tuning, histograms(n, 0.41)[0], KEY
    return Job(ours, args, plain, 3e-3)


@case("fit_risk (8 features)", *risk.ROWS, "SciPy", NO_GRADIENT, costly=True)
def fit_risk(n):
    def brier(params, rows):
        return (jax.nn.sigmoid(jnp.dot(rows[0], params, precision="highest")) - rows[1]) ** 2

    def ours(params, rows, weights, key):
        return jb.fit_risk(brier, params, rows, weights, ratio_error=0, key=key).history["bound"][
            -1
        ]

    def bound(params, x, y, weights):
        """The Bernstein bound, and its gradient by hand."""
        tau, p, count, level = np.exp(params[-1]), expit(x @ params[:-1]), len(y), np.log(2 / 0.05)
        kept, cut, losses = np.minimum(weights, tau), weights > tau, (p - y) ** 2
        rest = kept * (1 - losses)
        by_rest = np.sqrt(2 * level / count) * (rest - rest.mean()) / rest.std(ddof=1) / (count - 1)
        by_loss = kept * (1 / count - by_rest)
        by_kept = (losses - (kept.mean() < 1)) / count + by_rest * (1 - losses)
        by_tau = by_kept @ cut + 7 * level / (3 * (count - 1))
        slopes = np.append((by_loss * 2 * (p - y) * p * (1 - p)) @ x, tau * by_tau)
        return risk.bernstein_ends(losses, weights, tau, 0.05)[1], slopes

    def plain():
        seen = np.random.default_rng(0).permutation(n)[: round(0.7 * n)]
        start = np.append(np.zeros(8), np.log(len(seen)) / 3)
        return minimize(bound, start, (x[seen], y[seen], weights[seen]), jac=True).fun

    (x, _, y), weights = risk.tables(n), risk.weighted_rows(n)[1]
    return Job(ours, (np.zeros(8, np.float32), (x, y), weights, KEY), plain, 0.6 / n**0.5)
