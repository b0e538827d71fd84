"""Runs any function over a grid: vectorised, chunked, sharded and resumable."""

from jaxbound.sweeps.run import load_sweep, sweep

__all__ = ["load_sweep", "sweep"]
