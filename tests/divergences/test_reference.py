"""35 pairs whose values and gradients were computed independently, in float64."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxbound as jb

CASES = json.loads(pathlib.Path(__file__).with_name("reference.json").read_text())
KEY = jax.random.key(0)


def parameters(spec):
    params = spec.get("params") or {"probs": spec["probs"], **spec["component"]["params"]}
    return {k: jnp.float32(v) for k, v in params.items() if k != "total_count"}


def build(spec, params):
    if spec["family"] == "MixtureSameFamily":
        mixing = dist.Categorical(params["probs"] / params["probs"].sum())
        return dist.MixtureSameFamily(mixing, dist.Normal(params["loc"], params["scale"]))
    return getattr(dist, spec["family"])(**(spec["params"] | params))


def check_value(estimate, expected, bounded):
    assert estimate.value.dtype == np.float32
    assert estimate.status == 0
    if expected == "inf":
        assert estimate.value == np.inf
    elif estimate.method == "qmc":
        assert abs(estimate.value - expected) < 4 * estimate.stderr
        assert not bounded or estimate.stderr < 2e-3
    else:
        assert abs(estimate.value - expected) < 1e-5 + 1e-5 * expected


def check_gradient(found, expected, method):
    want = np.concatenate([np.ravel(np.array(expected[k], float)) for k in expected])
    got = np.concatenate([np.ravel(found[k]) for k in expected])
    known = ~np.isnan(want)
    tolerance = (3e-2 if method == "qmc" else 1e-3) * np.linalg.norm(want[known]) + 1e-5
    assert np.linalg.norm((got - want)[known]) < tolerance


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_values_and_gradients(case):
    params = parameters(case["p"])
    q = build(case["q"], parameters(case["q"]))

    def with_gradient(divergence, params, q):
        def value(params):
            estimate = divergence(build(case["p"], params), q, key=KEY)
            return estimate.value, estimate

        return jax.grad(value, has_aux=True)(params)

    @jax.jit
    def everything(params, q):
        return with_gradient(jb.tv, params, q), with_gradient(jb.kl, params, q)

    for name, (gradient, estimate) in zip(("tv", "kl"), everything(params, q), strict=True):
        check_value(estimate, case[name], name == "tv")
        if case.get(f"grad_{name}"):
            check_gradient(gradient, case[f"grad_{name}"], estimate.method)
    eager = jb.squared_hellinger(build(case["p"], params), q, key=KEY)
    check_value(eager, case["hellinger2"], True)
