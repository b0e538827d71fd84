"""Why a result may not be what was asked for, in a form that survives compilation."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Status(enum.IntFlag):
    """The bits of a result's `status` array. Zero means that all is well.

    Test one with `result.status & jb.Status.NOT_CONVERGED`, also under `jit`, or read
    `result.message`. An `INVALID_` bit comes with NaN values and NaN gradients.
    """

    OK = 0
    INVALID_PARAMETERS = enum.auto()
    INVALID_WEIGHTS = enum.auto()
    INVALID_DELTA = enum.auto()
    INVALID_LOSSES = enum.auto()
    INVALID_DATA = enum.auto()
    INVALID_SETTING = enum.auto()
    NOT_CONVERGED = enum.auto()
    POOR_OVERLAP = enum.auto()
    SHIFT_VIOLATED = enum.auto()
    RATIO_ERROR_REFUTED = enum.auto()
    STALLED = enum.auto()
    SKIPPED_STEPS = enum.auto()
    NEAR_NOISE_FLOOR = enum.auto()
    SHIFT_MISSED = enum.auto()


INVALID = sum(bit for name, bit in Status.__members__.items() if name.startswith("INVALID_"))

_MESSAGES = {
    Status.INVALID_PARAMETERS: "a distribution has a NaN or out-of-range parameter",
    Status.INVALID_WEIGHTS: "the weights are negative, not finite or all zero",
    Status.INVALID_DELTA: "delta or a confidence level is outside (0, 1)",
    Status.INVALID_LOSSES: "a loss or a predicted loss is NaN or outside its range",
    Status.INVALID_DATA: "the data hold a missing or infinite value",
    Status.INVALID_SETTING: "a numeric setting, such as tau or ratio_error, is out of range",
    Status.NOT_CONVERGED: "the estimate did not converge, so its error may exceed the one shown",
    Status.POOR_OVERLAP: "the source covers the target poorly, so few rows carry the estimate",
    Status.SHIFT_VIOLATED: "the target labels contradict covariate shift",
    Status.RATIO_ERROR_REFUTED: (
        "the weights are not a density ratio within ratio_error, so the interval was widened, "
        "perhaps not enough; check that they are target over source, with a mean near 1"
    ),
    Status.STALLED: "training stalled where the gradient vanishes; start closer or use restarts",
    Status.SKIPPED_STEPS: "some steps had a non-finite gradient and were skipped",
    Status.NEAR_NOISE_FLOOR: "the errors are close to what sampling noise alone would give",
    Status.SHIFT_MISSED: (
        "the samples differ in spread or dependence in a way that the fitted weights miss, so do "
        'not use them alone; try model="nonlinear"'
    ),
}


def flag(condition: Any, bit: Status) -> jax.Array:
    """`bit` where `condition` holds and zero elsewhere. Combine flags with `|`."""
    return jnp.where(condition, np.int32(bit), np.int32(0))


def merge(status: Any, axis: int | None = None) -> jax.Array:
    """Every bit that is set anywhere along `axis`."""
    return jnp.bitwise_or.reduce(jnp.asarray(status, jnp.int32), axis=axis)


def explain(status: Any) -> str:
    """A sentence for each bit that is set anywhere in a concrete `status`."""
    bits = Status(int(np.bitwise_or.reduce(np.asarray(status), axis=None)))
    if Status.SHIFT_MISSED in bits:  # It says how the weights were refuted.
        bits &= ~Status.RATIO_ERROR_REFUTED
    return "; ".join(_MESSAGES[bit] for bit in bits) or "ok"
