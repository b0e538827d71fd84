"""Conjugate Bayesian linear regression, the learner of the paper's experiments."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import constraints

from jaxbound.core import (
    FINITE,
    POSITIVE,
    Status,
    as_floats,
    by_label,
    check_row_order,
    column_names,
    is_concrete,
    poison,
)
from jaxbound.core.jaxlib_faults import unfused
from jaxbound.core.log_gamma import log_gamma
from jaxbound.core.staging import in_float64
from jaxbound.epistemic import columns


class NormalInverseGamma(dist.Distribution):
    """A learner for y = xᵀβ + N(0, σ²), with β | σ² ~ N(loc, σ² V) and σ² ~ InverseGamma.

    It is a distribution over the vector (β, log σ²), so `parameter_convergence` takes two of them.

    Args:
        loc: The d prior means of β. A pandas series of them can name the columns.
        covariance: V, a d × d matrix, or a number that multiplies the identity.
        concentration: The shape of the inverse gamma distribution.
        rate: Its scale.
        scale_tril: In place of `covariance`, its Cholesky factor.

    Example:
        >>> prior = jb.NormalInverseGamma(jnp.zeros(2), 1.0, 20.0, 10.0)
        >>> posterior = prior.update([[1.0, 0.5], [0.2, 1.0]], [0.4, 1.1])
        >>> predictor = posterior.predictive([1.0, 1.0])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        "loc": constraints.real_vector,
        "scale_tril": constraints.lower_cholesky,
        "concentration": constraints.positive,
        "rate": constraints.positive,
    }
    support = constraints.real_vector
    # Of the columns that it has learnt from. They are no part of the pytree, which must not change.
    _names: tuple[Any, ...] | None = None

    def __init__(
        self,
        loc: Any,
        covariance: Any = 1.0,
        concentration: Any = 1.0,
        rate: Any = 1.0,
        *,
        scale_tril: Any = None,
    ):
        self.loc = as_floats("loc", loc, ndim=1)
        if hasattr(loc, "iloc") and all(isinstance(name, str) for name in loc.index):
            self._names = tuple(loc.index)
        self.concentration = as_floats("concentration", concentration, ndim=0)
        self.rate = as_floats("rate", rate, ndim=0)
        size = len(self.loc)
        given = as_floats("covariance", covariance if scale_tril is None else scale_tril)
        given = given * np.eye(size) if given.ndim == 0 else given
        if given.shape != (size, size):
            raise ValueError(f"covariance must be {size} × {size}, but has shape {given.shape}.")
        host = np.asarray(given) if scale_tril is None and is_concrete(given) else np.eye(1)
        if not np.abs(host - host.T).max() <= 1e-4 * np.abs(host).max():
            raise ValueError("covariance must be finite and symmetric.")
        self.scale_tril = jnp.linalg.cholesky(given) if scale_tril is None else given
        FINITE.check("loc", self.loc, Status.INVALID_PARAMETERS)
        POSITIVE.check("concentration", self.concentration, Status.INVALID_PARAMETERS)
        POSITIVE.check("rate", self.rate, Status.INVALID_PARAMETERS)
        if is_concrete(self.scale_tril) and not (np.diag(self.scale_tril) > 0).all():
            raise ValueError("covariance must be positive definite.")
        super().__init__((), (size + 1,), validate_args=False)

    @property
    def coefficients(self) -> dist.Distribution:
        """The marginal distribution of β, a multivariate Student-t."""
        scale = jnp.sqrt(self.rate / self.concentration) * self.scale_tril
        return dist.MultivariateStudentT(2 * self.concentration, self.loc, scale)

    def update(self, x: Any, y: Any, *, learn_variance: bool = True) -> "NormalInverseGamma":
        """The posterior after rows `x`, n × d, with outcomes `y`. No intercept is added.

        Later tables are matched by column name, here and in `predictive`. The names do not survive
        `jit`, `device_get` or any other function of pytrees. Columns are then read in order.

        With `learn_variance=False` the distribution of σ² stays as it is. That is the paper's
        learner, for whom it describes how σ² varies between tasks.
        """
        check_row_order(x=x, y=y)
        x, names = self._in_order(x), self._names or _names_of(x)
        is_matrix = isinstance(x, np.ndarray | jax.Array) and x.ndim == 2
        x = as_floats("x", x if is_matrix or not is_concrete(x) else columns.matrix("x", x), ndim=2)
        given = columns.numbers("y", y) if is_concrete(y) else y
        y = as_floats("y", given, ndim=1)
        if x.shape != (len(y), len(self.loc)):
            raise ValueError(f"x must have shape {(len(y), len(self.loc))}, but has {x.shape}.")
        status = FINITE.check("x", x, Status.INVALID_DATA)
        status |= FINITE.check("y", y, Status.INVALID_DATA)
        prior = self.loc, self.scale_tril, self.concentration, self.rate
        posterior = NormalInverseGamma(**_update(prior, x, y, float(learn_variance), status))
        if is_concrete(posterior.rate, posterior.concentration) and learn_variance:
            variance = float(posterior.rate) / float(posterior.concentration)
            columns.check_digits("y", given, variance**0.5)
        posterior._names = names
        return posterior

    def _in_order(self, x: Any) -> Any:
        if not (self._names and (names := _names_of(x))):
            return x if column_names(x) else by_label("x", x, self._names)
        if set(names) != set(self._names):
            raise ValueError(f"x must have the columns {[*self._names]}, but has {[*names]}.")
        return {n: x[n] for n in self._names} if isinstance(x, Mapping) else x[[*self._names]]

    def predictive(self, x: Any) -> dist.Distribution:
        """The Student-t distribution of y at `x`, whose last axis has d entries."""
        x = self._in_order(x)
        x = as_floats("x", columns.matrix("x", x) if isinstance(x, Mapping) else x)
        if x.shape[-1:] != self.loc.shape:
            raise ValueError(f"x must end in an axis of size {len(self.loc)}, not {x.shape}.")
        spread = 1 + (_matmul(x, self.scale_tril) ** 2).sum(-1)
        scale = jnp.sqrt(self.rate / self.concentration * spread)
        return dist.StudentT(2 * self.concentration, _matmul(x, self.loc), scale)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws of (β, log σ²)."""
        variance_key, beta_key = jax.random.split(key)
        gamma = jax.random.loggamma(variance_key, self.concentration, (*sample_shape, 1))
        log_variance = jnp.log(self.rate) - gamma
        noise = jax.random.normal(beta_key, (*sample_shape, len(self.loc)))
        beta = self.loc + jnp.exp(log_variance / 2) * _matmul(noise, self.scale_tril.T)
        return jnp.concatenate([beta, log_variance], -1)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        """The log density of (β, log σ²)."""
        return _log_prob(value, self.loc, self.scale_tril, self.concentration, self.rate)


def _names_of(x: Any) -> tuple[Any, ...] | None:
    """The names of a table's columns, unless they only count them."""
    names = column_names(x)
    return None if names == tuple(range(len(names or ()))) else names


