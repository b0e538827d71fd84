"""The decomposition of epistemic error, and the margins that follow from it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

from jaxbound.core import FINITE, OPEN_UNIT, Result, choose, result, static, whole_number
from jaxbound.divergences.api import raise_if_invalid
from jaxbound.epistemic import report
from jaxbound.epistemic.evidence import METHODS, Evidence, evaluate, read_confidence
from jaxbound.epistemic.spread import variability
from jaxbound.epistemic.tasks import Tasks
from jaxbound.epistemic.terms import Question, Terms, ask, measure


@result
class Decomposition(Result):
    """A predictor's error on new tasks, split into its causes. All distances are in TV.

    Attributes:
        bias: B, from the best approximation to the source barycenter. Zero without `best`.
        convergence: C, from the predictor to the best approximation. Without `best` it is the
            distance to the source barycenter, and stands for B + C.
        shift: D, between the source and target barycenters.
        learner_shift: D_learner, the best approximation's distance to the target barycenter less B.
        predictor_to_source: The distance from the predictor to the source barycenter.
        errors: e, from the predictor to each target task, or with no target each source task.
        deviations: T, from the barycenter of those tasks to each of them.
        dispersion: M2, the mean of T².
        mean_error: The mean of e.
        least_probability: The least probability that the predictor gives an outcome of categorical
            or binned tasks. None for other tasks.
        stderr: The numerical error of each distance. It leaves out the sampling of tasks and rows.
        status: `Status` bits. `message` puts them in words.
        tasks: The tasks that `errors` refers to.
        source: The source tasks.
        held_out: Whether `tasks` are target tasks.
        has_best: Whether B and C were told apart.
        bayesian: Whether `convergence` is a bound on C from `bayesian_transfer`.
        trained_on: Whether training read the target tasks. On a sample of them, no margin is then
            a guarantee.
    """

    bias: jax.Array
    convergence: jax.Array
    shift: jax.Array
    learner_shift: jax.Array
    predictor_to_source: jax.Array
    errors: jax.Array
    deviations: jax.Array
    dispersion: jax.Array
    mean_error: jax.Array
    least_probability: Any
    stderr: Terms
    status: jax.Array
    tasks: Tasks
    source: Tasks
    held_out: bool = static()
    has_best: bool = static()
    bayesian: bool = static(default=False)
    trained_on: bool = static(default=False)

    def margin(
        self,
        delta: Any,
        method: str = "quantile",
        *,
        confidence: Any = None,
        learner_view: bool = False,
    ) -> jax.Array:
        """An m with Pr(e > m) ≤ delta for a new task. It is not clipped; 1 or more is vacuous.

        With Δ = B + C + D, the methods are:

        - "quantile": an order statistic of the errors. A guarantee for a population, and for
          equally weighted independent draws, where Pr is also over the draw of these tasks.
        - "cvar": the mean of the worst `delta` share of the errors.
        - "cantelli": Δ + E T + √(Var T (1 - delta)/delta).
        - "markov": Δ + √(M2/delta).
        - "published": Δ + √(V/delta), with the lower end of `variability`. It is **no guarantee**.

        "cvar", "cantelli" and "markov" are guarantees for a population or with `confidence`, and
        otherwise plug-in estimates. So is any margin from a sample with unequal weights.

        Args:
            delta: A level, or an array of levels, strictly between 0 and 1.
            method: One of the above.
            confidence: If given, the margin holds for all but a share 1 - confidence of the samples
                of tasks that might have been drawn. It is 1 when there are too few tasks.
            learner_view: Whether Δ has D_learner in place of D, which is never looser.
        """
        delta = OPEN_UNIT.read("delta", delta)
        return self._evaluate(delta, method, confidence, learner_view, tail=False)

    def tail_probability(
        self,
        margin: Any,
        method: str = "quantile",
        *,
        confidence: Any = None,
        learner_view: bool = False,
    ) -> jax.Array:
        """A bound on Pr(e > margin) for a new task: the inverse of `margin`, with its standing."""
        margin = FINITE.read("margin", margin)
        return self._evaluate(margin, method, confidence, learner_view, tail=True)

    @property
    def dominant(self) -> str:
        """The greatest term in the bound on the mean error: "B", "C", "B + C", "D" or "T"."""
        report.require_single(self)
        terms = report.contributions(self)
        return max(terms, key=lambda name: float(terms[name]))

    def worst(self, count: int = 3) -> list[tuple[Any, float]]:
        """The labels and errors of the worst tasks that have positive weight."""
        report.require_single(self)
        errors, labels = np.asarray(self.errors), report.labels(self)
        order = np.argsort(-errors, kind="stable")
        order = order[np.asarray(self.tasks.weights)[order] > 0]
        return [
            (labels[i], float(errors[i])) for i in order[: whole_number("count", count, least=0)]
        ]

    def report(
        self,
        delta: float = 0.1,
        methods: str | Sequence[str] = ("quantile", "cantelli"),
        *,
        confidence: float | None = None,
        learner_view: bool = False,
        worst: int = 3,
    ) -> str:
        """The terms, the margins and their standing, what dominates, and the worst tasks.

        `print(d)` prints this report with its defaults.
        """
        methods = (methods,) if isinstance(methods, str) else tuple(methods)
        return report.report(self, delta, methods, confidence, learner_view, worst)

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each task. Its looseness is B + C + D - e."""
        return report.to_frame(self)

    def __str__(self) -> str:
        return self.report()

    def _evaluate(
        self, at: Any, method: str, confidence: Any, learner_view: bool, tail: bool
    ) -> jax.Array:
        if self.errors.ndim > 1:  # A batch of results from vmap, whose axes come first.
            return jax.vmap(lambda d: d._evaluate(at, method, confidence, learner_view, tail))(self)
        published = choose("method", method, METHODS) == "published"
        confidence = read_confidence(confidence, method)
        evidence = Evidence(
            errors=self.errors,
            deviations=self.deviations,
            weights=self.tasks.raw_weights,
            terms=(self.bias, self.convergence, self.learner_shift if learner_view else self.shift),
            predictor_to_source=self.predictor_to_source,
            variability=variability(self.tasks).lower if published else None,
            population=self.tasks.population,
            seen=not (self.held_out or self.tasks.population),
        )
        return evaluate(evidence, at, confidence, method, tail)


