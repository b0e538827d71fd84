"""Bounds as losses, and loops that fit predictors to them."""

from jaxbound.training.fitting import Fit as Fit
from jaxbound.training.fitting import best_approximation, fit
from jaxbound.training.losses import PreparedMargin as PreparedMargin
from jaxbound.training.losses import margin_loss, prepare_margin

__all__ = ["best_approximation", "fit", "margin_loss", "prepare_margin"]
