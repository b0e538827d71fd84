"""Keeps the processes of a `jax.distributed` job in step. The first of them owns the store."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from jaxbound.sweeps import manifest
from jaxbound.sweeps.results import Results

MESSAGE_BYTES = 2**11
PIECE_BYTES = 2**24


class Hosts:
    """The devices that run a sweep, and the processes that they belong to."""

    def __init__(self, devices: Sequence[Any] | None) -> None:
        chosen = jax.devices() if devices is None else devices
        listed = isinstance(chosen, Sequence) and all(isinstance(d, jax.Device) for d in chosen)
        if not listed or not 0 < len(chosen) == len(set(chosen)):
            raise ValueError(f"devices must be a list of distinct JAX devices; got {devices!r}.")
        processes = {device.process_index for device in chosen}
        if processes != {jax.process_index()} and len(processes) != jax.process_count():
            raise ValueError("devices must all be this process's, or include some of every one's.")
        self.mesh = Mesh(np.array(chosen), ("cells",), axis_types=(AxisType.Auto,))
        self.several = len(processes) > 1
        self.is_first = not self.several or jax.process_index() == 0

    def agree(self, results: Results, *settings: Any) -> None:
        """Raises on every process unless all of them were asked for the same sweep."""
        if self.several:
            mine = _as_bytes(repr((manifest.identity(results.definition), *settings)))
            if np.any(multihost_utils.process_allgather(mine) != mine):
                raise ValueError(
                    "The processes were given different sweeps. Call jb.sweep in each with the "
                    "same function, grid, key and options."
                )

    def on_first(self, action: Callable[..., None], *arguments: Any) -> None:
        """Runs `action` on the first process. If it fails, all raise, so none is left waiting."""
        message = ""
        try:
            if self.is_first:
                action(*arguments)
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            raise
        finally:
            if self.several:
                sent = multihost_utils.broadcast_one_to_all(_as_bytes(message))
                message = np.asarray(sent, np.uint8).tobytes().rstrip(b"\0").decode(errors="ignore")
        if message:
            raise RuntimeError(f"Process 0 stopped the sweep with {message}")

    def share(self, results: Results) -> None:
        """Gives every process the cells that the first has loaded."""
        if self.several:
            _broadcast(results.done)
            if results.done.any():
                for values in results.values.values():
                    _broadcast(values)


def _broadcast(array: np.ndarray) -> None:
    """Overwrites `array` with the first process's, as bytes so that every bit survives."""
    raw = array.reshape(-1).view(np.uint8)
    for start in range(0, raw.size, PIECE_BYTES):
        piece = raw[start : start + PIECE_BYTES]
        piece[:] = multihost_utils.broadcast_one_to_all(piece)


def _as_bytes(text: str) -> np.ndarray:
    raw = text.encode(errors="replace")[:MESSAGE_BYTES]
    return np.frombuffer(raw.ljust(MESSAGE_BYTES, b"\0"), np.uint8)
