"""Settings for every test, and for the processes that tests start."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and starve XLA's.
os.environ.setdefault("MPLBACKEND", "agg")

import jax
from hypothesis import settings

# The tests are mostly compilation, which takes half as long without LLVM's optimiser. XLA's own
# passes still run. Set the variable to 0 to test the machine code that users get.
quick = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
jax.config.update("jax_disable_most_optimizations", quick)
if quick and jax.__version_info__ < (0, 11):  # This saves a fifth more. The flag is not stable.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

# Property tests are seeded, and never fail on the time that a compilation takes.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
