"""The cases of `benchmarks.everything`: for each public function, its inputs and a baseline."""

from benchmarks.catalogue import divergences, epistemic, risk, sweeps, training
from benchmarks.catalogue.cases import Case

CASES = [
    value
    for module in (divergences, epistemic, training, risk, sweeps)
    for value in vars(module).values()
    if isinstance(value, Case)
]
