"""Staged code avoids the faults of jaxlib 0.10.2, and survives JAX's transformations."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as D
import pytest

import jaxbound as jb
from jaxbound.core.gradients import graft
from jaxbound.core.staging import in_float64

SOLVES = """
import jax, numpy as np
from jaxbound.core.staging import in_float64

rng = np.random.default_rng(0)
factors = list(np.float32(np.tril(rng.uniform(1, 2, (4, 3, 5000, 4, 4)))))
solve = lambda a: jax.scipy.linalg.solve_triangular(a, a + 1, lower=True)
call = jax.jit(lambda factors: in_float64(lambda factors: list(map(solve, factors)), factors))
for _ in range(10):
    found = jax.block_until_ready(call(factors))
np.testing.assert_allclose(found, np.linalg.solve(factors, np.add(factors, 1)), atol=1e-5)
"""


def test_concurrent_batches_of_solves_finish(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "2")
    subprocess.run([sys.executable, "-c", SOLVES], check=True, timeout=120)


def test_a_narrow_sum_of_products_is_right():
    def reflect(z, mirror):
        z, mirror = z.astype("float32"), mirror.astype("float32")
        return z - 2 * mirror * (mirror * z).sum(1, keepdims=True)

    z, mirror = np.split(np.float32(np.random.default_rng(0).normal(size=(16_385, 3))), [-1])
    found = jax.jit(in_float64, static_argnums=0)(reflect, z, mirror)
    np.testing.assert_allclose(found, reflect(z, mirror), atol=1e-4)


@pytest.mark.parametrize("pattern", ["k,bkn->bn", "bk,bkn->bn", "n,bkn->bk", "bn,bkn->bk"])
def test_large_products_with_a_vector_are_right_on_either_side(pattern):
    rng, sizes = np.random.default_rng(0), {"b": 3, "k": 130, "n": 140}
    first, second, out = pattern.replace("->", ",").split(",")
    a, b = (rng.normal(size=[sizes[axis] for axis in axes]).astype("f") for axes in (first, second))

    def both(a, b):
        return jnp.einsum(pattern, a, b), jnp.einsum(f"{second},{first}->{out}", b, a)

    for found in jax.jit(lambda a, b: in_float64(both, a, b))(a, b):
        np.testing.assert_allclose(found, np.einsum(pattern, a, b.astype(float)), rtol=1e-6)


def test_a_shared_scale_counts_each_coordinate_once():
    """Its gradient sums a broadcast over two axes, where threads raced in about half of calls."""

    def kl(scale, loc, other):
        return jb.kl(D.Normal(loc, scale).to_event(2), D.Normal(0 * loc, other).to_event(2)).value

    loc, other = jnp.ones((2, 50_000)), np.float32(np.linspace(1, 2, 50_000))
    slope = jax.jit(jax.grad(kl))
    found = [float(slope(0.5, loc, other)) for _ in range(50)]
    np.testing.assert_allclose(found, 2 * (0.5 / np.float64(other) ** 2 - 2).sum(), rtol=1e-6)


@pytest.mark.parametrize("name", ["log", "log1p"])
def test_many_logarithms_are_right_to_the_last_digits(name):
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(-700, 700, 2000))
    special = [0, -0.0, 1, -1, -2, 2.3e-308, 1.7e308, np.inf, -np.inf, np.nan]
    x = np.hstack([sizes, -sizes, 1 + sizes, rng.uniform(-1, 3, 20_000), special])
    with jax.enable_x64(True), np.errstate(all="ignore"):
        found = jax.jit(in_float64, static_argnums=0)(getattr(jnp, name), x)
        expected = getattr(np, name)(x)
    np.testing.assert_allclose(found, expected, rtol=1e-15)
    np.testing.assert_array_equal(
        *(np.signbit(a)[expected == 0] for a in (np.array(found), expected))
    )


def test_a_graft_keeps_its_second_derivative_in_a_scan():
    def total(a):
        terms = jax.lax.map(lambda x: jnp.exp(graft(x / 2, a * x)), jnp.arange(3.0))
        return terms.sum()

    assert jax.hessian(total)(0.5) == pytest.approx(np.exp(0.5) + 4 * np.e)


def test_gradients_pass_through_shard_map():
    def distance(loc, shifts):
        return jb.tv(D.Logistic(loc, 1.0), D.Logistic(shifts[0], 1.0)).value[None]

    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.sharding.PartitionSpec
    mapped = jax.shard_map(distance, mesh=mesh, in_specs=(spec(), spec("i")), out_specs=spec("i"))
    slope = jax.jit(jax.grad(lambda loc: mapped(loc, jnp.zeros(1))[0]))(1.0)
    assert slope == pytest.approx((1 - np.tanh(0.25) ** 2) / 4, rel=1e-4)


def test_a_batch_on_an_explicit_mesh():
    def kl(loc):
        return jb.kl(D.Normal(loc, 1.0), D.Normal()).value

    locs = np.arange(4, dtype="f")
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        for batched in (kl, jax.vmap(kl)):
            slopes = jax.jit(jax.grad(lambda x, f=batched: f(x).sum()))
            np.testing.assert_allclose(slopes(jax.device_put(locs, jax.P("rows"))), locs)