@jax.jit
def _log_prob(*args: Any) -> jax.Array:
    """In float64, since terms that grow with the number of rows cancel."""

    def log_prob(value: Any, loc: Any, scale_tril: Any, a: Any, b: Any) -> jax.Array:
        gap, log_variance, size = value[..., :-1] - loc, value[..., -1], len(loc)
        whiten = solve_triangular(scale_tril, jnp.eye(size), lower=True)
        squares = (_matmul(gap, whiten.T) ** 2).sum(-1)
        constant = a * jnp.log(b) - log_gamma(a) - size / 2 * np.log(2 * np.pi)
        constant -= jnp.log(jnp.diag(scale_tril)).sum()
        return constant - (a + size / 2) * log_variance - (b + squares / 2) * jnp.exp(-log_variance)

    return in_float64(log_prob, *args)


def _matmul(a: Any, b: Any) -> jax.Array:
    return unfused(jnp.matmul(a, b, precision="highest"))


@jax.jit
def _update(prior: Any, x: jax.Array, y: jax.Array, learns: Any, status: Any) -> dict[str, Any]:
    """The posterior's parameters. `learns` is 0 to leave those of σ² as they are, and else 1."""

    def update(prior: Any, x: jax.Array, y: jax.Array) -> dict[str, Any]:
        loc, scale_tril, concentration, rate = prior
        rest, identity = y - _matmul(x, loc), jnp.eye(len(loc))
        precision = identity + scale_tril.T @ _matmul(x.T, x) @ scale_tril
        # Factoring the precision as U Uᵀ, with U upper triangular, leaves V's factor lower.
        upper = jnp.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1]
        root = solve_triangular(upper, identity).T
        step = root @ (root.T @ (_matmul(rest, x) @ scale_tril))
        residuals = rest - _matmul(x, scale_tril @ step)
        return {
            "loc": loc + scale_tril @ step,
            "scale_tril": scale_tril @ root,
            "concentration": concentration + learns * len(y) / 2,
            "rate": rate + learns * (residuals @ residuals + step @ step) / 2,
        }

    return poison(in_float64(update, prior, x, y), status)
