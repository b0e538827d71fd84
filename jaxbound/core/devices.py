"""The choices that depend on the device. They change speed and memory, never the result."""

from typing import NamedTuple

import jax


class Tuning(NamedTuple):
    """One device's choices."""

    block: int  # Entries in one K × points block.
    held: int  # Numbers that the members of a batch of divergences work on together.
    panels: int  # The most panels of a quadrature that are evaluated together.
    lockstep: bool  # Whether a batch of fits should take its steps together.
    long_rows: bool  # Whether a sum over rows is fast only where the rows are long.
    wide_products: bool  # Whether float64 matrix products beat float32 differences.
    streaming: bool  # Whether a sum should carry its own peak, and so read its terms once.
    fused: bool  # Whether a sum is fastest as one expression with its terms, and no table.


TUNINGS = {
    # A block stays in the cache.
    "cpu": Tuning(
        block=600_000,
        held=2**22,
        panels=16,
        lockstep=False,
        long_rows=True,
        wide_products=True,
        streaming=False,
        fused=jax.__version_info__ >= (0, 12),
    ),
    # Launches are few, and float64 is slow on most cards.
    "accelerator": Tuning(
        block=2**24,
        held=2**22,
        panels=128,
        lockstep=True,
        long_rows=False,
        wide_products=False,
        streaming=True,
        fused=False,
    ),
}


def tuning() -> Tuning:
    """Read while tracing. `lax.platform_dependent` would trace every kernel once for each entry."""
    return TUNINGS["cpu" if jax.default_backend() == "cpu" else "accelerator"]
