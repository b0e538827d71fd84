"""A finite set of tasks: a sample from a task distribution, or all of it."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from jaxbound.core import (
    NON_NEGATIVE,
    POSITIVE,
    Status,
    as_floats,
    by_label,
    check_row_order,
    choose,
    is_concrete,
    need_key,
    table,
    whole_number,
)
from jaxbound.distributions import Mixture
from jaxbound.distributions.law import ATOM
from jaxbound.distributions.mixture import mixture_of_draws
from jaxbound.epistemic import columns, conditionals, histograms


@jax.tree_util.register_pytree_node_class
class Tasks:
    """Tasks Q₁, ..., Qₙ with weights. A pytree, so it passes through `jit`, `vmap` and `grad`.

    Args:
        components: A distribution whose leading batch axis indexes the tasks, or a list of
            distributions. Further batch axes are covariate points that all tasks share.
        weights: n non-negative numbers, scaled to sum to one. Equal by default. A pandas series
            that is indexed by the labels is matched to them.
        population: Whether these tasks are the whole task distribution. By default they are
            independent draws from it.
        labels: A name for each task.

    Attributes:
        barycenter: The weighted average of the tasks, as a `Mixture`.
        edges: For binned data, the interior edges of the bins. Otherwise None.
        categories: For categorical data, the outcomes in the order of their codes. Otherwise None.
        counts: For histograms, the observations in each task and bin. Otherwise None.
        covariates: For models fitted to rows, the shared points. Otherwise None.
    """

    edges: Any = None
    cuts: Any = None  # The edges, as JAX must be given them.
    counts: Any = None
    effective_counts: Any = None  # If rows have weights: unweighted counts that are as noisy.
    covariates: Any = None
    categories: tuple[Any, ...] | None = None

    def __init__(
        self,
        components: dist.Distribution | Sequence[dist.Distribution],
        weights: Any = None,
        *,
        population: bool = False,
        labels: Iterable[Any] | None = None,
    ):
        self.labels = None if labels is None else columns.plain(labels)
        if weights is not None:
            weights = as_floats("weights", by_label("weights", weights, self.labels), ndim=1)
        self.barycenter = Mixture(components, weights)
        self.population = bool(population)
        if self.labels is not None and len(self.labels) != len(self):
            raise ValueError(f"There are {len(self)} tasks but {len(self.labels)} labels.")

    @classmethod
    def from_data(
        cls,
        values: Any,
        groups: Any,
        *,
        bins: Any = None,
        categories: Iterable[Any] | None = None,
        weights: str = "equal",
        population: bool = False,
    ) -> "Tasks":
        """One histogram for each group of rows, in the sorted order of the groups' labels.

        Samples give no upper bound on the TV of continuous distributions, so every result for
        these tasks is about the binned outcome. Small groups overstate TV: see `noise_floor`.

        Args:
            values: One outcome for each row.
            groups: The label of each row's task. Groups may differ in size and come in any order.
            bins: For numbers: the increasing interior edges, or how many quantile bins to cut
                `values` into. Bins are closed on the left, and the outer two are open-ended. Give
                the target `bins=source.edges`.
            categories: For categorical outcomes: all of them, in the predictor's order.
            weights: "equal" for each task, or "pooled" for weights in proportion to their rows.
            population: As in `Tasks`.
        """
        check_row_order(values=values, groups=groups)
        tally = histograms.tally(values, groups, bins, categories)
        return cls._from_tally(tally, weights, population)

    @classmethod
    def _from_tally(cls, tally: histograms.Tally, weights: str, population: bool) -> "Tasks":
        sizes = tally.counts.sum(1)
        shares = dist.Categorical(probs=tally.counts / sizes[:, None], validate_args=False)
        tasks = cls(shares, _weights(weights, sizes), population=population)
        tasks.labels, tasks.edges, tasks.categories, _, tasks.counts = tally
        tasks.cuts = None if tally.edges is None else histograms.as_cuts(tally.edges)
        return tasks

    @classmethod
    def from_rows(
        cls,
        x: Any,
        y: Any,
        groups: Any,
        *,
        at: Any,
        categories: Iterable[Any] | None = None,
        prior_rows: float = 1.0,
        weights: str = "equal",
        population: bool = False,
    ) -> "Tasks":
        """One model of y given x for each group of rows, evaluated at shared covariate points.

        The model is a normal linear regression, or with `categories` a multinomial logistic one.
        Results for these tasks are about the fitted models.

        Args:
            x: The covariates, rows × columns or one column. An intercept is added.
            y: One outcome for each row.
            groups: The label of each row's task.
            at: The covariate points that distances are averaged over, with the columns of `x`.
                Source, target and predictor must all use the same ones.
            categories: For classification: all the classes, in the predictor's order.
            prior_rows: Each fit is pulled toward the fit to all rows with the force of this many
                rows, so that even a group of one row has a proper model.
            weights: As in `from_data`.
            population: As in `Tasks`.
        """
        for rule in (POSITIVE, NON_NEGATIVE):
            rule.check("prior_rows", prior_rows, Status.INVALID_SETTING)
        check_row_order(x=x, y=y, groups=groups)
        labels, task = columns.codes("groups", groups)
        x, at = conditionals.covariates(x, at)
        if categories is None:
            classes, y = None, columns.numbers("y", y)
        else:
            classes, y = columns.codes("y", y, categories)
        models = conditionals.fit(x, y, task, at, len(classes or ()), float(prior_rows))
        tasks = cls(models, _weights(weights, np.bincount(task)), population=population)
        tasks.labels, tasks.covariates, tasks.categories = labels, at, classes
        return tasks

    @classmethod
    def from_sampler(
        cls, sampler: Callable[[jax.Array], dist.Distribution], n: int, *, key: jax.Array
    ) -> "Tasks":
        """n independent draws from a task distribution. `sampler(key)` returns one task."""
        keys = jax.random.split(need_key(key, "draw tasks"), whole_number("n", n, most=10**7))
        return cls.from_mixture(mixture_of_draws(sampler, keys, None))

    @classmethod
    def from_prior(
        cls, model: Callable[[], dist.Distribution], n: int, *, key: jax.Array
    ) -> "Tasks":
        """n independent draws from a numpyro `model()` that samples parameters and returns a task.

        Example:
            >>> def task():
            ...     return dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 0.5)), 1.0)
            >>> tasks = jb.Tasks.from_prior(task, 100, key=jax.random.key(0))
        """
        return cls.from_sampler(lambda key: handlers.seed(model, key)(), n, key=key)

    @classmethod
    def from_mixture(cls, mixture: Mixture, *, population: bool = False) -> "Tasks":
        """The components of a `Mixture` as tasks, such as the draws in a posterior predictive."""
        if not isinstance(mixture, Mixture) or mixture._weight_axes != 1:
            raise TypeError("Expected a jb.Mixture with one weight for each component.")
        return cls.tree_unflatten((bool(population), None, None), (mixture, *[None] * 4))

    @property
    def components(self) -> Any:
        """The tasks' distributions, as they were given."""
        return self.barycenter.components

    @property
    def weights(self) -> jax.Array:
        """The weights, which sum to one."""
        return self.barycenter.weights

    @property
    def raw_weights(self) -> Any:
        """The weights before they are scaled to sum to one."""
        return self.barycenter._weights

    @property
    def discrete(self) -> bool:
        """Whether every task has all its mass on atoms."""
        return self.barycenter._kinds == {ATOM}

    def unlabelled(self) -> "Tasks":
        """The same tasks with no labels, so that new labels cause no new compilation."""
        tasks = copy.copy(self)
        tasks.labels = None
        return tasks

    def reweighted(self, weights: jax.Array) -> "Tasks":
        """The same tasks with n new weights. Bad ones show in the status of what is computed."""
        if np.shape(weights) != (len(self),):
            raise ValueError(f"weights must have shape ({len(self)},), not {np.shape(weights)}.")
        tasks = copy.copy(self)
        tasks.barycenter = copy.copy(self.barycenter)
        weights = by_label("weights", weights, self.labels)
        tasks.barycenter._weights = jax.numpy.asarray(weights, float)
        return tasks

    def __len__(self) -> int:
        return len(self.barycenter.positions)

    def __repr__(self) -> str:
        kind = "the whole population" if self.population else "independent draws"
        rows = [("event shape", str(self.barycenter.event_shape)), ("weights", self.weights)]
        if self.edges is not None:
            rows.append(("bin edges", self.edges))
        return table(f"{len(self)} tasks, {kind}", rows)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        arrays = self.barycenter, self.cuts, self.counts, self.effective_counts, self.covariates
        return arrays, (self.population, self.labels, self.categories)

    @classmethod
    def tree_unflatten(cls, settings: tuple[Any, ...], arrays: tuple[Any, ...]) -> "Tasks":
        tasks = object.__new__(cls)
        tasks.barycenter, tasks.cuts, tasks.counts, tasks.effective_counts, tasks.covariates = (
            arrays
        )
        tasks.edges = tasks.cuts
        tasks.population, tasks.labels, tasks.categories = settings
        return tasks


def require_tasks(name: str, value: Any) -> Tasks:
    """An argument that must be `Tasks`."""
    if not isinstance(value, Tasks):
        raise TypeError(
            f"{name} must be jb.Tasks, but got {type(value).__name__}. Wrap it: jb.Tasks(...)."
        )
    return value


def share_tasks(a: Tasks, b: Tasks) -> bool:
    """Whether a task is visibly in both. Labels alone do not show it: each set may count from 0."""
    if a is b:
        return True
    if any(t.counts is None or t.labels is None or not is_concrete(t.counts) for t in (a, b)):
        return False
    if a.counts.shape[1] != b.counts.shape[1]:
        return False
    codes: dict[Any, int] = {}
    labels = np.array([codes.setdefault(x, len(codes)) for t in (a, b) for x in t.labels or ()])
    # Equal labels make a likeness more telling, but a task may also have been given a new one.
    counts = np.asarray(a.counts), np.asarray(b.counts)
    return any(histograms.too_alike(*counts, given) for given in (labels, 0 * labels))


def _weights(kind: str, sizes: np.ndarray) -> np.ndarray | None:
    return sizes if choose("weights", kind, ("equal", "pooled")) == "pooled" else None
