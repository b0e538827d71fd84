"""No sound bound is violated on random finite problems, whose probabilities are enumerated."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxbound as jb
from tests.epistemic import finite

TASKS, OUTCOMES, SLACK = 6, 5, 3e-6
DELTAS = np.array([0.02, 0.1, 0.25, 0.5, 0.9])
SOUND = ("quantile", "cvar", "cantelli", "markov")


@st.composite
def problems(draw):
    """Source and target share some tasks. Weights may be zero or tied, and tasks may be sparse."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    centre, spread = rng.dirichlet(np.ones(OUTCOMES)), draw(st.sampled_from([0.02, 0.3, 1]))
    shape = np.full(OUTCOMES, draw(st.sampled_from([0.1, 1, 10])))
    source, other, models = (1 - spread) * centre + spread * rng.dirichlet(shape, (3, TASKS))
    target = np.where(np.arange(TASKS)[:, None] < draw(st.integers(0, TASKS)), source, other)
    weights = st.lists(st.integers(0, 4), min_size=TASKS, max_size=TASKS).filter(any).map(np.array)
    old, new = draw(weights), draw(weights)
    posterior, ideal = rng.dirichlet(np.full(TASKS, 0.5), 2)
    return source, old / old.sum(), target, new / new.sum(), models, posterior, ideal


def on_problems(test):
    return settings(max_examples=150, deadline=None, derandomize=True)(given(problems())(test))


@jax.jit
def solve(source, old, target, new, models, posterior, ideal):
    """The predictor and the best approximation are two mixtures of the same few models."""
    source = finite.tasks(source, old, population=True)
    target = finite.tasks(target, new, population=True)
    predictor, best = (jb.Mixture(finite.categorical(models), w) for w in (posterior, ideal))
    d, alone = (jb.decompose(predictor, source, t, best=best) for t in (target, None))
    bounds = [
        jb.parameter_convergence(finite.categorical(posterior), finite.categorical(ideal)),
        jb.expected_convergence(predictor, best),
    ]
    radius = {model: jb.least_epsilon(source, target, model) for model in ("task", "law")}
    by_task = jb.neighbourhood(alone, radius["task"])
    by_law = jb.neighbourhood(alone, radius["law"], "law")
    bayes = jb.bayesian_transfer(alone, bounds[0])
    margins = {
        "Theorem 1": [d.margin(DELTAS, method) for method in SOUND],
        "Theorem 2": [d.margin(DELTAS, method, learner_view=True) for method in SOUND],
        "Corollary 1": [jb.bayesian_transfer(d, c).margin(DELTAS, "markov") for c in bounds],
        "Corollary 2": [by_task.margin(DELTAS), by_task.margin(DELTAS, "diameter")],
        "Corollary 3": [by_law.margin(DELTAS, method) for method in SOUND],
        "Corollary 4": [jb.neighbourhood(bayes, by_task.epsilon).margin(DELTAS, "diameter")],
        "Corollary 5": [jb.neighbourhood(bayes, by_law.epsilon, "law").margin(DELTAS, "markov")],
    }
    nested = jb.neighbourhood(alone, 1.0, "law", beta=jb.beta(source, target), nested=True)
    return {
        "d": d,
        "margins": margins,
        "tails": [x.tail_probability(DELTAS, method) for method in SOUND for x in (d, by_law)],
        "inverse": [d.tail_probability(d.margin(DELTAS, m) + 1e-6, m) for m in SOUND],
        "no shift": alone.margin(DELTAS, "markov"),
        "nested": nested.margin(DELTAS, "markov"),
        "losses": jb.loss_margins(d, 0.25),
        "bounds": [bound.value for bound in bounds],
        "radius": radius,
        "task margins": by_task.task_margins,
        "V": jb.variability(target),
        "source V": jb.variability(source).lower,
        "beta": jb.beta(source, target),
        "diameter": jb.diameter(source),
        "bounded": jb.boundedness(source),
    }


def solved(problem):
    return jax.tree.map(np.asarray, solve(*problem))


def exceedance(values, weights, margins):
    return (values > np.asarray(margins)[..., None] + SLACK) @ weights - SLACK


