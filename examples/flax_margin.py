"""A Flax network, regularised by the margin, learns from sites of which a tenth are faulty.

Each task is a site that measures the same curve, with an offset of its own. Faulty sites read far
too high. Maximum likelihood widens to cover them, and the margin pulls the network back.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import optax
from flax import nnx
from tqdm import trange

import jaxbound as jb

SITES, ROWS = 40, 50
GRID = np.linspace(-2, 2, 32)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.out = nnx.Linear(1, 32, rngs=rngs), nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x):
        mean, log_scale = self.out(jnp.tanh(self.hidden(x[:, None]))).T
        return dist.Normal(mean, jnp.exp(log_scale))


def sites(seed, faulty):
    """The rows, and each site's own polynomial regression as a task on the grid."""
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(SITES), ROWS)
    offsets = rng.normal(0, 0.15, SITES) + 3 * (np.arange(SITES) < faulty)
    x = rng.uniform(-2, 2, len(site))
    y = rng.normal(np.sin(1.5 * x) + offsets[site], 0.3)
    powers, at = (a[:, None] ** np.arange(1, 4) for a in (x, GRID))
    return x, y, jb.Tasks.from_rows(powers, y, site, at=at)


@nnx.jit
def step(network, optimizer, x, y, margin, weight, warm):
    def loss(network):
        nll = -network(x).log_prob(y).mean()
        return nll + weight * margin(network(GRID), warm=warm)

    optimizer.update(network, nnx.grad(loss)(network))


def draw(path, x, y, networks, errors):
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    left.scatter(x, y, s=3, color="0.7", label="training rows")
    for weight, colour in ((min(networks), "C3"), (max(networks), "C0")):
        predictor = networks[weight](GRID)
        band = predictor.mean - 2 * predictor.scale, predictor.mean + 2 * predictor.scale
        left.plot(GRID, predictor.mean, colour, label=f"weight {weight}, mean ± 2 sd")
        left.fill_between(GRID, *band, color=colour, alpha=0.15)
    left.set(xlabel="x", ylabel="y", title="The network's predictions")
    left.legend(loc="upper left", markerscale=3)
    bars = right.bar([str(weight) for weight in errors], list(errors.values()))
    right.bar_label(bars, fmt="%.3f")
    right.margins(y=0.1)
    right.set(xlabel="weight of the margin", ylabel="mean error (TV)", title="On new, sound sites")
    figure.savefig(path, dpi=120)
    plt.close(figure)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="take fewer steps and weights")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the figure")
    args = parser.parse_args(argv)
    steps, weights = (200, (0, 10)) if args.quick else (1000, (0, 1, 3, 10, 30))
    x, y, source = sites(0, faulty=SITES // 10)
    target = sites(1, faulty=0)[2]
    margin = jb.prepare_margin(source, key=jax.random.key(0))
    adam = optax.adam(optax.cosine_decay_schedule(0.02, steps))

    networks, errors = {}, {}
    for weight in weights:
        network = networks[weight] = Network(nnx.Rngs(0))
        optimizer = nnx.Optimizer(network, adam, wrt=nnx.Param)
        for i in trange(steps, desc=f"weight {weight:2}"):
            step(network, optimizer, x, y, margin, weight, i < steps // 5)
        terms = jb.decompose(network(GRID), source, target)
        errors[weight] = float(terms.mean_error)
        print(f"New sites: mean error {terms.mean_error:.3f}, 90% margin {terms.margin(0.1):.3f}")

    args.out.mkdir(parents=True, exist_ok=True)
    draw(args.out / "flax_margin.png", x, y, networks, errors)
    print(f"Saved {args.out / 'flax_margin.png'}")


if __name__ == "__main__":
    main()
