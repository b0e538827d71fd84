"""The mixture log density with all its gradients, beside numpyro and `torch.compile`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbound as jb
from benchmarks.timing import header, on_gpu, race, row, scratch_mib

SIZES = [(1, 16_384), (8, 8_192), (32, 4_096)]
COMPONENTS = 1_024


def ours(params, x):
    logits, loc, scale = params
    components = dist.Normal(loc, scale).to_event(loc.ndim - 1)
    return jb.Mixture(components, jax.nn.softmax(logits)).log_prob(x).sum()


def with_numpyro(params, x):
    logits, loc, scale = params
    components = dist.Normal(loc, scale).to_event(loc.ndim - 1)
    return jax.nn.logsumexp(components.log_prob(x[:, None]) + jax.nn.log_softmax(logits), 1).sum()


def torch_mixture(logits, loc, scale):
    import torch.distributions as td

    components = td.Normal(loc, scale, validate_args=False)
    components = td.Independent(components, loc.ndim - 1, validate_args=False)
    mixing = td.Categorical(logits=logits, validate_args=False)
    return td.MixtureSameFamily(mixing, components, validate_args=False)


def torch_modes():
    """On a GPU, `torch.compile` can also replay CUDA graphs. We race both, and take the faster."""
    return ("default", "reduce-overhead") if on_gpu() else ("default",)


def torch_tensor(array, **options):
    import torch

    return torch.tensor(np.array(array), device="cuda" if on_gpu() else "cpu", **options)


def with_torch(params, x, mode):
    import torch

    tensors, points = [torch_tensor(p, requires_grad=True) for p in params], torch_tensor(x)

    @torch.compile(dynamic=False, mode=mode)
    def loss(*tensors):
        return torch_mixture(*tensors).log_prob(points).sum()

    def step():
        value = loss(*tensors)
        gradient = torch.autograd.grad(value, tensors)
        return value.item(), gradient

    return step


def problem(dims, count, spread, components=COMPONENTS):
    rng = np.random.default_rng(dims)
    shape = (components,) if dims == 1 else (components, dims)
    loc, scale = spread * rng.normal(size=shape), rng.uniform(0.5, 1.5, shape)
    chosen = rng.integers(components, size=count)
    x = rng.normal(loc[chosen], scale[chosen])
    return tuple(map(jnp.float32, (rng.normal(size=components), loc, scale))), jnp.float32(x)


def exponential_seconds():
    """The device's limit: the time of one float32 exponential, in a loop that does little else."""
    x, rates = jnp.linspace(0, 1, 2**27 if on_gpu() else 2**21), np.linspace(1, 2, 16).tolist()
    total = jax.jit(lambda x: sum(jnp.exp(rate * x) for rate in rates))
    return race({"total": lambda: total(x)})["total"] / x.size / len(rates)


def compare(dims, count, spread, exponential):
    import torch

    torch.compiler.reset()
    params, x = problem(dims, count, spread)
    steps = {f: jax.jit(jax.value_and_grad(f)) for f in (ours, with_numpyro)}
    calls = {f: functools.partial(step, params, x) for f, step in steps.items()}
    calls |= {mode: with_torch(params, x, mode) for mode in torch_modes()}
    values = [float(call()[0]) for call in calls.values()]
    np.testing.assert_allclose(values, values[1], rtol=1e-4)
    times = race(calls, seconds=0.4 if on_gpu() else 2.0, rounds=8)
    mine, numpyro, *modes = (1e3 * seconds for seconds in times.values())
    gap = times[ours] / (exponential * count * COMPONENTS)
    ratio = min(numpyro, *modes) / mine
    row(dims, f"{count:,}", f"{spread:,}", mine, numpyro, min(modes), ratio, gap)


def main():
    exponential = exponential_seconds()
    header(
        f"Mixture of {COMPONENTS:,} diagonal normals, value and gradient, ms. "
        f"One exponential takes {1e12 * exponential:.3g} ps",
        *("d", "points", "spread", "jaxbound", "numpyro", "torch.compile", "ratio"),
        "times the limit",
    )
    for factor in (1, 16) if on_gpu() else (1,):  # The first sizes do not fill a GPU.
        for (dims, count), spread in itertools.product(SIZES, (1, 1_000)):
            compare(dims, factor * count, spread, exponential)

    header("A million points under 10,000 components, with gradient", "d", "scratch MiB")
    for dims in (1, 8):
        row(dims, scratch_mib(jax.value_and_grad(ours), *problem(dims, 10**6, 1, 10**4)))


if __name__ == "__main__":
    main()
