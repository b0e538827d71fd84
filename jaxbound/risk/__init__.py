"""A model's risk on a target population, from its losses on a source, under covariate shift.

The four entry points are also in `jaxbound` itself. The plain estimators and the result types are
here, as `jaxbound.risk.augmented` and so on.
"""

from jaxbound.risk.crossfit import estimate_risk
from jaxbound.risk.diagnostics import Diagnostics as Diagnostics
from jaxbound.risk.estimators import ErrorTerms as ErrorTerms
from jaxbound.risk.estimators import Population as Population
from jaxbound.risk.estimators import augmented as augmented
from jaxbound.risk.estimators import error_terms as error_terms
from jaxbound.risk.estimators import importance_weighted as importance_weighted
from jaxbound.risk.estimators import oracle_radius as oracle_radius
from jaxbound.risk.estimators import self_normalized as self_normalized
from jaxbound.risk.interval import TargetRisk as TargetRisk
from jaxbound.risk.interval import target_risk
from jaxbound.risk.ratio import DensityRatio as DensityRatio
from jaxbound.risk.ratio import density_ratio
from jaxbound.risk.report import RiskReport as RiskReport
from jaxbound.risk.threshold import Threshold as Threshold
from jaxbound.risk.threshold import select_threshold

__all__ = ["density_ratio", "estimate_risk", "select_threshold", "target_risk"]