def decompose(
    predictor: Distribution,
    source: Tasks,
    target: Tasks | None = None,
    *,
    best: Distribution | None = None,
    key: jax.Array | None = None,
    num_samples: int | None = None,
) -> Decomposition:
    """Splits a predictor's error on new tasks as e ≤ B + C + D + T.

    Every density is evaluated once on shared points, so the cost is linear in the number of tasks.
    Batch axes after the task axis are covariate points, and distances are averaged over them.

    Args:
        predictor: The learner's predictive distribution. It is binned if the tasks are histograms.
        source: The tasks that it learnt from.
        target: Tasks that it has not seen. None means no shift, and then the default margin holds
            even for a predictor that was fitted to `source`.
        best: The closest member of the model class to the source barycenter, as from
            `best_approximation`. Without it, B and C cannot be told apart.
        key: A random key. Only multivariate distributions need one.
        num_samples: The whole budget of points.
    """
    question = ask(predictor, source, target, best, key, num_samples)
    found = decomposition_of(question, source, target)
    raise_if_invalid(found.status, question.boxes)
    return found


def decomposition_of(question: Question, source: Tasks, target: Tasks | None) -> Decomposition:
    """The answer to a question about these tasks. It neither waits for its status nor raises."""
    return Decomposition(
        **_summarise(question),
        tasks=source if target is None else target,
        source=source,
        held_out=target is not None,
        has_best="best" in question.boxes,
    )


@jax.jit
def _summarise(question: Question) -> dict[str, Any]:
    answer = measure(question)
    return answer.terms.summary(answer.weights) | {
        "least_probability": answer.least_probability,
        "stderr": answer.stderr,
        "status": answer.status,
    }


def require_decomposition(value: Any) -> Decomposition:
    """An argument that must come from `decompose`."""
    if not isinstance(value, Decomposition):
        raise TypeError(f"Expected the result of jb.decompose, but got {type(value).__name__}.")
    return value
