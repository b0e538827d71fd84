"""A classifier and its truncation threshold τ train together on the target-risk bound.

The classes meet on a parabola, which a linear classifier cannot follow, so the best line depends on
where the target lies. It lies far out, so the importance weights are heavy-tailed.
"""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

import jaxbound as jb

DIMS = 10  # Only the first two matter.


def positive_rate(x):
    """P(y = 1 | x), in both populations."""
    return expit(4 * (x[:, 1] - 0.5 * x[:, 0] ** 2 + 1))


def source_rows(seed, shift, count):
    """Rows with x ~ N(0, I), and their exact weights toward a target whose x₀ has mean `shift`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, DIMS))
    return (x, rng.random(count) < positive_rate(x)), np.exp(shift * x[:, 0] - shift**2 / 2)


def target_points(shift, count):
    return np.random.default_rng(1000).normal(size=(count, DIMS)) + shift * np.eye(DIMS)[0]


def true_risks(params, x):
    """The Brier score and the error rate on these points, averaged over their labels."""
    rate, said = positive_rate(x), expit(x @ np.asarray(params[1:]) + float(params[0]))
    return np.mean((said - rate) ** 2 + rate * (1 - rate)), np.mean(np.abs((said > 0.5) - rate))


def brier(params, rows):
    x, y = rows
    return (jax.nn.sigmoid(x @ params[1:] + params[0]) - y) ** 2


@jax.jit
@jax.value_and_grad
def weighted_brier(params, rows, weights):
    return (weights * brier(params, rows)).mean()


def train(rows, weights, key):
    """The fit on the bound, and the parameters of it and of two rivals on the same rows."""
    start = np.zeros(DIMS + 1)
    found = jb.fit_risk(brier, start, rows, weights, ratio_error=0, key=key)
    seen = np.setdiff1d(np.arange(len(weights)), found.held_out)
    rows = tuple(column[seen] for column in rows)
    params = {"bound": found.params}
    for name, w in (("unweighted", np.ones(len(seen))), ("untruncated", weights[seen])):
        params[name] = minimize(weighted_brier, start, (rows, w), jac=True, method="BFGS").x
    return found, params


def draw(path, source, target, found, params):
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
    for name, x, colour in (("source", source, "0.7"), ("target", target, "C1")):
        left.scatter(*x[:600, :2].T, s=4, color=colour, alpha=0.6, label=name)
    x = np.linspace(-3, 5, 100)
    left.plot(x, 0.5 * x**2 - 1, "k", label="true boundary")
    for (name, p), style in zip(params.items(), ("C0-", "C3:", "C2--"), strict=True):
        left.plot(x, -(p[0] + p[1] * x) / p[2], style, label=name)
    left.set(xlabel="x₀", ylabel="x₁", ylim=(-5, 4), title="Decision boundaries")
    left.legend(ncols=3, loc="lower center", markerscale=3, fontsize="small")
    steps = int(np.argmin(found.history["bound"])) + 1
    middle.plot(found.history["bound"][:steps])
    middle.set(xlabel="step", ylabel="upper bound", title="The bound on the training rows")
    right.plot(found.history["tau"][:steps])
    right.set(xlabel="step", ylabel="τ", title="The threshold")
    figure.savefig(path, dpi=120)
    plt.close(figure)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="score on fewer points")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the figure")
    args = parser.parse_args(argv)
    rows, weights = source_rows(0, shift=2.0, count=2000)
    target = target_points(shift=2.0, count=2000 if args.quick else 100_000)
    found, params = train(rows, weights, jax.random.key(0))
    print(found)
    print(f"\n{'Trained on':14}{'true Brier score':18}true error rate")
    for name, p in params.items():
        score, error = true_risks(p, target)
        print(f"{name:14}{score:<18.4f}{error:.4f}")

    args.out.mkdir(parents=True, exist_ok=True)
    draw(args.out / "joint_threshold.png", rows[0], target, found, params)
    print(f"\nSaved {args.out / 'joint_threshold.png'}")


if __name__ == "__main__":
    main()
