"""A decomposition with its gradient, beside separate plain Monte Carlo estimates on numpyro.

The baseline estimates each distance as E_p (1 - q/p)₊ on its own draws. Its time is extrapolated:
we time one distance of each kind on a few thousand points, measure the variance of 8 of each kind,
and count the points that reach our error. It is never asked for an error below 1e-3.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbound as jb
from benchmarks.timing import header, once, race, row, scratch_mib

DRAWS, POINTS, SUBSET = 1000, 4096, 8
KEY = jax.random.key(0)


def problem(tasks, dims):
    """The locations and scales of the posterior draws, the source tasks and the target tasks."""
    rng, event = np.random.default_rng(0), (dims,) * (dims > 1)

    def normals(count, centre, spread):
        loc = rng.normal(centre, spread, (count, *event)) / dims**0.5
        scale = rng.lognormal(0, 0.2 / dims**0.5, loc.shape)
        return jnp.asarray(loc, jnp.float32), jnp.asarray(scale, jnp.float32)

    return normals(DRAWS, 0.1, 0.3), normals(tasks, 0.0, 0.5), normals(tasks, 0.5, 0.5)


def normal(params):
    return dist.Normal(*params).to_event(params[0].ndim - 1)


def best_of(source):
    return dist.Normal(source[0].mean(0), 1.1).to_event(source[0].ndim - 1)


def ours(draws, source, target, key, num_samples=None):
    """Every term, and the gradient in the draws of a loss that uses C and every error."""

    def loss(draws):
        sides = jb.Tasks(normal(source)), jb.Tasks(normal(target))
        options = {"best": best_of(source), "key": key, "num_samples": num_samples}
        d = jb.decompose(jb.Mixture(normal(draws)), *sides, **options)
        pairs = jnp.stack([d.bias, d.convergence, d.shift, d.learner_shift])
        terms = jnp.concatenate([pairs, d.errors, d.deviations])
        return d.margin(0.1, "cantelli") + d.mean_error, (terms, d.stderr.errors)

    return jax.grad(loss, has_aux=True)(draws)


def log_mixture(params, x):
    """What numpyro's MixtureSameFamily computes, which not every version takes vectors for."""
    logs = normal(params).log_prob(x[:, None])
    return jax.nn.logsumexp(logs, 1) - jnp.log(len(params[0]))


def plain(mixture, task, key):
    """The mean and variance of (1 - mixture/task)₊ on the task's draws."""
    q = dist.Normal(*task).to_event(task[0].ndim)
    x = q.sample(key, (POINTS,))
    values = jnp.maximum(1 - jnp.exp(log_mixture(mixture, x) - q.log_prob(x)), 0)
    return values.mean(), values.var()


def compare(dims):
    draws, source, target = problem(1000, dims)
    run = functools.partial(jax.jit(ours), draws, source, target)
    first = once(lambda: run(KEY))
    terms, stderr = run(KEY)[1]
    if dims == 1:
        error = float(np.sqrt(np.mean(np.square(stderr))))
    else:  # The difference of two independent runs has twice the variance of one.
        error = float(np.sqrt(np.mean((run(jax.random.key(1))[1][0] - terms) ** 2) / 2))

    tasks = [(target[0][i], target[1][i]) for i in range(SUBSET)]
    value, with_gradient = jax.jit(plain), jax.jit(jax.value_and_grad(plain, has_aux=True))
    keys, variances = jax.random.split(KEY, SUBSET), {}
    for name, mixture, found in (("e", draws, terms[4:]), ("T", target, terms[1004:])):
        means, spreads = np.array(
            [value(mixture, *pair) for pair in zip(tasks, keys, strict=True)]
        ).T
        assert (abs(means - found[:SUBSET]) < 5 * np.sqrt(spreads / POINTS + error**2)).all()
        variances[name] = spreads.mean()
    times = race(
        {
            "ours": lambda: run(KEY),
            "eager": lambda: ours(draws, source, target, KEY),
            "e": lambda: with_gradient(draws, tasks[0], KEY),
            "T": lambda: value(target, tasks[0], KEY),
        }
    )
    # The four distances between the predictor, best and the barycenters are left out of its time.
    goal = max(error, 1e-3)
    baseline = sum(1000 * variances[k] / goal**2 / POINTS * times[k] for k in variances)
    ratios = (float(baseline / seconds) for seconds in (times["ours"], first))
    row(dims, f"{error:.1g}", times["ours"], times["eager"], first, float(baseline), *ratios)


def scaling(dims):
    calls, memory = {}, {}
    for tasks in (1000, 10_000):
        args = (*problem(tasks, dims), KEY)
        calls[tasks] = functools.partial(jax.jit(ours), *args)
        memory[tasks] = scratch_mib(ours, *args)
    times = race(calls)
    cells = [(a[1000], a[10_000], a[10_000] / a[1000]) for a in (times, memory)]
    row(dims, *cells[0], *cells[1])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", type=int, nargs="+", default=[1, 8])
    dims = parser.parse_args(argv).dims
    title = "1,000 source tasks, target tasks and posterior draws, with gradient"
    columns = ("jit, s", "eager, s", "first call, s", "plain MC, extrapolated, s")
    header(title, "d", "error", *columns, "ratio", "ratio, first call")
    for d in dims:
        compare(d)
    columns = ("1,000, s", "10,000, s", "ratio", "1,000, MiB", "10,000, MiB", "ratio")
    header("Ten times the source and target tasks", "d", *columns)
    for d in dims:
        scaling(d)


if __name__ == "__main__":
    main()
