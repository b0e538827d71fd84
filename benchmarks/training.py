"""A training step on the margin, beside a hand-written Monte Carlo step on numpyro.

The baseline estimates only C, the one term with a gradient, on fresh draws from the barycenter or
on reparameterised draws from the predictor, whichever is faster. We time it on 8,192 points and
scale that to the points that reach our gradient's error. It is never asked for an error below 1e-3.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from jax.flatten_util import ravel_pytree

import jaxbound as jb
from benchmarks.timing import header, once, race, row
from benchmarks.training_cases import KEY, START, compilations, identical_tasks, normal

TASKS, POINTS, REPEATS = 256, 8192, 12
ADAM = optax.adam(0.01)


def family(params):
    return normal(params).to_event(params["mean"].ndim)


def problem(dims):
    """The tasks' parameters, and those of a predictor that is still some way from them."""
    rng, event = np.random.default_rng(0), (dims,) * (dims > 1)
    means = rng.normal(0, 0.7, (TASKS, *event)) / dims**0.5
    tasks = {"mean": means, "log_scale": rng.normal(0, 0.2, means.shape) / dims**0.5}
    params = {"mean": np.full(event, 0.5 / dims**0.5), "log_scale": np.zeros(event)}
    return jax.tree.map(jnp.float32, (tasks, params))


def by_hand(tasks, from_tasks, params, key):
    """TV(p, q) = E_q (1 - p/q)₊ = E_p (1 - q/p)₊, for the predictor p and the barycenter q."""
    components = normal(tasks).to_event(params["mean"].ndim)
    if from_tasks:
        which_key, draw_key = jax.random.split(key)
        which = jax.random.randint(which_key, (POINTS,), 0, TASKS)
        x = normal(jax.tree.map(lambda a: a[which], tasks)).sample(draw_key)
    else:
        x = family(params).sample(key, (POINTS,))
    log_q = jax.nn.logsumexp(components.log_prob(x[:, None]), 1) - jnp.log(TASKS)
    log_ratio = (family(params).log_prob(x) - log_q) * (1 if from_tasks else -1)
    return jax.nn.relu(1 - jnp.exp(log_ratio)).mean()


def step_on(loss):
    """One step of Adam. It also returns the loss and the flat gradient."""

    @jax.jit
    def step(params, state, given):
        value, grad = jax.value_and_grad(loss)(params, given)
        updates, state = ADAM.update(grad, state)
        return optax.apply_updates(params, updates), state, value, ravel_pytree(grad)[0]

    return step


def compare(dims):
    tasks, params = problem(dims)
    source = jb.Tasks(normal(tasks).to_event(params["mean"].ndim))
    keys, state = list(jax.random.split(KEY, 4 * REPEATS)), ADAM.init(params)
    losses = {
        "margin_loss": lambda params, key: jb.margin_loss(family(params), source, key=key),
        "margin_loss, traced tasks": lambda params, a: jb.margin_loss(
            family(params), a[0], key=a[1]
        ),
        "prepare_margin": lambda params, margin: margin(family(params)),
        "q": functools.partial(by_hand, tasks, True),
        "p": functools.partial(by_hand, tasks, False),
    }
    prepared = [jb.prepare_margin(source, key=key) for key in keys[:REPEATS]]
    inputs = {"margin_loss": keys[:REPEATS], "prepare_margin": prepared, "q": keys, "p": keys}
    inputs["margin_loss, traced tasks"] = [(source, key) for key in keys[:REPEATS]]
    steps = {name: functools.partial(step_on(loss), params, state) for name, loss in losses.items()}
    first = {name: once(functools.partial(steps[name], inputs[name][0])) for name in steps}
    grads = {name: np.array([steps[name](a)[3] for a in inputs[name]]) for name in steps}
    errors = {name: np.sqrt(g.var(0, ddof=1).sum()) for name, g in grads.items()}
    for name, g in grads.items():  # The spread is the whole error only if the means agree.
        noise = np.hypot(errors[name] / len(g) ** 0.5, errors["q"] / len(keys) ** 0.5)
        assert np.linalg.norm(g.mean(0) - grads["q"].mean(0)) <= 3 * noise, name
    times = race({name: functools.partial(steps[name], inputs[name][0]) for name in steps})
    for name in list(losses)[:-2]:
        goal = max(errors[name], 1e-3)
        baseline = float(min(times[side] * (errors[side] / goal) ** 2 for side in "pq"))
        cells = 1000 * times[name], 1000 * baseline, baseline / times[name], first[name]
        row(dims, name, f"{errors[name]:.1g}", *cells)


def calls():
    histograms = identical_tasks(0, rows=50, count=100)
    normals = jb.Tasks(dist.Normal(jnp.linspace(-1, 1, 100), 1.0))
    for name, tasks in (("histograms", histograms), ("normals", normals)):
        eager = {
            "margin_loss": functools.partial(jb.margin_loss, normal(START), tasks),
            "fit": functools.partial(jb.fit, normal, START, tasks, key=KEY),
        }
        for function, call in eager.items():
            jax.clear_caches()
            row(name, function, once(call), 1000 * race({0: call})[0])

    step = step_on(lambda params, delta: jb.margin_loss(normal(params), histograms, delta=delta))
    params = jax.tree.map(jnp.float32, START)
    state = ADAM.init(params)
    with compilations() as compiled:
        for delta in np.linspace(0.05, 0.5, 1000, dtype=np.float32):
            params, state, *_ = step(params, state, delta)
    print(f"\nCompilations in 1,000 steps, each with a new delta: {len(compiled)}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--no-calls", action="store_true", help="leave out the eager calls")
    args = parser.parse_args(argv)
    columns = "d", "loss", "gradient error", "step, ms", "by hand, ms", "ratio", "first call, s"
    header(f"A step of Adam on {TASKS} normal tasks, at equal gradient error", *columns)
    for dims in args.dims:
        compare(dims)
    if not args.no_calls:
        header("Eager calls on 100 tasks", "tasks", "function", "first, s", "repeated, ms")
        calls()


if __name__ == "__main__":
    main()
