"""Figures 1a, 1b and 3a-c of "Epistemic Errors of Imperfect Multitask Learners When Distributions
Shift" (Sloman, Caprio and Kaski), in exact TV and in the paper's Pinsker approximation.

A Bayesian linear regression sees one observation from each of n source tasks. The tasks share their
coefficients and differ in their variance. docs/experiments.md lists the choices that the paper
leaves open.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtri

import jaxbound as jb

SHAPE, SCALE = 20, 10.0  # Of the inverse gamma distribution of the tasks' variances.
SIZES = (0, 1, 2, 5, 10, 20, 50, 100)
EPSILONS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9)
SETTINGS = {  # The source's and the target's coefficients.
    "a": ("Positive transfer", (0, 1), (1, 1)),
    "b": ("Negative transfer", (-1, 0), (1, 0)),
    "c": ("Positive, then negative transfer", (0, 2), (0, 1)),
}
METRICS = {
    "tv": lambda p, q: jb.tv(p, q).value,
    "pinsker": lambda p, q: jb.pinsker(jb.kl(p, q)),
}
TITLES = {"tv": "Exact TV", "pinsker": "Pinsker's √(KL/2), as in the paper"}


def variances(key, shape=()):
    """Inverse gamma draws. A gamma variable with a whole shape is a sum of exponentials."""
    return SCALE / jax.random.exponential(key, (*shape, SHAPE)).sum(-1)


def observe(key, beta, count):
    """The covariates, the outcome and the variance of one row from each of `count` tasks."""
    variance_key, covariate_key, noise_key = jax.random.split(key, 3)
    variance = variances(variance_key, (count,))
    x = jax.random.uniform(covariate_key, (count, 2))
    return x, (x * beta).sum(1) + variance**0.5 * jax.random.normal(noise_key, (count,)), variance


def learn(x, y):
    """The learner's posterior. It knows how the variances vary, so it updates only β."""
    return jb.NormalInverseGamma(np.zeros(2), 1.0, SHAPE, SCALE).update(x, y, learn_variance=False)


def barycenter(mean):
    """The average of N(mean, σ²) over the tasks' variances."""
    return dist.StudentT(2.0 * SHAPE, mean, (SCALE / SHAPE) ** 0.5)


def coefficients(setting):
    """The source's and the target's β, in the setting with this number."""
    return jnp.array([betas for _, *betas in SETTINGS.values()], float)[setting]


def draw_data(key, setting, n):
    """The rows of n source tasks, and the variance of a target task."""
    source_key, target_key = jax.random.split(key)
    x, y, _ = observe(source_key, coefficients(setting)[0], max(SIZES))
    seen = jnp.arange(len(y)) < n  # A row of zeros teaches nothing, so one program serves every n.
    return x * seen[:, None], y * seen, variances(target_key)


def draw_transfer(key, setting, n):
    """The predictor, the source's mean and a target task, all at the covariates (1, 1)."""
    x, y, variance = draw_data(key, setting, n)
    source_mean, target_mean = coefficients(setting).sum(1)
    return learn(x, y).predictive(np.ones(2)), source_mean, dist.Normal(target_mean, variance**0.5)


def terms(predictor, source_mean, task, distance):
    """The error e, the bound's terms C and D, and its looseness. B is zero here."""
    firsts = dist.StudentT(
        2.0 * SHAPE,
        jnp.stack([predictor.loc, source_mean]),
        jnp.stack([predictor.scale, barycenter(source_mean).scale]),
    )
    convergence, shift = distance(firsts, barycenter(jnp.stack([source_mean, task.loc])))
    error = distance(predictor, task)
    return {"e": error, "C": convergence, "D": shift, "looseness": convergence + shift - error}


def transfer(key, setting, n):
    """One run of Figure 3."""
    drawn = draw_transfer(key, setting, n)
    return {name: terms(*drawn, distance) for name, distance in METRICS.items()}


def box_probability(distribution, centre, radius=0.1):
    """The mass of a square in the plane, by a 5 × 5 Gauss-Legendre rule."""
    nodes, weights = (radius * a for a in np.polynomial.legendre.leggauss(5))
    points = centre + np.stack(np.meshgrid(nodes, nodes), -1)
    return (np.outer(weights, weights) * jnp.exp(distribution.log_prob(points))).sum()


def neighbourhood(key, epsilon):
    """One run of Figure 1: the target is within `epsilon` in TV of one of ten source tasks."""
    source_key, task_key, distance_key = jax.random.split(key, 3)
    beta = np.array([0.0, 1.0])
    x, y, variance = observe(source_key, beta, 10)
    posterior = learn(x, y)
    sd = jax.random.choice(task_key, variance) ** 0.5
    signed_distance = epsilon * jax.random.uniform(distance_key, minval=-1, maxval=1)
    task = dist.Normal(beta.sum() + 2 * sd * ndtri((1 + signed_distance) / 2), sd)
    predictor = posterior.predictive(np.ones(2))
    errors = {name: {"e": distance(predictor, task)} for name, distance in METRICS.items()}
    return errors | {"mass": box_probability(posterior.coefficients, beta)}


