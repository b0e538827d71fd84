"""Much distant data or little near data? A large model or a small one?

These are the opening questions of "Epistemic Errors of Imperfect Multitask Learners When
Distributions Shift". A Bayesian neural network predicts a complication from four measurements.
The tasks are simulated hospitals, so every term of the decomposition can be computed.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, init_to_sample
from numpyro.infer.autoguide import AutoNormal
from scipy.special import expit

import jaxbound as jb

FEATURES, HOSPITALS, MOST_ROWS, SMALL, LARGE = 4, 40, 1500, 1, 12
SHAPES = {"inner": (FEATURES + 1, LARGE), "outer": (LARGE + 1,)}
PATIENTS = np.random.default_rng(0).normal(size=(256, FEATURES))  # Errors are averaged over these.

QUESTIONS = {
    "Much distant data or little near data?": [
        ("distant", 1500, LARGE),
        ("near", 30, LARGE),
        ("near", 500, LARGE),
    ],
    "A large model or a small one?": [
        ("near", 30, SMALL),
        ("near", 30, LARGE),
        ("near", 1500, SMALL),
        ("near", 1500, LARGE),
    ],
}


class Region:
    """Hospitals whose log odds differ by a constant. Distant ones also differ in one effect."""

    def __init__(self, rng, distance):
        self.levels, self.distance = rng.normal(0, 0.2, HOSPITALS), distance
        self.tasks = jb.Tasks(dist.Bernoulli(self.risk(PATIENTS, self.levels[:, None])))

    def risk(self, x, level):
        return expit(level + 2 * x[:, 0] + 2 * abs(x[:, 1]) - 1.6 + self.distance * (x[:, 2] + 1))

    def rows(self, rng):
        x = rng.normal(size=(MOST_ROWS, FEATURES))
        return x, 1.0 * (rng.random(MOST_ROWS) < self.risk(x, rng.choice(self.levels, MOST_ROWS)))


def network(weights, x=PATIENTS):
    """One hidden layer. Units past `width` are off, so one compiled program serves every size."""
    inner, outer = weights["inner"], weights["outer"]
    hidden = jnp.tanh(x @ inner[1:] + inner[0]) * (jnp.arange(LARGE) < weights["width"])
    return dist.Bernoulli(logits=hidden @ outer[1:] * 2 + outer[0])


def model(x, width, y=None, used=True):
    weights = {
        name: numpyro.sample(name, dist.Normal().expand(shape).to_event())
        for name, shape in SHAPES.items()
    }
    with numpyro.plate("patients", len(x)), numpyro.handlers.mask(mask=used):
        numpyro.sample("y", network(weights | {"width": width}, x), obs=y)


@functools.partial(jax.jit, static_argnames="steps")
def learn(key, x, y, rows, width, steps):
    """The posterior predictive at PATIENTS, after the first `rows` rows."""
    fit_key, draw_key = jax.random.split(key)
    guide = AutoNormal(model, init_loc_fn=init_to_sample)
    svi = SVI(model, guide, numpyro.optim.Adam(lambda i: 0.05 * 0.05 ** (i / steps)), Trace_ELBO())
    fitted = svi.run(fit_key, steps, x, width, y, jnp.arange(len(y)) < rows, progress_bar=False)
    options = {"site": "y", "args": (PATIENTS, width), "guide": guide, "num_draws": 300}
    return jb.predictive(model, fitted, key=draw_key, **options)


def best_network(rng, region, width):
    """The network of this width that is closest to the region's average hospital."""
    start = {name: rng.normal(0, 0.3, shape) for name, shape in SHAPES.items()}
    start["width"] = jnp.array(width)
    found = jb.best_approximation(network, start, region.tasks, key=jax.random.key(0), steps=100)
    return network(found.params)


def describe(name, rows, width):
    return f"{rows:,} {name} rows, {width} unit{'s' * (width > 1)}"


def draw(path, results):
    figure, axes = plt.subplots(1, 2, figsize=(12, 3.8), layout="constrained", sharex=True)
    for ax, (question, choices) in zip(axes, QUESTIONS.items(), strict=True):
        names, terms = [describe(*c) for c in choices], np.array([results[c] for c in choices]).T
        labels = ("B, bias", "C, convergence", "D, shift")
        for i, label in enumerate(labels):
            ax.barh(names, terms[i], 0.6, terms[:i].sum(0), label=label)
        ax.plot(terms[3], names, "ko", label="mean error")
        ax.set(title=question, xlabel="total variation")
        ax.invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=120)
    plt.close(figure)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use one data set and fewer steps")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the figure")
    args = parser.parse_args(argv)
    repeats, steps = (1, 300) if args.quick else (5, 1500)
    rng = np.random.default_rng(1)
    regions, target = {"near": Region(rng, 0.0), "distant": Region(rng, 0.7)}, Region(rng, 0.0)
    data = {name: [region.rows(rng) for _ in range(repeats)] for name, region in regions.items()}
    best = functools.cache(lambda name, width: best_network(rng, regions[name], width))

    @functools.cache
    def terms(name, rows, width):
        """B, C, D, the mean error and the 90% margin, averaged over the data sets."""
        found = []
        for seed, (x, y) in enumerate(data[name]):
            predictor = learn(jax.random.key(seed), x, y, rows, width, steps)
            d = jb.decompose(predictor, regions[name].tasks, target.tasks, best=best(name, width))
            found.append([d.bias, d.convergence, d.shift, d.mean_error, d.margin(0.1)])
        return np.mean(found, 0)

    results = {}
    for question, choices in QUESTIONS.items():
        print(f"\n{question:40}{'B':7}{'C':7}{'D':7}{'error':7}90% margin")
        for choice in choices:
            results[choice] = terms(*choice)
            cells = "".join(f"{value:<7.3f}" for value in results[choice])
            print(f"  {describe(*choice):38}{cells}", flush=True)

    print("\nBy the mean error on new near hospitals:")
    (distant, few, more), sizes = QUESTIONS.values()
    for pair in ((distant, few), (distant, more), sizes[:2], sizes[2:]):
        better, worse = sorted(pair, key=lambda choice: results[choice][3])
        verb = "beats" if results[worse][3] > 1.05 * results[better][3] else "ties with"
        print(f"  [{describe(*better)}] {verb} [{describe(*worse)}]")

    args.out.mkdir(parents=True, exist_ok=True)
    draw(args.out / "transfer.png", results)
    print(f"\nSaved {args.out / 'transfer.png'}")
    return results


if __name__ == "__main__":
    main()
