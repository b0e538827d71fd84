"""The only layer that knows numpyro's quirks: safe densities, supports, draws and mixtures."""

from jaxbound.distributions.mixture import Mixture
from jaxbound.distributions.predictive import predictive

__all__ = ["Mixture", "predictive"]
