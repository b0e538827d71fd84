"""The mixture log density with all its gradients, beside numpyro and `torch.compile`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbound as jb
from benchmarks.timing import header, race, row, scratch_mib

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


def with_torch(params, x):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    tensors = [torch.tensor(np.asarray(p), requires_grad=True, device=device) for p in params]
    points = torch.tensor(np.asarray(x), device=device)
    loss = torch.compile(lambda *p: torch_mixture(*p).log_prob(points).sum(), dynamic=False)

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


def main():
    header(
        f"Mixture of {COMPONENTS:,} diagonal normals, value and gradient, ms",
        *("d", "points", "spread", "jaxbound", "numpyro", "torch.compile", "ratio"),
    )
    for dims, count in SIZES:
        for spread in (1, 1_000):
            params, x = problem(dims, count, spread)
            steps = {f: jax.jit(jax.value_and_grad(f)) for f in (ours, with_numpyro)}
            calls = {f: lambda step=step, p=params, x=x: step(p, x) for f, step in steps.items()}
            calls[with_torch] = with_torch(params, x)
            values = [float(call()[0]) for call in calls.values()]
            np.testing.assert_allclose(values, values[1], rtol=1e-4)
            times = race(calls, seconds=2.0, rounds=8)
            mine, *peers = (1e3 * seconds for seconds in times.values())
            row(dims, f"{count:,}", f"{spread:,}", mine, *peers, min(peers) / mine)

    header("A million points under 10,000 components, with gradient", "d", "scratch MiB")
    for dims in (1, 8):
        row(dims, scratch_mib(jax.value_and_grad(ours), *problem(dims, 10**6, 1, 10**4)))


if __name__ == "__main__":
    main()
