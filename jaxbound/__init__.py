"""Fast, differentiable error bounds for probabilistic models, on JAX."""

from jaxbound import plot as plot
from jaxbound.core import Status as Status
from jaxbound.distributions import *
from jaxbound.divergences import *
from jaxbound.epistemic import *
from jaxbound.risk import *
from jaxbound.sweeps import *
from jaxbound.training import *
