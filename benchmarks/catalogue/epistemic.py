"""Tasks and their decomposition, beside NumPy on histograms and Monte Carlo on densities."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import special, stats
from scipy.spatial.distance import cdist, pdist

import jaxbound as jb
from benchmarks.catalogue.cases import (
    EDGES,
    HOST,
    KEY,
    NO_GRADIENT,
    POINTS,
    Job,
    bin_masses,
    case,
    compiled,
    distance,
    grouped_rows,
    histograms,
    log_mean,
    monte_carlo,
    uniform,
)

SHARES = bin_masses(0.2, 0.8)
TASKS = (8, 200, "tasks")


def categorical(shares):
    return dist.Categorical(jnp.float32(shares))


@functools.cache
def decomposed(n):
    """A decomposition with `best` and no target, and its errors."""
    tasks, table = histograms(n)
    found = jb.decompose(categorical(SHARES), tasks, best=categorical(table.mean(0)))
    return found, distance(table, SHARES)


def order_statistic(n, delta):
    """The margin of `decomposed(n)`, whose predictor may have seen its tasks."""
    d = decomposed(n)[0]
    gap, deviations = float(d.predictor_to_source), np.asarray(d.deviations)
    rank = int(np.ceil((n + 1) * (1 - delta) - 1e-9)) - 1
    return lambda: gap + np.partition(deviations, rank)[rank] * (n + 1) / (n - 1)


@case("Tasks, Mixture, Tasks.from_mixture", *TASKS, "numpyro's mixture", HOST)
def constructors(n):
    def plain():
        mixing = dist.Categorical(weights / weights.sum())
        return dist.MixtureSameFamily(mixing, components).mixing_distribution.probs

    def ours(components, weights):
        return jb.Tasks.from_mixture(jb.Tasks(components, weights).barycenter).weights

    components, weights = dist.Logistic(uniform(0, -1, 1, n), 1.0), uniform(1, 1, 2, n)
    return Job(ours, (components, weights), plain)


@case("Tasks.from_data (60 rows each)", *TASKS, "pandas", HOST)
def from_data(n):
    def plain():
        task = pd.factorize(groups, sort=True)[0]
        cells = task * 12 + np.searchsorted(EDGES, values, side="right")
        return np.bincount(cells, minlength=12 * n)

    values, groups = grouped_rows(n)
    return Job(lambda *rows: jb.Tasks.from_data(*rows, bins=EDGES).counts, (values, groups), plain)


@case("Tasks.from_rows (60 rows each)", *TASKS, "NumPy by group", HOST)
def from_rows(n):
    def ours(x, y, groups):
        return jb.Tasks.from_rows(x, y, groups, at=x[:20], prior_rows=1e-6).components.loc

    def plain():
        design = np.column_stack([np.ones(len(x)), x])
        members = pd.Series(y).groupby(groups).indices.values()
        return np.array([design[:20] @ np.linalg.lstsq(design[i], y[i])[0] for i in members])

    noise, groups = grouped_rows(n)
    x = uniform(0, -1, 1, len(noise), 3).astype(float)
    y = x.sum(1) + noise
    return Job(ours, (x, y, groups), plain)


@case("Tasks.from_prior, Tasks.from_sampler", *TASKS, "numpyro's Predictive", ("eager", "jit"))
def from_prior(n):
    def task():
        return dist.Logistic(numpyro.sample("loc", dist.Normal(1.0, 0.5)), 1.0)

    def ours(key):
        return jb.Tasks.from_prior(task, n, key=key).barycenter.mean

    plain = numpyro.infer.Predictive(task, num_samples=n, parallel=True)
    return Job(ours, (KEY,), compiled(lambda key: plain(key)["loc"].mean(), KEY), 2 / n**0.5)


def in_bins(n, family, cdf):
    loc, scale = uniform(0, -1, 1, n), uniform(1, 0.5, 2, n)
    return Job(
        lambda p: jb.binned(p, EDGES).logits,
        (family(loc, scale),),
        lambda: np.log(bin_masses(loc[:, None], scale[:, None], cdf)),
    )


@case("binned (logistic, 12 bins)", 1, 200, "laws", "SciPy", costly=True)
def binned_logistic(n):
    return in_bins(n, dist.Logistic, special.expit)


@case("binned (Student-t, 12 bins)", 1, 20, "laws", "SciPy", costly=True)
def binned_student(n):
    return in_bins(n, *(functools.partial(f, 4.5) for f in (dist.StudentT, special.stdtr)))


@case("decompose (histograms)", *TASKS, "NumPy")
def decompose_histograms(n):
    def ours(*args):
        d = jb.decompose(*args)
        return d.convergence, d.shift, d.errors, d.deviations

    def plain():
        a, b = old.mean(0), new.mean(0)
        return distance(SHARES, a), distance(a, b), distance(new, SHARES), distance(new, b)

    (source, old), (target, new) = histograms(n), histograms(n, 0.4)
    return Job(ours, (categorical(SHARES), source, target), plain)


@case("decompose (logistic tasks)", *TASKS, "Monte Carlo", costly=True)
def decompose_densities(n):
    def terms(key, loc, scale):
        first = dist.Logistic(loc[:4, None], scale[:4, None])
        x = first.sample(key, (POINTS,))
        others = log_mean(dist.Logistic(loc, scale), x.ravel()).reshape(x.shape)
        return jax.nn.relu(-jnp.expm1(others - first.log_prob(x)))

    def ours(tasks, predictor):
        d = jb.decompose(predictor, tasks)
        return d.deviations + 0 * d.errors  # The baseline is charged for the deviations only.

    params = uniform(0, -1.5, 1.5, n), uniform(1, 0.5, 1.2, n)
    args = jb.Tasks(dist.Logistic(*params)), dist.Normal(0.2, 1.6)
    return Job(ours, args, monte_carlo(terms, *params))


@case("expected_convergence", 8, 200, "draws", "Monte Carlo", costly=True)
def expected_convergence(n):
    def terms(key, loc, best):
        pick_key, draw_key = jax.random.split(key)
        drawn = dist.Normal(jax.random.choice(pick_key, loc, (POINTS,)), 1.3)
        x = drawn.sample(draw_key)
        return jax.nn.relu(-jnp.expm1(best.log_prob(x) - drawn.log_prob(x)))

    loc, best = uniform(0, -1, 1, n), dist.Normal(0.1, 1.0)
    args = jb.Mixture(dist.Normal(loc, 1.3)), best
    return Job(jb.expected_convergence, args, monte_carlo(terms, loc, best))


@case("parameter_convergence", 2, 4, "parameters", "Monte Carlo", costly=True)
def parameter_convergence(n):
    def terms(key, p, q):
        x = p.sample(key, (POINTS,))
        return jax.nn.relu(-jnp.expm1(q.log_prob(x) - p.log_prob(x)))

    roots = [np.eye(n) + np.tril(uniform(i, -1, 1, n, n)) / n for i in range(2)]
    pair = [dist.MultivariateNormal(jnp.zeros(n), scale_tril=jnp.float32(root)) for root in roots]
    return Job(
        lambda p, q, key: jb.parameter_convergence(p, q, key=key),
        (*pair, KEY),
        monte_carlo(terms, *pair),
    )


@case("NormalInverseGamma (update, d = 6)", 50, 5000, "rows", "NumPy", costly=True)
def regression(n):
    def ours(y, x, prior):
        posterior = prior.update(x, y)
        return posterior.loc, posterior.rate

    def plain():
        loc = np.linalg.solve(np.eye(6) + x.T @ x, x.T @ y)
        return loc, 1 + (((y - x @ loc) ** 2).sum() + loc @ loc) / 2

    x = uniform(0, -1, 1, n, 6).astype(float)
    y = x.sum(1) + uniform(1, -1, 1, n)
    return Job(ours, (y, x, jb.NormalInverseGamma(np.zeros(6))), plain)


@case("Decomposition.margin", *TASKS, "NumPy")
def margin(n):
    return Job(lambda d: d.margin(0.25), decomposed(n)[:1], order_statistic(n, 0.25))


@case("loss_margins", *TASKS, "NumPy", costly=True)
def loss_margins(n):
    def ours(d):
        found = jb.loss_margins(d, 0.25)
        return found.hellinger, found.kl, found.aleatoric

    def plain():
        m = margin()
        return np.sqrt(m), np.log1p(2 * m**2 / SHARES.min()), special.entr(table).sum(1)

    margin, table = order_statistic(n, 0.25), histograms(n)[1]
    return Job(ours, decomposed(n)[:1], plain)


@case("bayesian_transfer, neighbourhood", *TASKS, "NumPy", costly=True)
def neighbourhood(n):
    def ours(d):
        return jb.neighbourhood(jb.bayesian_transfer(d, 0.3), 0.05).margin(0.1)

    d, errors = decomposed(n)
    return Job(ours, (d,), lambda: errors.max() + 0.05)


@case("variability (12 bins)", *TASKS, "NumPy", costly=True)
def variability(n):
    def plain():
        sets = (np.arange(2**11)[:, None] >> np.arange(12) & 1).astype(float)
        return (sets @ np.cov(table.T, ddof=0) * sets).sum(1).max()

    tasks, table = histograms(n)
    return Job(lambda tasks: jb.variability(tasks).lower, (tasks,), plain)


@case("diameter", *TASKS, "SciPy", costly=True)
def diameter(n):
    tasks, table = histograms(n)
    return Job(jb.diameter, (tasks,), lambda: pdist(table, "cityblock").max() / 2)


@case("least_epsilon", *TASKS, "SciPy", costly=True)
def least_epsilon(n):
    (source, old), (target, new) = histograms(n), histograms(n, 0.4)
    return Job(
        jb.least_epsilon, (source, target), lambda: cdist(new, old, "cityblock").min(1).max() / 2
    )


@case("beta, boundedness", *TASKS, "NumPy", costly=True)
def beta(n):
    def plain():
        least = min(weights.min(), 1 - weights.max())
        return (1 - least) / least, table[table > 0].min()

    (tasks, table), weights = histograms(n), np.full(n, 1 / n)
    return Job(lambda t: (jb.beta(t, t), jb.boundedness(t).second_order), (tasks,), plain)


@case("noise_floor", *TASKS, "NumPy", NO_GRADIENT, costly=True)
def noise_floor(n):
    def ours(key, tasks):
        floor = jb.noise_floor(tasks, key=key)
        return floor.dispersion, floor.mean_error, floor.quantile

    def plain():
        centre, repeats = table.mean(0), int(np.clip(2**16 // table.size, 2, 256))
        drawn = np.random.default_rng(0).multinomial(60, centre, (repeats, n)) / 60
        errors, spread = distance(drawn, centre), distance(drawn, drawn.mean(1, keepdims=True))
        return (
            np.mean(spread**2),
            errors.mean(),
            np.quantile(errors, 0.9, 1, method="higher").mean(),
        )

    tasks, table = histograms(n)
    return Job(ours, (KEY, tasks), plain, 0.01)


@case("bootstrap (500 replicates)", *TASKS, "NumPy", NO_GRADIENT, costly=True)
def bootstrap(n):
    def ours(predictor, tasks, key):
        upper = jb.bootstrap(predictor, tasks, key=key).upper
        return upper["convergence"], upper["dispersion"], upper["mean_error"]

    def terms(weights):
        centres = weights @ table
        spread = cdist(centres, table, "cityblock") / 2
        errors = weights @ distance(table, SHARES)
        return np.array([distance(centres, SHARES), (weights * spread**2).sum(1), errors])

    def plain():
        equal = np.full(n, 1 / n)
        estimate = terms(equal[None])
        moves = abs(terms(np.random.default_rng(0).multinomial(n, equal, 500) / n) - estimate)
        return estimate[:, 0] + np.quantile(moves, 0.95, 1)

    tasks, table = histograms(n)
    return Job(ours, (categorical(SHARES), tasks, KEY), plain, 0.05 / n**0.5)


@case("transfer_curve (6 predictors)", *TASKS, "SciPy", costly=True)
def transfer_curve(n):
    def ours(*args):
        curve = jb.transfer_curve(*args)
        return curve.error, curve.to_source, 1.0 * curve.negative

    def plain():
        errors, to_source = cdist(shares, new, "cityblock") / 2, distance(shares, old.mean(0))
        i, j = np.triu_indices(len(shares), 1)
        chance = stats.ttest_rel(errors[j], errors[i], axis=1, alternative="greater").pvalue
        negative = (chance * len(i) <= 0.05) & (to_source[j] < to_source[i])
        return errors.mean(1), to_source, np.bincount(j, negative) > 0

    (source, old), (target, new) = histograms(n), histograms(n, 0.4)
    shares = bin_masses(np.linspace(2, 0, 6)[:, None], 0.7)
    return Job(ours, (list(map(categorical, shares)), source, target), plain)
