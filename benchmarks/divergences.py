"""Time to a root-mean-square error of 1e-3, value and gradient, beside plain Monte Carlo.

We take the least budget, of the form 2ⁿ or 3 × 2ⁿ, that meets the error over 32 keys. A peer takes
variance / error² points of the better of two estimators. Its time is that of one chunk, which fits
the cache or fills the GPU, scaled to those points.
Pass words from the cases' names to run only those.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbound as jb
from benchmarks.mixture import torch_modes, torch_tensor
from benchmarks.timing import header, on_gpu, once, race, row

KEY = jax.random.key(0)


class Case(NamedTuple):
    """`sides` holds (loc, scale) for p and q, and the logits too for a mixture."""

    divergence: str
    family: str
    sides: tuple
    event_dims: int
    method: str = "auto"
    default_budget: bool = False


def mixtures(dims, family="Normal", divergence="tv", scatter=1.0, gap=1.0):
    """At a `scatter` of 1 the components differ by their own width; at 0.2, as a posterior's do.

    `gap` is the distance between the two sides' centres, in widths.
    """
    rng, shape = np.random.default_rng(dims), (256,) if dims == 1 else (256, dims)
    sides = [
        (
            rng.normal(centre, scatter, shape),
            1 + scatter * rng.uniform(-0.5, 0.5, shape),
            rng.normal(0, 0.5, 256),
        )
        for centre in (0, gap * dims**-0.5)
    ]
    return Case(divergence, family, sides, len(shape) - 1)


def normals(dims):
    rng = np.random.default_rng(dims)
    sides = [
        (rng.normal(0, 0.7 / dims**0.5, dims), np.exp(rng.normal(0, 0.3 / dims**0.5, dims)))
        for _ in "pq"
    ]
    return Case("tv", "Normal", sides, 1, "qmc")


def student_batch(size):
    rng = np.random.default_rng(size)
    return Case(
        "tv", "StudentT", [(rng.normal(size=size), rng.uniform(0.5, 2, size)) for _ in "pq"], 0
    )


CASES = {
    "TV, 256 normals, d = 1": mixtures(1),
    "TV, 256 normals, d = 1, default budget": mixtures(1)._replace(default_budget=True),
    "TV, 256 normals, d = 1, near pair": mixtures(1, gap=0.3),
    "TV, 256 close normals, d = 8": mixtures(8, scatter=0.2),
    "TV, 256 close normals, d = 8, near pair": mixtures(8, scatter=0.2, gap=0.3),
    "TV, 256 half-scattered normals, d = 8": mixtures(8, scatter=0.5),
    "TV, 256 scattered normals, d = 8": mixtures(8),
    "TV, single normals, d = 16": normals(16),
    "TV, single normals, d = 64": normals(64),
    "KL, 256 close normals, d = 8": mixtures(8, divergence="kl", scatter=0.2),
    "TV, 256 Student-t, d = 1": mixtures(1, "StudentT"),
    "TV, Student-t pair": Case("tv", "StudentT", [(0.0, 1.0), (0.8, 1.4)], 0),
    "TV, Poisson pair": Case("tv", "Poisson", [(30.0, 1.0), (35.0, 1.0)], 0),
    "TV, batch of 1,000 Student-t pairs": student_batch(1000),
}


def member(library, case, loc, scale, **options):
    args = {"Normal": (loc, scale), "StudentT": (5.0, loc, scale), "Poisson": (loc,)}[case.family]
    d = getattr(library, case.family)(*args, **options)
    return library.Independent(d, case.event_dims, **options) if case.event_dims else d


def ours(case, budget):
    def build(loc, scale, logits=None):
        d = member(dist, case, loc, scale)
        return d if logits is None else jb.Mixture(d, jax.nn.softmax(logits))

    def value(sides, key):
        p, q = (build(*side) for side in sides)
        out = getattr(jb, case.divergence)(p, q, key=key, num_samples=budget, method=case.method)
        return out.value.sum(), out.value

    return jax.jit(jax.value_and_grad(value, has_aux=True))


def terms(xp, case, both, a, b, fixed):
    """Points come from p, or half from each if `both`. Their weights are held fixed."""
    log_mean = fixed(xp.logaddexp(a, b) - np.log(2) if both else a)
    p, q = xp.exp(a - log_mean), xp.exp(b - log_mean)
    if case.divergence == "kl":
        return p * (a - b) - p + q if both else p * (a - b)
    return abs(p - q) / 2 if both else (p - q).clip(0)


def jax_terms(library, case, both, count, sides, key):
    """Plain Monte Carlo on a JAX library. A mixture draws its component first."""

    def draw(side, key):
        loc, scale, *logits = jax.lax.stop_gradient(side)
        pick_key, key = jax.random.split(key)
        shape = (count // (1 + both),)
        if logits:
            chosen = jax.random.choice(pick_key, len(loc), shape, p=jax.nn.softmax(logits[0]))
            loc, scale, shape = loc[chosen], scale[chosen], ()
        d = member(library, case, loc, scale)
        return d.sample(key, shape) if library is dist else d.sample(seed=key, sample_shape=shape)

    def log_prob(x, loc, scale, logits=None):
        d = member(library, case, loc, scale)
        if logits is None:
            return d.log_prob(x)
        return jax.nn.logsumexp(d.log_prob(x[:, None]) + jax.nn.log_softmax(logits), 1)

    x = jnp.concatenate(list(map(draw, sides[: 1 + both], jax.random.split(key))))
    return terms(jnp, case, both, *(log_prob(x, *side) for side in sides), jax.lax.stop_gradient)


def jax_step(library, case, both, count, sides):
    step = jax.value_and_grad(
        lambda s, k: jax_terms(library, case, both, count, s, k).mean(0).sum()
    )
    step = jax.jit(step)
    return lambda: step(sides, KEY)


def torch_step(case, both, count, sides, mode):
    import torch
    import torch.distributions as td

    sides = [[torch_tensor(a, requires_grad=True) for a in side] for side in sides]

    def draw(loc, scale, logits=None):
        shape = (count // (1 + both),)
        if logits is not None:
            chosen = torch.multinomial(logits.softmax(0), shape[0], replacement=True)
            loc, scale, shape = loc[chosen], scale[chosen], ()
        return member(td, case, loc, scale, validate_args=False).sample(shape)

    def log_prob(x, loc, scale, logits=None):
        d = member(td, case, loc, scale, validate_args=False)
        if logits is None:
            return d.log_prob(x)
        return (d.log_prob(x[:, None]) + logits.log_softmax(0)).logsumexp(1)

    @torch.compile(dynamic=False, mode=mode)
    def loss(x):
        logs = [log_prob(x, *side) for side in sides]
        return terms(torch, case, both, *logs, torch.Tensor.detach).mean(0).sum()

    def step():
        with torch.no_grad():
            x = torch.cat([draw(*side) for side in sides[: 1 + both]])
        value = loss(x)
        gradient = torch.autograd.grad(value, [a for s in sides for a in s], allow_unused=True)
        return value.item(), gradient

    return step


def least_budget(case, sides, goal):
    """Our least budget, its compiled step, and the variance of each plain estimator."""
    plain = jax.jit(jax_terms, static_argnums=(0, 1, 2, 3))
    bare = case._replace(sides=())
    size = 2**14 if np.size(sides[0][0]) != 1000 else 2**10
    one, two = (np.asarray(plain(dist, bare, both, size, sides, KEY)) for both in (False, True))
    variances = [one.var(0).mean(), two.reshape(2, size // 2, -1).var(1).mean()]
    most = 2**21 if goal >= 1e-3 else 2**26
    truth = np.asarray(ours(case, most if case.event_dims else None)(sides, KEY)[0][1])
    assert np.abs(truth - two.mean(0)).mean() < 5 * (variances[1] / size) ** 0.5
    if case.default_budget:
        return None, ours(case, None), variances
    floor = 256 if case.event_dims else 64
    for budget in (m * 2**n for n in range(5, 25) for m in (2, 3)):
        if budget >= floor:
            step = ours(case, budget)
            values = np.array([step(sides, jax.random.key(i + 1))[0][1] for i in range(32)])
            error = np.sqrt(np.mean((values - truth) ** 2))
            if error <= goal:
                return budget, step, variances
            floor = budget * error / goal  # No smaller budget is worth compiling.


def compare(name, case, goal, batch):
    import distrax
    import torch
    from tensorflow_probability.substrates.jax import distributions as tfd

    sides = jax.tree.map(jnp.float32, case.sides)
    budget, step, variances = least_budget(case, sides, goal)
    args = sides, KEY
    if batch > 1:
        copies = jax.tree.map(lambda a: jnp.stack([a] * batch), sides)
        step, args = jax.jit(jax.vmap(step)), (copies, jax.random.split(KEY, batch))
    both = bool(np.argmin(variances))
    points = batch * float(min(variances)) / goal**2
    count = int(np.clip(2 ** (28 if on_gpu() else 21) // sides[0][0].size, 256, points)) // 2 * 2
    calls = {"ours": lambda: step(*args), "numpyro": jax_step(dist, case, both, count, sides)}
    torch.compiler.reset()
    calls |= {mode: torch_step(case, both, count, sides, mode) for mode in torch_modes()}
    calls["tfp"] = jax_step(tfd, case, both, count, sides)
    if hasattr(distrax, case.family):
        calls["distrax"] = jax_step(distrax, case, both, count, sides)
    times = race(calls, seconds=0.2 if on_gpu() else 1.0)
    times["torch"] = min(map(times.pop, torch_modes()))
    mine = 1e3 * times.pop("ours")
    peers = {peer: 1e3 * seconds * points / count for peer, seconds in times.items()}
    cells = [peers.get(peer, "–") for peer in ("numpyro", "torch", "tfp", "distrax")]
    shown = f"{budget:,}" if budget else "–"
    row(name, shown, mine, f"{points:,.0f}", *cells, min(peers.values()) / mine)


def call_overheads():
    header("One scalar pair", "pair", "first call, s", "eager, µs", "jit, µs")
    pairs = {
        "Normal, Normal": (dist.Normal(0.0, 1.0), dist.Normal(1.0, 2.0)),
        "Student-t, Normal": (dist.StudentT(4.0, 0.0, 1.0), dist.Normal(1.0, 2.0)),
        "Gamma, LogNormal": (dist.Gamma(2.0, 1.0), dist.LogNormal(0.0, 1.0)),
        "Uniform, truncated Normal": (dist.Uniform(0.0, 2.0), dist.TruncatedNormal(low=0.5)),
        "Poisson, Binomial": (dist.Poisson(3.0), dist.Binomial(10, 0.3)),
    }
    for name, (p, q) in pairs.items():
        calls = {"eager": lambda p=p, q=q: jb.tv(p, q).value}
        first = once(calls["eager"])
        jitted = jax.jit(lambda p, q: jb.tv(p, q).value)
        calls["jit"] = lambda p=p, q=q, jitted=jitted: jitted(p, q)
        row(name, first, *(1e6 * seconds for seconds in race(calls, seconds=0.3).values()))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--error", type=float, default=1e-3)
    parser.add_argument("--batch", type=int, default=1, help="pairs that one call does, by vmap")
    args = parser.parse_args(argv)
    header(
        f"Time to an error of {args.error:g} with gradient, for a batch of {args.batch}, ms",
        *("case", "our budget", "jaxbound", "their points", "numpyro", "torch.compile"),
        *("TFP", "distrax", "ratio"),
    )
    for name, case in CASES.items():
        if not args.words or any(word in name for word in args.words):
            compare(name, case, args.error, args.batch)
    if not args.words or "calls" in args.words:
        call_overheads()


if __name__ == "__main__":
    main()
