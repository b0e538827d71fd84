"""These tests are mostly compilation, which takes half as long without LLVM's optimiser."""

import jax
import pytest


@pytest.fixture(scope="module")
def quick_compilation():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
