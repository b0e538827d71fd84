"""A finite set of tasks: a sample from a task distribution, or all of it."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from jaxbound.core import table
from jaxbound.distributions import Mixture
from jaxbound.epistemic.histograms import count_by_group


@jax.tree_util.register_pytree_node_class
class Tasks:
    """Tasks Q₁, ..., Qₙ with weights. A pytree, so it passes through `jit`, `vmap` and `grad`.

    Args:
        components: A distribution whose leading batch axis indexes the tasks, or a list of
            distributions. Further batch axes are covariate points that all tasks share.
        weights: n non-negative numbers, scaled to sum to one. Equal by default.
        population: Whether these tasks are the whole task distribution. By default they are
            independent draws from it.
        labels: A name for each task.

    Attributes:
        barycenter: The weighted average of the tasks, as a `Mixture`.
        edges: For tasks from data, the interior edges of the bins. Otherwise None.
        counts: For tasks from data, the observations in each task and bin. Otherwise None.
    """

    def __init__(
        self,
        components: dist.Distribution | Sequence[dist.Distribution],
        weights: Any = None,
        *,
        population: bool = False,
        labels: Iterable[Any] | None = None,
    ):
        if np.ndim(weights) > 1:
            raise ValueError(f"weights must be one-dimensional, but has shape {np.shape(weights)}.")
        self.barycenter = Mixture(components, weights)
        self.population = bool(population)
        self.labels = None if labels is None else tuple(np.array(list(labels), object).tolist())
        self.edges: Any = None
        self.counts: Any = None
        if self.labels is not None and len(self.labels) != len(self):
            raise ValueError(f"There are {len(self)} tasks but {len(self.labels)} labels.")

    @classmethod
    def from_data(cls, values: Any, groups: Any, *, bins: Any, population: bool = False) -> "Tasks":
        """One histogram for each group of rows, in the sorted order of the groups' labels.

        Samples give no upper bound on the TV of continuous distributions, so every result for
        these tasks is about the binned outcome.

        Args:
            values: One number for each row.
            groups: The label of each row's task. Groups may differ in size and come in any order.
            bins: The increasing interior edges. Bins are closed on the left, and the outer two are
                open-ended.
            population: As in `Tasks`.
        """
        labels, edges, counts = count_by_group(values, groups, bins)
        shares = dist.Categorical(probs=counts / counts.sum(1, keepdims=True), validate_args=False)
        tasks = cls(shares, population=population, labels=labels)
        tasks.edges, tasks.counts = edges, counts
        return tasks

    @property
    def components(self) -> Any:
        """The tasks' distributions, as they were given."""
        return self.barycenter.components

    @property
    def weights(self) -> jax.Array:
        """The weights, which sum to one."""
        return self.barycenter.weights

    def unlabelled(self) -> "Tasks":
        """The same tasks with no labels, so that new labels cause no new compilation."""
        tasks = copy.copy(self)
        tasks.labels = None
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
        return (self.barycenter, self.edges, self.counts), (self.population, self.labels)

    @classmethod
    def tree_unflatten(cls, settings: tuple[Any, ...], arrays: tuple[Any, ...]) -> "Tasks":
        tasks = object.__new__(cls)
        tasks.barycenter, tasks.edges, tasks.counts = arrays
        tasks.population, tasks.labels = settings
        return tasks


def require_tasks(name: str, value: Any) -> Tasks:
    """An argument that must be `Tasks`."""
    if not isinstance(value, Tasks):
        raise TypeError(
            f"{name} must be jb.Tasks, but got {type(value).__name__}. Wrap it: jb.Tasks(...)."
        )
    return value
