"""Posterior predictives: the mixture of a likelihood over parameter draws."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.autoguide import AutoContinuous, AutoLaplaceApproximation

from jaxbound.core import check_row_order, is_concrete, need_key, whole_number
from jaxbound.distributions.boxes import box
from jaxbound.distributions.mixture import Mixture, mixture_of_draws

_FITTED_GUIDE = "Pass the guide that SVI fitted, with the result of that run."


def predictive(
    likelihood: Callable[..., Any],
    draws: Any,
    *,
    site: str | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    new_task: str | Collection[str] = (),
    guide: Callable[..., Any] | None = None,
    num_draws: int = 1000,
    key: jax.Array | None = None,
) -> Mixture:
    """The posterior predictive (1/S) Σₛ likelihood(drawₛ), from a function or a numpyro model.

    Args:
        likelihood: Maps one draw, a dict of arrays, to the distribution of an observation. With
            `site`, it is a numpyro model.
        draws: A dict of arrays whose leading axis indexes the S draws, or an `MCMC` that has run.
            With `guide`, the result of `SVI.run` or its parameters.
        site: The name of the model's observed site. Its batch axes become covariate points.
        args: The arguments to call the model and the guide with. They say what to predict.
        kwargs: Their keyword arguments.
        new_task: The latent sites that belong to a task, or the name of their plate. They are drawn
            afresh given each draw of the others, which predicts a task that was not seen. List
            every level within a task too, such as a school's classes. By default every site keeps
            its posterior, which predicts a task that was seen.
        guide: An SVI guide to draw from.
        num_draws: How many draws to take from it.
        key: A random key. Only `new_task` and `guide` need one.

    Example:
        >>> draws = {"mean": jnp.array([-0.1, 0.0, 0.2])}
        >>> p = jb.predictive(lambda draw: dist.Normal(draw["mean"], 1.0), draws)
    """
    kwargs, fresh = dict(kwargs or {}), {new_task} if isinstance(new_task, str) else set(new_task)
    if site is None and (fresh or (guide is None and (len(args) or kwargs))):
        raise ValueError("args, kwargs and new_task are for a numpyro model: name its site= too.")
    if fresh or guide is not None:
        guide_key, task_key = jax.random.split(need_key(key, "draw a new task or from a guide"))
    else:
        guide_key = task_key = jax.random.key(0)  # It only fills in outcomes that are discarded.
    params = {}
    if guide is not None:
        params, count = getattr(draws, "params", draws), whole_number("num_draws", num_draws)
        with handlers.block():
            draws = _from_guide(guide, params, count, guide_key, args, kwargs)
    elif hasattr(draws, "losses") and hasattr(draws, "params"):
        raise ValueError("draws is the result of SVI, so pass its guide= too.")
    sampled = hasattr(draws, "get_samples")
    draws = as_draws(draws)
    if site is None:
        return mixture_of_draws(likelihood, draws, None)

    def run(draw: Any, key: jax.Array, *, first_rows: bool = False) -> Any:
        def value(message: Any) -> Any:
            if message["type"] == "plate" and first_rows and message["args"][1] is not None:
                return jnp.arange(message["args"][1])
            if message["type"] == "param":
                return params.get(message["name"], draw.get(message["name"]))
            kept = message["type"] == "sample" and not fresh & _names(message)
            return draw.get(message["name"]) if kept else None

        model = handlers.substitute(handlers.seed(likelihood, key), substitute_fn=value)
        with handlers.block():  # These sites are no part of any model that calls `predictive`.
            trace = handlers.trace(model).get_trace(*args, **kwargs)
        # MCMC holds parameters at their start, and a Bayesian Flax module leaves its own empty.
        constants = {
            name
            for name, message in trace.items()
            if message["type"] == "param" and (sampled or not jax.tree.leaves(message["value"]))
        }
        _check_sites(trace, site, fresh, {*draw, *params, *constants})
        return trace

    if fresh and is_concrete(draws):
        _check_dependants(run, draws, site, fresh)
    keys = jax.random.split(task_key, len(jax.tree.leaves(draws)[0]))
    return mixture_of_draws(lambda keyed: run(*keyed)[site]["fn"], (draws, keys), None)


def _from_guide(guide: Any, params: Any, count: int, key: Any, args: Any, kwargs: Any) -> Any:
    """Draws from a guide, of which none rests on a parameter's untrained start."""
    if isinstance(guide, AutoLaplaceApproximation):
        # Called as a guide, it gives only the mode. Its spread comes from the data it has seen.
        if guide.prototype_trace is None:
            raise ValueError("A Laplace guide must be the one that SVI fitted: it holds the data.")
        return guide.sample_posterior(key, params, sample_shape=(count,))
    own = set()

    def note(message: Any) -> None:
        if message["type"] == "param":
            name = message["name"]
            own.add(name)
            joint = isinstance(guide, AutoContinuous) and name == f"{guide.prefix}_loc"
            if joint and name in params and np.shape(params[name]) != (guide.latent_dim,):
                raise ValueError(f"The guide has other latent sites than in SVI. {_FITTED_GUIDE}")

    noted = handlers.substitute(guide, substitute_fn=note)
    draws = Predictive(noted, params=params, num_samples=count)(key, *args, **kwargs)
    # A new automatic guide takes unobserved outcomes as latent. Their draws can be left out.
    missing, prefix = own - set(params), getattr(guide, "prefix", "auto")
    unfitted = {name: {m for m in missing if m.startswith(f"{name}_{prefix}_")} for name in draws}
    unexplained = missing.difference(*unfitted.values())
    if unexplained or (missing and all(unfitted.values())):
        raise ValueError(f"draws lacks the guide's parameters {sorted(missing)}. {_FITTED_GUIDE}")
    return {name: rows for name, rows in draws.items() if not unfitted[name]}


