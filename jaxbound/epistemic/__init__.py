"""Epistemic error on new tasks: its decomposition, and margins that hold."""

from jaxbound.epistemic.bayesian import (
    bayesian_transfer,
    expected_convergence,
    parameter_convergence,
)
from jaxbound.epistemic.binning import binned
from jaxbound.epistemic.decomposition import Decomposition, decompose
from jaxbound.epistemic.losses import loss_margins
from jaxbound.epistemic.neighbourhoods import least_epsilon, neighbourhood
from jaxbound.epistemic.noise import noise_floor
from jaxbound.epistemic.regression import NormalInverseGamma
from jaxbound.epistemic.resampling import bootstrap
from jaxbound.epistemic.spread import beta, boundedness, diameter, variability
from jaxbound.epistemic.tasks import Tasks
from jaxbound.epistemic.transfer import transfer_curve

__all__ = [
    "Decomposition",
    "NormalInverseGamma",
    "Tasks",
    "bayesian_transfer",
    "beta",
    "binned",
    "bootstrap",
    "boundedness",
    "decompose",
    "diameter",
    "expected_convergence",
    "least_epsilon",
    "loss_margins",
    "neighbourhood",
    "noise_floor",
    "parameter_convergence",
    "transfer_curve",
    "variability",
]