@on_problems
def test_margins_and_tails(problem):
    source, old, target, new, models, posterior, _ = problem
    out, errors = solved(problem), finite.tv(posterior @ models, target)
    for name, margins in out["margins"].items():
        assert (exceedance(errors, new, margins) <= DELTAS).all(), name
    assert (exceedance(errors, new, DELTAS) <= out["tails"]).all()
    spread = finite.tv(new @ target, target)
    assert (exceedance(spread, new, (out["d"].dispersion / DELTAS) ** 0.5) <= DELTAS).all()
    assert (np.array(out["inverse"]) <= DELTAS + 1e-4).all()
    assert (exceedance(finite.tv(posterior @ models, source), old, out["no shift"]) <= DELTAS).all()
    if (source == target).all() and (old > 0).all():
        assert (exceedance(errors, new, out["nested"]) <= DELTAS).all()
    # The population's quantile is the least margin there is.
    assert (exceedance(errors, new, out["margins"]["Theorem 1"][0] - 1e-5) > DELTAS - 1e-5).all()


@on_problems
def test_definitions(problem):
    source, old, target, new, models, posterior, ideal = problem
    out, p, best = solved(problem), posterior @ models, ideal @ models
    d, alive, gaps = out["d"], source[old > 0], finite.tv(target[new > 0, None], source[old > 0])
    bias = finite.tv(best, old @ source)
    same = (source == target).all(1)
    pairs = [
        (d.errors, finite.tv(p, target)),
        (d.bias, bias),
        (d.convergence, finite.tv(p, best)),
        (d.shift, finite.tv(old @ source, new @ target)),
        (d.learner_shift, finite.tv(best, new @ target) - bias),
        ([out["V"].lower, out["V"].upper], finite.variability(target, new)),
        (out["diameter"], finite.tv(alive[:, None], alive).max()),
        (out["radius"]["task"], gaps.min(1).max()),
        (out["bounds"], [finite.tv(posterior, ideal), posterior @ finite.tv(best, models)]),
        (out["bounded"].first_order, min(old[old > 0].min(), 1 - old.max())),
        (out["bounded"].second_order, alive[alive > 0].min()),
    ]
    if (finite.tv(source[:, None], np.vstack([source, target])) < 1e-5).sum() == TASKS + same.sum():
        pairs.append((out["radius"]["law"], 1 - np.minimum(old, new) @ same))
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=SLACK)


@on_problems
def test_lemmas(problem):
    source, old, target, new, models, posterior, _ = problem
    out, p = solved(problem), posterior @ models
    d, radius = out["d"], out["radius"]
    nearest = np.where(old > 0, finite.tv(target[:, None], source), 2).argmin(1)
    reach = out["diameter"] + radius["task"] + 1e-9
    inequalities = {
        "Lemma 4": (finite.tv(p, old @ source), d.bias + d.convergence),
        "Lemma 5": (finite.tv(p, new @ target), d.bias + d.convergence + d.learner_shift),
        "Lemma 6": (d.convergence, min(out["bounds"])),
        "Lemma 8": (d.shift, out["diameter"] + radius["task"]),
        "Lemma 10": (d.shift, radius["law"]),
        "Proposition 1": (d.learner_shift, d.shift),
        "Lemma 9": (out["V"].upper, out["beta"] * (out["source V"] + reach**2)),
        "V ≤ M2": (out["V"].upper, d.dispersion),
        "M2 ≤ rV": (d.dispersion, (OUTCOMES - 1) * out["V"].upper),
        "each task": (d.errors * (new > 0), out["task margins"][nearest]),
    }
    for name, (smaller, larger) in inequalities.items():
        assert np.all(smaller <= larger + SLACK), name


@on_problems
def test_other_losses(problem):
    _, _, target, new, models, posterior, _ = problem
    margins, p = solved(problem)["losses"], posterior @ models
    squared = 1 - np.sqrt(p * target).sum(1)
    np.testing.assert_allclose(margins.aleatoric, stats.entropy(target, axis=1), atol=1e-5)
    exceeded = (
        (np.abs(p - target).sum(1) > margins.l1 + SLACK)
        | (squared > np.minimum(margins.squared_hellinger, margins.hellinger**2) + SLACK)
        | (-target @ np.log(p) > margins.cross_entropy() + 1e-5)
    )
    assert exceeded @ new <= 0.25 + SLACK
