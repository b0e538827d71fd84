"""Mixtures and divergences, beside numpyro under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbound as jb
from benchmarks.catalogue.cases import (
    KEY,
    POINTS,
    Job,
    case,
    compiled,
    draw_mixture,
    log_mean,
    monte_carlo,
    uniform,
)


def diagonal(loc, scale):
    return dist.Normal(loc, scale).to_event(1)


def log_density(components, x):
    args = jb.Mixture(components), jnp.asarray(x)
    return Job(jb.Mixture.log_prob, args, compiled(log_mean, components, x), 1e-3)


@case("Mixture.log_prob (300 normals, d = 5)", 50, 5000, "points", "numpyro")
def normal_mixture(n):
    components = diagonal(uniform(0, -2, 2, 300, 5), uniform(1, 0.5, 2, 300, 5))
    return log_density(components, uniform(2, -3, 3, n, 5))


@case("Mixture.log_prob (300 gammas)", 50, 5000, "points", "numpyro", costly=True)
def gamma_mixture(n):
    components = dist.Gamma(uniform(0, 1, 9, 300), uniform(1, 0.5, 2, 300))
    return log_density(components, uniform(2, 0.1, 12, n))


@case("Mixture.log_prob (300 negative binomials)", 50, 5000, "points", "numpyro", costly=True)
def count_mixture(n):
    components = dist.NegativeBinomial2(uniform(0, 5, 60, 300), uniform(1, 1, 9, 300))
    return log_density(components, np.floor(uniform(2, 0, 13, n) ** 2))


@case("Mixture.log_prob (300 normals for each row)", 20, 1000, "rows", "numpyro", costly=True)
def row_mixtures(n):
    def plain(components, x):
        return jax.nn.logsumexp(components.log_prob(x), 0) - np.log(300)

    components = dist.Normal(uniform(0, -2, 2, 300, n), uniform(1, 0.5, 2, 300, 1))
    x = jnp.asarray(uniform(2, -3, 3, n))
    return Job(jb.Mixture.log_prob, (jb.Mixture(components), x), compiled(plain, components, x))


@case("Mixture.sample", 1000, 50_000, "draws", "numpyro", ("eager", "jit"), costly=True)
def mixture_draws(n):
    params, weights = (uniform(0, -2, 2, 300), uniform(1, 0.5, 2, 300)), uniform(2, 0, 1, 300)

    def plain(key, weights, loc, scale):
        pick_key, draw_key = jax.random.split(key)
        chosen = jax.random.choice(pick_key, len(loc), (n,), p=weights / weights.sum())
        return dist.Laplace(loc[chosen], scale[chosen]).sample(draw_key).mean()

    args = jb.Mixture(dist.Laplace(*params), weights), KEY
    baseline = compiled(plain, KEY, weights, *params)
    return Job(lambda p, key: p.sample(key, (n,)).mean(), args, baseline, 12 / n**0.5)


@case("predictive (then 200 log densities)", 40, 2000, "draws", "numpyro", costly=True)
def predictive(n):
    def likelihood(draw):
        return dist.Laplace(draw["loc"], draw["scale"])

    args = {"loc": uniform(0, -1, 1, n), "scale": uniform(1, 1, 2, n)}, uniform(2, -4, 4, 200)
    baseline = compiled(lambda draws, x: log_mean(likelihood(draws), x), *args)
    return Job(lambda draws, x: jb.predictive(likelihood, draws).log_prob(x), args, baseline, 1e-3)


def two_mixtures(divergence, term, family, *shape):
    sides = [(uniform(i, i / 2 - 1, 1, *shape), uniform(i + 2, 0.8, 1.3, *shape)) for i in range(2)]

    def terms(key, p, q):
        x = draw_mixture(key, family, *p)
        return term(log_mean(family(*q), x) - log_mean(family(*p), x))

    args = *(jb.Mixture(family(*side)) for side in sides), KEY
    return Job(lambda p, q, key: divergence(p, q, key=key), args, monte_carlo(terms, *sides))


@case("tv (logistic mixtures)", 3, 100, "components", "Monte Carlo", costly=True)
def tv(n):
    return two_mixtures(jb.tv, lambda r: jax.nn.relu(-jnp.expm1(r)), dist.Logistic, n)


@case("kl (normal mixtures, d = 5)", 3, 100, "components", "Monte Carlo", costly=True)
def kl(n):
    return two_mixtures(jb.kl, jnp.negative, diagonal, n, 5)


@case("kl (normals, closed form)", 10, 10_000, "pairs", "numpyro")
def closed_form(n):
    p, q = (dist.Normal(uniform(i, -1, 1, n), uniform(i + 2, 0.5, 2, n)) for i in range(2))
    return Job(jb.kl, (p, q), compiled(lambda p, q: dist.kl_divergence(p, q), p, q))


@case("kl (betas, closed form)", 10, 10_000, "pairs", "numpyro")
def betas(n):
    p, q = (dist.Beta(uniform(i, 0.3, 20, n), uniform(i + 2, 0.3, 20, n)) for i in range(2))
    return Job(jb.kl, (p, q), compiled(lambda p, q: dist.kl_divergence(p, q), p, q))


@case("kl (Bernoulli, closed form)", 10, 10_000, "pairs", "the formula under jit")
def coins(n):
    def plain(p, q):
        ends = jax.nn.softplus(q.logits) - jax.nn.softplus(p.logits)
        return ends + p.probs * (p.logits - q.logits)

    p, q = (dist.BernoulliLogits(uniform(i, -4, 4, n)) for i in range(2))
    return Job(jb.kl, (p, q), compiled(plain, p, q))


@case("hellinger, squared_hellinger (Gumbel, normal)", 1, 50, "pairs", "Monte Carlo", costly=True)
def hellinger(n):
    def terms(key, p, q):
        x = p.sample(key, (POINTS,))
        return 1 - jnp.exp((q.log_prob(x) - p.log_prob(x)) / 2)

    # The two functions are one program, up to a square root.
    pair = dist.Gumbel(uniform(0, -1, 0, n), 1.5), dist.Normal(uniform(1, 0, 1, n), 1.0)
    return Job(lambda p, q: jb.hellinger(p, q).value ** 2, pair, monte_carlo(terms, *pair))


@case("entropy (Poisson)", 1, 50, "laws", "SciPy", costly=True)
def entropy(n):
    from scipy.special import entr
    from scipy.stats import poisson

    rates = uniform(0, 1, 60, n)
    counts = np.arange(128)[:, None]
    return Job(jb.entropy, (dist.Poisson(rates),), lambda: entr(poisson.pmf(counts, rates)).sum(0))


@case("cross_entropy (20 categories)", 10, 2000, "pairs", "numpyro", costly=True)
def cross_entropy(n):
    p, q = (dist.CategoricalLogits(uniform(i, -2, 2, n, 20)) for i in range(2))
    baseline = compiled(lambda p, q: -(p.probs * jax.nn.log_softmax(q.logits)).sum(-1), p, q)
    return Job(jb.cross_entropy, (p, q), baseline)


class Waiting(dist.Exponential):
    """A class of our own, so that its rule changes no other case."""


@case("register_closed_form (then kl)", 10, 10_000, "pairs", "the rule under jit", costly=True)
def registered(n):
    @jb.register_closed_form("kl", Waiting, Waiting)
    def rule(p, q):
        return jnp.log(p.rate / q.rate) + q.rate / p.rate - 1

    pair = tuple(Waiting(uniform(i, 0.5, 2, n)) for i in range(2))
    return Job(jb.kl, pair, compiled(rule, *pair))


@case("pinsker, bretagnolle_huber, reverse_pinsker, hellinger_bounds", 10, 10**4, "values", "NumPy")
def inequalities(n):
    def ours(x):
        bounds = jb.pinsker(x), jb.bretagnolle_huber(x), jb.reverse_pinsker(x, 0.1)
        return *bounds, jb.hellinger_bounds(x)

    def plain():
        bounds = np.sqrt(x / 2), np.sqrt(-np.expm1(-x)), np.log1p(2 * x**2 / 0.1)
        return *bounds, x, np.sqrt(x * (2 - x))

    x = uniform(0, 0, 1, n)
    return Job(ours, (x,), plain)
