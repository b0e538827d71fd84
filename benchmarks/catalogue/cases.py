"""What a case is, and the inputs and baselines that several cases share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import jaxbound as jb

KEY = jax.random.key(17)
EDGES = np.linspace(-2.5, 2.5, 11)
POINTS = 2048
ALL, NO_GRADIENT, HOST = ("eager", "jit", "grad", "vmap"), ("eager", "jit", "vmap"), ("eager",)


class Job(NamedTuple):
    """`function(*args)` and `baseline()` give the same numbers, to within `tolerance`."""

    function: Callable
    args: tuple
    baseline: Callable
    tolerance: float = 1e-4


class Case(NamedTuple):
    """`name` lists the functions that it times, and may end in a note in brackets."""

    name: str
    small: int
    usual: int
    unit: str
    against: str
    forms: tuple[str, ...]
    costly: bool
    build: Callable[[int], Job]

    @property
    def functions(self):
        return self.name.split(" (")[0].split(", ")


class Sampled(NamedTuple):
    """Plain Monte Carlo for the first few of our numbers. Its time is scaled up to all of them."""

    mean: Any
    variance: Any
    points: int = POINTS


def case(name, small, usual, unit, against, forms=ALL, costly=False):
    """Makes a `Case` of a function from a size to a `Job`."""
    return functools.partial(Case, name, small, usual, unit, against, forms, costly)


def value_of(result):
    return result.value if isinstance(result, jb.Estimate) else result


def compiled(function, *args):
    """A baseline under `jit`."""
    return functools.partial(jax.jit(function), *jax.device_put(args))


def monte_carlo(terms, *args):
    """A baseline from `terms(key, *args)`, whose first axis has `POINTS` independent terms."""

    def moments(*args):
        values = terms(*args)
        return values.mean(0), values.var(0)

    call = compiled(moments, KEY, *args)
    return lambda: Sampled(*call())


def uniform(seed, low, high, *shape):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def log_mean(components, x):
    """The log density of an equal mixture, as numpyro's `MixtureSameFamily` computes it."""
    logs = components.log_prob(x[:, None])
    return jax.nn.logsumexp(logs, 1) - jnp.log(logs.shape[1])


def draw_mixture(key, family, *params, count=POINTS):
    """Draws from an equal mixture, each from one chosen component."""
    pick_key, draw_key = jax.random.split(key)
    chosen = jax.random.randint(pick_key, (count,), 0, len(params[0]))
    return family(*(a[chosen] for a in params)).sample(draw_key)


def grouped_rows(tasks, centre=0.0, rows=60):
    """Logistic outcomes around a location for each group, in no order, and their groups."""
    rng = np.random.default_rng([tasks, int(100 * centre)])
    groups = rng.permutation(tasks * rows) % tasks
    return rng.logistic(rng.normal(centre, 0.5, tasks)[groups], 0.6), groups


@functools.cache
def histograms(tasks, centre=0.0):
    """Tasks in 12 bins, and their table of shares."""
    found = jb.Tasks.from_data(*grouped_rows(tasks, centre), bins=EDGES).unlabelled()
    return found, found.counts / found.counts.sum(1, keepdims=True)


def bin_masses(loc, scale, cdf=expit):
    return np.diff(cdf((EDGES - loc) / scale), prepend=0, append=1)


def distance(p, q):
    return np.abs(p - q).sum(-1) / 2


def cantelli(shares, source, target, delta=0.1):
    """The Cantelli margin of a predictor's `shares`, from a barycenter and a table of tasks."""
    centre = target.mean(0)
    spread = distance(target, centre)
    alpha = spread.mean() + spread.std() * np.sqrt(1 / delta - 1)
    return distance(shares, source) + distance(source, centre) + alpha
