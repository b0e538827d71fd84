"""Settings for every test, and for the processes that tests start."""

import gc
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and starve XLA's.
os.environ.setdefault("MPLBACKEND", "agg")

import jax
from hypothesis import settings

# The tests are mostly compilation, which takes half as long without LLVM's optimiser. XLA's own
# passes still run. Set the variable to 0 to test the machine code that users get.
quick = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
jax.config.update("jax_disable_most_optimizations", quick)
if quick and jax.__version_info__ < (0, 11):  # This saves a fifth more. The flags are not stable.
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)

# Tracing makes millions of small objects, each with a place in the source.
gc.set_threshold(200_000, 30, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

# Property tests are seeded, and never fail on the time that a compilation takes.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
