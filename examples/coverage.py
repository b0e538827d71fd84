"""How often each margin and each interval holds, and how wide it is, where the truth is known.

Margins: a task on 64 outcomes is (1 ± a h)/64, with h one of the first r non-constant rows of a
Hadamard matrix. So tasks vary in r directions, and a uniform predictor has error a/2. The published
margin shrinks as 1/√r while the errors stay as they are, so it fails.

Intervals: the source is N(0, 1), the target is N(shift, 1), the weights are exact, and the loss is
Bernoulli(sigmoid(x - 1)).
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import scipy.linalg

import jaxbound as jb

OUTCOMES = 64
SIGNS = np.stack([scipy.linalg.hadamard(OUTCOMES)[1:] * sign for sign in (1, -1)], 1)
SIGNS = SIGNS.reshape(-1, OUTCOMES)
LEAST_ERROR, GREATEST_ERROR = 0.1, 0.2  # A task's error is uniform between these.
MARGIN_DELTA, INTERVAL_DELTA = 0.1, 0.05
NO_GUARANTEE = ("published", "normal approximation")


def margins(key, tasks, directions):
    """Each margin from one sample of tasks, and the exact chance that it covers a new task."""
    error_key, sign_key = jax.random.split(key)
    errors = jax.random.uniform(error_key, (tasks, 1), minval=LEAST_ERROR, maxval=GREATEST_ERROR)
    signs = jnp.asarray(SIGNS)[jax.random.randint(sign_key, (tasks,), 0, 2 * directions)]
    target = jb.Tasks(dist.Categorical(probs=(1 + 2 * errors * signs) / OUTCOMES))
    uniform = dist.Categorical(probs=np.full(OUTCOMES, 1 / OUTCOMES))
    d = jb.decompose(uniform, jb.Tasks([uniform], population=True), target)
    found = {
        name: d.margin(MARGIN_DELTA, name) for name in ("quantile", "cvar", "cantelli", "markov")
    }
    found["quantile, 90% confidence"] = d.margin(MARGIN_DELTA, confidence=0.9)

    # The published margin is stated for the whole population, so it is given that: Δ = 0, and
    # V = E[e²]/r, reached on the outcomes where one h is positive.
    mean_square = (GREATEST_ERROR**3 - LEAST_ERROR**3) / (3 * (GREATEST_ERROR - LEAST_ERROR))
    found["published"] = jnp.sqrt(mean_square / directions / MARGIN_DELTA)
    new_error = dist.Uniform(LEAST_ERROR, GREATEST_ERROR)
    return {"coverage": {name: new_error.cdf(m) for name, m in found.items()}, "width": found}


def intervals(key, rows, shift, methods):
    """Whether each interval from one pair of samples covers the target risk, and its width."""
    source_key, target_key, loss_key = jax.random.split(key, 3)
    x = jax.random.normal(source_key, (rows,))
    target_x = shift + jax.random.normal(target_key, (rows,))
    losses = jax.random.bernoulli(loss_key, jax.nn.sigmoid(x - 1))
    nodes, masses = np.polynomial.hermite_e.hermegauss(40)
    truth = (masses * jax.nn.sigmoid(shift + nodes - 1)).sum() / masses.sum()

    weights, target_weights = (jnp.exp(shift * a - shift**2 / 2) for a in (x, target_x))
    loss_model = {
        "source_predictions": jax.nn.sigmoid(0.7 * x - 0.6),
        "target_predictions": jax.nn.sigmoid(0.7 * target_x - 0.6),
        "target_weights": target_weights,
    }
    ends = {}
    for name in methods:
        options = loss_model if name == "augmented betting" else {"method": name}
        risk = jb.target_risk(losses, weights, ratio_error=0, delta=INTERVAL_DELTA, **options)
        ends[name] = risk.lower, risk.upper
    radius = dist.Normal().icdf(1 - INTERVAL_DELTA / 2) * jnp.std(weights * losses) / rows**0.5
    estimate = jb.risk.importance_weighted(losses, weights)
    ends["normal approximation"] = jnp.clip(estimate + radius * np.array([-1, 1]), 0, 1)
    return {
        "coverage": {name: (low <= truth) & (truth <= high) for name, (low, high) in ends.items()},
        "width": {name: high - low for name, (low, high) in ends.items()},
    }


def report(runs, path, *, title, xlabel, width_label, delta, log):
    """Prints the means, and draws coverage above width with a column for each sample size."""
    means = runs.mean("replicate")
    size, axis = means.dims
    names = [name.removeprefix("width.") for name in means if name.startswith("width.")]
    shape = (2, means.sizes[size])
    figure, axes = plt.subplots(
        *shape, figsize=(10, 6), sharex=True, sharey="row", squeeze=False, layout="constrained"
    )
    for row, (measure, label) in zip(
        axes, {"coverage": "Coverage", "width": width_label}.items(), strict=True
    ):
        table = means[[f"{measure}.{name}" for name in names]].to_dataframe()
        print(f"\n{title}: {label.lower()}\n{table.set_axis(names, axis=1).round(3).to_string()}")
        for ax, count in zip(row, means[size].values, strict=True):
            for name, marker in zip(names, "osv^Dx", strict=False):
                style = {"color": "black", "linestyle": "--"} if name in NO_GUARANTEE else {}
                curve = table.loc[count, f"{measure}.{name}"]
                ax.plot(curve, marker=marker, fillstyle="none", label=name, **style)
            if log:
                ax.set_xscale("log", base=2)
                ax.set_xticks(means[axis].values, map(str, means[axis].values))
        row[0].set_ylabel(label)
    for above, below, count in zip(*axes, means[size].values, strict=True):
        above.axhline(1 - delta, color="grey", linestyle=":", label=f"promised: {1 - delta:.0%}")
        above.set_title(f"{count:,} {size}")
        below.set_xlabel(xlabel)
    figure.legend(*above.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=120)
    plt.close(figure)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one size, 50 runs and fewer methods")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the figures")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    sizes, replicates = (1, 50) if args.quick else (2, 1000)

    grid = {"tasks": [12, 100][:sizes], "directions": [1, 2, 4, 8, 16, 32, 63]}
    report(
        jb.sweep(margins, grid, key=jax.random.key(0), replicates=replicates),
        args.out / "coverage_margins.png",
        title="Margins on the error of a new task",
        xlabel="Directions in which tasks vary",
        width_label="Mean margin",
        delta=MARGIN_DELTA,
        log=True,
    )
    methods = ["betting", "augmented betting", "bernstein", "hoeffding"][: sizes**2]
    grid = {"rows": [500, 5000][:sizes], "shift": [0.0, 0.5, 1.0, 1.5, 2.0, 2.5]}
    report(
        jb.sweep(
            functools.partial(intervals, methods=methods),
            grid,
            key=jax.random.key(1),
            replicates=replicates,
        ),
        args.out / "coverage_intervals.png",
        title="Intervals for the target risk",
        xlabel="Shift of the target's mean",
        width_label="Mean width",
        delta=INTERVAL_DELTA,
        log=False,
    )


if __name__ == "__main__":
    main()
