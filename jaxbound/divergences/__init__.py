"""TV, KL and Hellinger. A divergence is an integrand; a method is a rule for points and weights."""

from jaxbound.divergences.api import cross_entropy, entropy, hellinger, kl, squared_hellinger, tv
from jaxbound.divergences.closed_forms import register_closed_form
from jaxbound.divergences.inequalities import (
    bretagnolle_huber,
    hellinger_bounds,
    pinsker,
    reverse_pinsker,
)
from jaxbound.divergences.methods import Estimate
from jaxbound.divergences.two_sample import tv_from_samples

__all__ = [
    "Estimate",
    "bretagnolle_huber",
    "cross_entropy",
    "entropy",
    "hellinger",
    "hellinger_bounds",
    "kl",
    "pinsker",
    "register_closed_form",
    "reverse_pinsker",
    "squared_hellinger",
    "tv",
    "tv_from_samples",
]
