"""Epistemic error on new tasks: its decomposition, and margins that hold."""

from jaxbound.epistemic.binning import binned
from jaxbound.epistemic.decomposition import Decomposition, decompose
from jaxbound.epistemic.noise import noise_floor
from jaxbound.epistemic.spread import beta, boundedness, diameter, variability
from jaxbound.epistemic.tasks import Tasks

__all__ = [
    "Decomposition",
    "Tasks",
    "beta",
    "binned",
    "boundedness",
    "decompose",
    "diameter",
    "noise_floor",
    "variability",
]
