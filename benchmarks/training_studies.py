"""When training on a bound helps, and when it does not. Cells are means ± standard errors."""

import argparse

import jax
import numpy as np
import numpyro.distributions as dist
import optax
from sklearn.linear_model import LogisticRegression

import jaxbound as jb
from benchmarks import training_cases as cases
from benchmarks.timing import header, row
from benchmarks.training_cases import KEY, START
from examples import joint_threshold, schools
from examples.schools import normal

SEEDS = range(20)


def cells(values):
    """The mean and standard error of each column."""
    values = np.asarray(values, float)
    errors = values.std(0, ddof=1) / len(values) ** 0.5
    return [f"{m:.4f} ± {e:.4f}" for m, e in zip(values.mean(0), errors, strict=True)]


def starts():
    public, _, edges = schools.load()
    problems = {
        "schools": (schools.as_tasks(public, edges), public.MathAch.mean(), public.MathAch.std()),
        "normal tasks": (jb.Tasks(dist.Normal(np.array([2.0, 3.0, 4.0]), 1.0)), 3.0, 1.3),
    }
    adam = optax.adam(0.05)
    ways = {
        "default": {},
        "Adam": {"optimizer": adam},
        "Adam, no warm start": {"optimizer": adam, "warm_start": False},
    }
    header("Successes from 200 far starts", "tasks", "fit", "successes", "failures flagged")
    for name, (tasks, mean, scale) in problems.items():
        near = {"mean": mean, "log_scale": np.log(scale)}
        least = jb.fit(normal, near, tasks, key=KEY).decomposition.convergence
        for way, options in ways.items():
            found = [
                jb.fit(normal, start, tasks, key=KEY, **options)
                for start in cases.far_starts(mean, scale)
            ]
            failed = [f for f in found if not f.decomposition.convergence < least + 0.01]
            flagged = sum(bool(f.status) for f in failed)
            row(name, way, len(found) - len(failed), f"{flagged} of {len(failed)}")


def outliers():
    public, _, edges = schools.load()
    columns = "shifted", "margin", "likelihood", "binned likelihood", "reduction"
    header("TV to the unseen public schools' barycenter, over 20 half-splits", *columns)
    for shifted in (0.0, 0.1):
        found = np.array([cases.school_distances(public, edges, s, shifted) for s in SEEDS])
        row(f"{shifted:.0%}", *cells(found), f"{1 - found[:, 0].mean() / found[:, 1].mean():.0%}")


def few_rows():
    columns = "rows a task", "default", "cvar", "likelihood", "cvar flagged"
    header("TV to the truth, from 2,000 identical tasks, over 20 seeds", *columns)
    for rows in (1, 5):
        distances, flagged = [], 0
        for seed in SEEDS:
            tasks = cases.identical_tasks(seed, rows)
            fits = [jb.fit(normal, START, tasks, key=KEY, method=m) for m in ("cantelli", "cvar")]
            flagged += bool(fits[1].status & jb.Status.NEAR_NOISE_FLOOR)
            plain = cases.maximum_likelihood(cases.identical_rows(seed, rows))
            rivals = [*(f.params for f in fits), plain]
            distances.append([jb.tv(normal(p), normal(START)).value for p in rivals])
        row(rows, *cells(distances), flagged)


def truncation():
    names = "selected τ", "no weighting", "no truncation", "no truncation less selected"
    columns = "weights", "threshold", "margin α + B + C + D", "90% margin", "mean error"
    header("On held-out tasks, over 20 seeds", *columns)
    gaps = []
    for label, noise in (("exact", 0.0), ("noisy", 2.0)):
        found = []
        for seed in SEEDS:
            source, *others = cases.weighted_tasks(seed, noise)
            tau = jb.select_truncation(normal, START, source, *others, key=KEY).tau
            margins = cases.margins_at([tau, *cases.grid_of(source, 100)], source, *others)
            gaps.append(margins[0, 0] / margins[1:, 0].min() - 1)
            found.append([*margins[[0, 1, -1], 1:], margins[-1, 1:] - margins[0, 1:]])
        for name, values in zip(names, np.swapaxes(found, 0, 1), strict=True):
            row(label, name, *cells(values))
    print(f"\nThe selected margin is at most {max(gaps):.3%} above the best of 100 thresholds.")


def risk():
    rivals = "unweighted", "untruncated", "untruncated less bound", "weighted ridge log loss"
    header("True target risk, over 20 seeds", "shift", "rows", "loss", "bound", *rivals, "covered")
    for shift, count in ((0.5, 2000), (2.0, 2000), (2.0, 20_000), (1.5, 500)):
        target, risks, covered = joint_threshold.target_points(shift, 100_000), [], 0
        for seed in SEEDS:
            (x, y), weights = joint_threshold.source_rows(seed, shift, count)
            found, params = joint_threshold.train((x, y), weights, jax.random.key(seed))
            seen = np.setdiff1d(np.arange(count), found.held_out)
            ridge = LogisticRegression().fit(x[seen], y[seen], weights[seen])
            fits = [*params.values(), np.append(ridge.intercept_, ridge.coef_)]
            scores = np.array([joint_threshold.true_risks(p, target) for p in fits])
            risks.append(np.insert(scores, 3, scores[2] - scores[0], axis=0))
            covered += bool(found.risk.lower <= scores[0, 0] <= found.risk.upper)
        row(shift, f"{count:,}", "Brier", *cells(np.array(risks)[..., 0]), covered)
        row(shift, f"{count:,}", "0–1", *cells(np.array(risks)[..., 1]), "")


def main(argv=None):
    studies = {f.__name__: f for f in (starts, outliers, few_rows, truncation, risk)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=studies, default=list(studies))
    for name in parser.parse_args(argv).only:
        studies[name]()


if __name__ == "__main__":
    main()
