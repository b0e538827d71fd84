"""Bounds as losses, and loops that fit predictors to them."""

from jaxbound.training.fitting import Fit as Fit
from jaxbound.training.fitting import best_approximation, fit
from jaxbound.training.losses import PreparedMargin as PreparedMargin
from jaxbound.training.losses import margin_loss, prepare_margin
from jaxbound.training.target import RiskFit as RiskFit
from jaxbound.training.target import fit_risk, risk_loss
from jaxbound.training.truncation import Truncation as Truncation
from jaxbound.training.truncation import select_truncation
from jaxbound.training.variational import MarginELBO
from jaxbound.training.weighted import WeightedSource

__all__ = [
    "MarginELBO",
    "WeightedSource",
    "best_approximation",
    "fit",
    "fit_risk",
    "margin_loss",
    "prepare_margin",
    "risk_loss",
    "select_truncation",
]
