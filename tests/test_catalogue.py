"""The benchmark's catalogue is complete, and all that it traces can run on a GPU."""

import inspect
import re

import jax
import pytest

import jaxbound as jb
from benchmarks.catalogue import CASES
from jaxbound.core import devices

PACKAGES = (jb.distributions, jb.divergences, jb.epistemic, jb.risk, jb.sweeps, jb.training)


def test_every_public_function_has_a_case():
    public = {name for package in PACKAGES for name in package.__all__} - {"Estimate"}
    public |= {name for name, _ in inspect.getmembers(jb.risk, inspect.isfunction)}
    public |= {f"Tasks.{name}" for name in vars(jb.Tasks) if name.startswith("from_")}
    named = {name for case in CASES for name in case.functions}
    assert public - named - {name.split(".")[0] for name in named} == set()


@pytest.fixture(scope="module")
def accelerator():
    """The accelerator's tuning. It is read while tracing, so earlier traces must go."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(devices.TUNINGS, "cpu", devices.TUNINGS["accelerator"])
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize("case", [c for c in CASES if "jit" in c.forms], ids=lambda c: c.name)
def test_it_lowers_for_cuda_with_no_host_callback_and_no_tf32(case, accelerator):
    job = case.build(case.small)
    leaves, tree = jax.tree.flatten(job.args)

    def on_leaves(*leaves):
        return jax.tree.leaves(job.function(*tree.unflatten(leaves)))

    exported = jax.export.export(jax.jit(on_leaves), platforms=["cuda"])(*leaves)
    assert exported.platforms == ("cuda",)
    text = exported.mlir_module()
    assert not re.search(r"custom_call @\w*callback", text)
    # A float32 product that states no precision keeps only ten bits on a GPU.
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*f32>.*", text)
    assert [line for line in products if "HIGHEST" not in line] == []