def run_figure_1(runs):
    return jb.sweep(neighbourhood, {"epsilon": EPSILONS}, key=jax.random.key(1), replicates=runs)


def run_figure_3(runs):
    grid = {"setting": range(len(SETTINGS)), "n": SIZES}
    found = jb.sweep(transfer, grid, key=jax.random.key(3), replicates=runs)
    return found.assign_coords(setting=list(SETTINGS))


def mean_and_stderr(runs):
    return runs.mean("replicate"), runs.std("replicate", ddof=1) / runs.sizes["replicate"] ** 0.5


def trend(x, y, span=2 / 3):
    """LOWESS without its robustness steps: a local line, with tricube weights."""
    at = np.linspace(*np.quantile(x, [0.01, 0.99]), 30)
    gaps = abs(x - at[:, None])
    weights = np.clip(1 - (gaps / np.quantile(gaps, span, axis=1)[:, None]) ** 3, 0, 1) ** 3
    return at, [np.polyfit(x - a, y, 1, w=w**0.5)[1] for a, w in zip(at, weights, strict=True)]


def draw_1a(ax, runs, metric):
    for epsilon, colour in zip(EPSILONS, plt.cm.viridis(np.linspace(0, 0.9, 9)), strict=True):
        mass, error = (runs[name].sel(epsilon=epsilon).values for name in ("mass", f"{metric}.e"))
        ax.plot(mass, error, ".", color=colour, markersize=3, alpha=0.2, markeredgewidth=0)
        ax.plot(*trend(mass, error), color=colour, linewidth=2, label=f"ε = {epsilon}")
    ax.set(xlabel="Posterior mass within 0.1 of the source's β", ylabel="Error e")


def draw_1b(ax, runs, metric):
    errors = runs[f"{metric}.e"]
    for share in (0.9, 0.5):
        band = errors.quantile([(1 - share) / 2, (1 + share) / 2], "replicate")
        label = f"middle {share:.0%} of runs"
        ax.fill_between(EPSILONS, *band, color="C0", alpha=0.6 - share / 2, lw=0, label=label)
    ax.errorbar(EPSILONS, *mean_and_stderr(errors), fmt="k.-", label="mean ± standard error")
    ax.set(xlabel="Neighbourhood size ε", ylabel="Error e")


def draw_3(ax, runs, metric):
    curves = {
        "e": ("error e", "o-"),
        "looseness": ("looseness C + D − e", "s-"),
        "C": ("lack of convergence C", "--"),
        "D": ("shift D", ":"),
    }
    ax.axhline(0, color="grey", linewidth=0.8)
    for name, (label, style) in curves.items():
        summary = mean_and_stderr(runs[f"{metric}.{name}"])
        ax.errorbar(SIZES, *summary, fmt=style, markersize=4, label=label)
    ax.set_xscale("symlog", linthresh=1, linscale=0.4)
    ax.set_xticks(SIZES, map(str, SIZES))
    ax.set(xlabel="Source tasks n", ylabel="Mean ± standard error", xlim=(-0.3, 130))


def save(path, title, draw, runs):
    """One figure, with exact TV beside the approximation."""
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.2), sharey=draw is not draw_1a)
    figure.subplots_adjust(left=0.07, right=0.8, bottom=0.13, top=0.84, wspace=0.15)
    for ax, metric in zip(axes, METRICS, strict=True):
        draw(ax, runs, metric)
        ax.set_title(TITLES[metric], fontsize="medium")
    ax.set_ylabel(None)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=120)
    plt.close(figure)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only Figure 1, with 40 runs")
    parser.add_argument("--runs", type=int, default=500, help="simulations at each point")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the figures")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)

    runs = run_figure_1(40 if args.quick else args.runs)
    print(runs.mean("replicate").to_pandas().round(3))
    save(args.out / "figure_1a.png", "Figure 1a. Convergence of the posterior", draw_1a, runs)
    save(args.out / "figure_1b.png", "Figure 1b. Neighbourhood size", draw_1b, runs)
    if args.quick:
        return
    runs = run_figure_3(args.runs)
    print(runs.mean("replicate").to_dataframe().round(3).to_string())
    for letter, (name, source, target) in SETTINGS.items():
        title = f"Figure 3{letter}. {name}: source β = {source}, target β = {target}"
        save(args.out / f"figure_3{letter}.png", title, draw_3, runs.sel(setting=letter))


if __name__ == "__main__":
    main()
