"""Figure 3's simulations per second at an error of 1e-3, beside SciPy and plain Monte Carlo.

A simulation draws the source data and a target task, fits the learner, and finds e, C and D in TV.
The baselines skip D, which is the same in every run, and SciPy's are handed the fitted learner.
"""

import argparse
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import integrate, stats

import jaxbound as jb
from benchmarks.timing import header, race, row
from examples import paper_figures as paper

ERROR = 1e-3
GRID = {"setting": range(3), "n": paper.SIZES}
DF, BARYCENTER_SCALE = 2.0 * paper.SHAPE, (paper.SCALE / paper.SHAPE) ** 0.5


def cells(replicates):
    """The keys, settings and sizes of Figure 3, for a bare vmap."""
    setting, n, _ = (a.ravel() for a in np.meshgrid(*GRID.values(), range(replicates)))
    return jax.random.split(jax.random.key(0), len(n)), jnp.asarray(setting), jnp.asarray(n)


def simulate(key, setting, n):
    return paper.terms(*paper.draw_transfer(key, setting, n), paper.METRICS["tv"])


def parameters(key, setting, n):
    predictor, source_mean, task = paper.draw_transfer(key, setting, n)
    return jnp.stack([predictor.loc, predictor.scale, source_mean, task.loc, task.scale])


def monte_carlo(key, setting, n, points):
    """TV = E_q[(1 − p/q)₊], with draws from q."""
    predictor, source_mean, task = paper.draw_transfer(key, setting, n)
    normal_key, radius_key, angle_key = jax.random.split(jax.random.fold_in(key, 1), 3)
    # Bailey's method, which is many times quicker than JAX's Student-t sampler.
    log_u = jnp.log1p(-jax.random.uniform(radius_key, (points,)))
    angle = 2 * np.pi * jax.random.uniform(angle_key, (points,))
    student = jnp.sqrt(DF * jnp.expm1(-2 / DF * log_u)) * jnp.cos(angle)

    def tv(q, noise):
        x = q.loc + q.scale * noise
        return jnp.maximum(1 - jnp.exp(predictor.log_prob(x) - q.log_prob(x)), 0).mean()

    normal = jax.random.normal(normal_key, (points,))
    return {"e": tv(task, normal), "C": tv(paper.barycenter(source_mean), student)}


def scipy_densities(loc, scale, source_mean, task_loc, task_scale):
    return (
        lambda x: stats.t.pdf(x, DF, loc, scale),
        lambda x: stats.norm.pdf(x, task_loc, task_scale),
        lambda x: stats.t.pdf(x, DF, source_mean, BARYCENTER_SCALE),
    )


def written_densities(loc, scale, source_mean, task_loc, task_scale):
    """The same densities in plain floats, which skips scipy.stats's cost for each call."""
    peak = math.exp(math.lgamma((DF + 1) / 2) - math.lgamma(DF / 2)) / math.sqrt(DF * math.pi)

    def student(loc, scale):
        return lambda x: peak / scale * (1 + ((x - loc) / scale) ** 2 / DF) ** (-(DF + 1) / 2)

    height = 1 / (task_scale * math.sqrt(2 * math.pi))
    return (
        student(loc, scale),
        lambda x: height * math.exp(-(((x - task_loc) / task_scale) ** 2) / 2),
        student(source_mean, BARYCENTER_SCALE),
    )


def quadrature(table, densities, tolerance):
    def tv(p, q):
        found = integrate.quad(
            lambda x: abs(p(x) - q(x)) / 2, -10, 10, epsabs=tolerance, epsrel=0, limit=200
        )
        return found[0]

    found = [(tv(p, task), tv(p, source)) for p, task, source in (densities(*r) for r in table)]
    return dict(zip("eC", np.transpose(found), strict=True))


def speed():
    few = cells(10)
    table = np.asarray(jax.jit(jax.vmap(parameters))(*few)).tolist()
    truth = quadrature(table, written_densities, 1e-9)

    def error(found):
        gaps = [found[name] - truth[name][:: len(table) // len(found[name])] for name in truth]
        return float(np.sqrt(np.mean(np.square(gaps))))

    def sampler(points):
        return jax.jit(jax.vmap(functools.partial(monte_carlo, points=points)))

    points = round(1000 * (error(sampler(1000)(*few)) / ERROR) ** 2)
    baselines = {
        "SciPy quad, scipy.stats densities": lambda: quadrature(
            table[::20], scipy_densities, ERROR
        ),
        "SciPy quad, densities written out": lambda: quadrature(table, written_densities, ERROR),
        f"Monte Carlo under jit(vmap), {points:,} draws": functools.partial(sampler(points), *few),
    }
    found = {name: call() for name, call in baselines.items()}
    errors = {name: error(terms) for name, terms in found.items()}
    errors["jb.sweep"] = error(jax.jit(jax.vmap(simulate))(*few))
    seconds = race({"jb.sweep": functools.partial(swept, simulate), **baselines})
    rates = {"jb.sweep": len(cells(500)[0]) / seconds["jb.sweep"]}
    rates |= {name: len(terms["e"]) / seconds[name] for name, terms in found.items()}
    header("Figure 3 in TV", "Method", "RMS error", "Simulations per second", "jb.sweep's lead")
    for name, rate in rates.items():
        row(name, errors[name], rate, rates["jb.sweep"] / rate)


def swept(fn):
    return jb.sweep(fn, GRID, key=jax.random.key(0), replicates=500, progress=False)


def overhead():
    header("Figure 3 in TV, at 500 runs, in ms", "jit(vmap)", "sweep", "Ratio")
    bare = functools.partial(jax.jit(jax.vmap(simulate)), *cells(500))
    bare, sweep = race({"bare": bare, "sweep": functools.partial(swept, simulate)}).values()
    row(1e3 * bare, 1e3 * sweep, sweep / bare)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "overhead"])
    only = parser.parse_args(argv).only
    for table in (speed, overhead):
        if only in (None, table.__name__):
            table()


if __name__ == "__main__":
    main()
