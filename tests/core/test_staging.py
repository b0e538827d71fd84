"""Staging in float64, against NumPy and plain autodiff."""

import subprocess
import sys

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