def _names(message: Any) -> set[str]:
    """The name of a site, and those of its plates."""
    return {message["name"], *(plate.name for plate in message.get("cond_indep_stack", ()))}


def _latent_before(trace: Any, site: str) -> list[Any]:
    """The parameters and the unobserved samples that `site` may depend on."""
    return [
        message
        for message in list(trace.values())[: list(trace).index(site)]
        if message["type"] == "param"
        or (message["type"] == "sample" and not message["is_observed"])
    ]


def _check_sites(trace: Any, site: str, fresh: set[str], known: set[str]) -> None:
    """No site that `site` may depend on can fall back on its prior unless it was asked to."""
    samples = [name for name, message in trace.items() if message["type"] == "sample"]
    if site not in samples:
        raise ValueError(f"site must be one of the model's sample sites, {samples}; got {site!r}.")
    latent = _latent_before(trace, site)
    names = {name for message in latent if message["type"] == "sample" for name in _names(message)}
    if strays := fresh - names:
        raise ValueError(
            f"new_task names {sorted(strays)}, but the latent sites and plates before {site!r} are "
            f"{sorted(names)}."
        )
    if missing := [m["name"] for m in latent if m["name"] not in known and not fresh & _names(m)]:
        raise ValueError(
            f"draws has no values for {missing}. If they belong to a task, list them in new_task."
        )


def _check_dependants(run: Callable[..., Any], draws: Any, site: str, fresh: set[str]) -> None:
    """A site that keeps its posterior would cut `site` off from the fresh ones above it.

    Its distribution shows that by changing with the key. Traced numbers cannot be compared.
    """
    draw = jax.tree.map(lambda a: a[0], draws)

    def kept_parameters(key: jax.Array) -> Any:
        trace = run(draw, key, first_rows=True)  # A subsample must not change.
        latent = [m for m in _latent_before(trace, site) if m["type"] == "sample"]
        return {m["name"]: jax.tree.leaves(box(m["fn"])) for m in latent if not fresh & _names(m)}

    found = jax.vmap(kept_parameters)(jax.random.split(jax.random.key(0), 16))
    if not is_concrete(found):
        return
    if stale := [n for n, rows in found.items() if any(map(_varies, rows))]:
        raise ValueError(
            f"The sites {stale} depend on those in new_task, but would keep the values of a task "
            "that was seen. List them in new_task too."
        )


def _varies(rows: Any) -> bool:
    return not np.allclose(rows, rows[0], atol=0, equal_nan=True)


def as_draws(draws: Any) -> Any:
    """Posterior draws as a pytree of arrays that share a leading axis."""
    if hasattr(draws, "get_samples"):
        draws = draws.get_samples()
    if hasattr(draws, "keys"):  # A dict or a data frame, whose columns may be lists.
        check_row_order(draws=draws)
        columns = ((name, draws[name]) for name in draws)
        draws = {
            k: v if isinstance(v, Mapping) else jnp.asarray(getattr(v, "values", v))
            for k, v in columns
        }
    lengths = {
        jax.tree_util.keystr(path): jnp.shape(leaf)[:1]
        for path, leaf in jax.tree.leaves_with_path(draws)
    }
    if len(set(lengths.values())) != 1 or set(lengths.values()) & {(), (0,)}:
        raise ValueError(
            f"draws must share one non-empty leading axis, but they start with {lengths}."
        )
    return draws
