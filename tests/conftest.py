"""Settings for every test, and for the processes that tests start."""

import gc
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and starve XLA's.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
os.environ.setdefault("MPLBACKEND", "agg")

import jax
import pytest
from hypothesis import settings

from jaxbound.core import devices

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


@pytest.fixture
def tune(monkeypatch, request):
    """Takes either device's tuning, whatever the device. It is read while tracing."""

    def tune(device, **changes):
        if devices.TUNINGS[device] is not devices.tuning():
            jax.clear_caches()
            request.addfinalizer(jax.clear_caches)
        chosen = devices.TUNINGS[device]._replace(**changes)
        monkeypatch.setattr(devices, "TUNINGS", dict.fromkeys(devices.TUNINGS, chosen))

    return tune
