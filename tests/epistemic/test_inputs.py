"""Bad input gets a clear error or, when traced, NaN and a status."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jaxbound as jb
from tests.epistemic import finite

PROBS = np.array([[0.5, 0.3, 0.2], [0.2, 0.2, 0.6], [0.1, 0.8, 0.1]])
P = finite.categorical(np.array([0.3, 0.3, 0.4]))
X, GROUPS = pd.Series([0.0, 1, 3, 2, 7, 4]), pd.Series(list("aaabbb"))


def normals(*shape, event=0):
    return dist.Normal(np.zeros(shape), 1.0).to_event(event)


def decomposition():
    return jb.decompose(P, finite.tasks(PROBS), finite.tasks(PROBS[::-1] * 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: finite.tasks(PROBS, [1, 1]), "one entry for each of the 3"),
        (lambda: finite.tasks(PROBS, np.ones((3, 1))), "weights must be one-dim"),
        (lambda: finite.tasks(PROBS, [1, -1, 1]), "weights must be finite and non-negative"),
        (lambda: finite.tasks(PROBS, [0, 0, 0]), "cannot all be zero"),
        (lambda: finite.tasks(PROBS, [1, np.nan, 1]), "weights must be finite"),
        (lambda: finite.tasks(PROBS * [[1], [np.nan], [1]]), r"components\[1\].*NaN"),
        (lambda: finite.tasks(PROBS, labels="ab"), "3 tasks but 2 labels"),
        (lambda: jb.Tasks([]), "at least one"),
        (lambda: finite.tasks(PROBS[:0]), "at least one"),
        (
            lambda: jb.decompose(finite.categorical(PROBS[0] * np.nan), finite.tasks(PROBS)),
            "predictor",
        ),
        (lambda: jb.decompose(finite.categorical(np.ones(2) / 2), finite.tasks(PROBS)), "outcomes"),
        (lambda: jb.decompose(finite.categorical(PROBS), finite.tasks(PROBS)), "batch shape"),
        (
            lambda: jb.decompose(normals(1, event=1), jb.Tasks(normals(3, 2, event=1))),
            "event shapes",
        ),
        (
            lambda: jb.decompose(normals(2, event=1), jb.Tasks(normals(3, 2, event=1))),
            "key is needed",
        ),
        (lambda: jb.decompose(normals(4), jb.Tasks(normals(3, 2))), "do not broadcast"),
        (lambda: decomposition().margin(0.1, "median"), "method must be one of"),
        (lambda: decomposition().margin(0.1, confidence=95), "confidence must be strictly"),
        (lambda: decomposition().margin(0.1, "published", confidence=0.9), "no guarantee"),
        (lambda: decomposition().tail_probability(np.nan), "margin must be finite"),
        (lambda: jb.binned(dist.Normal(), [1, 0]), "strictly increasing"),
        (lambda: jb.binned(P, [1]), "3 categories but the tasks have 2 bins.*categories="),
        (lambda: jb.Tasks.from_rows({"a": X, "b": [1]}, X, GROUPS, at=[[0, 0]]), "one length"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jb.Tasks.from_data(x, GROUPS, bins=[2]),
        lambda x: jb.Tasks.from_rows(x, X, GROUPS, at=[0]),
        lambda x: jb.Tasks.from_rows({"a": x}, X, GROUPS, at={"a": [0]}),
        lambda x: jb.NormalInverseGamma([0]).update(x, X),
        lambda x: jb.predictive(lambda d: dist.Normal(d["a"] + d["b"]), {"a": x, "b": X}),
        lambda x: jb.density_ratio({"a": x, "b": X}, {"a": X, "b": X}, key=jax.random.key(0)),
    ],
)
def test_pandas_columns_in_different_orders_are_refused(call):
    with pytest.raises(ValueError, match="same index labels in different orders"):
        call(X[::-1])


def test_a_series_of_weights_follows_the_labels():
    weights = pd.Series({"b": 9.0, "a": 1.0})
    tasks = jb.Tasks(normals(2), weights, labels="ab")
    for found in (tasks, tasks.reweighted(weights)):
        np.testing.assert_allclose(found.weights, [0.1, 0.9], rtol=1e-6)


def test_a_dict_of_covariates_is_matched_by_name():
    named = jb.Tasks.from_rows({"a": X, "b": X**2}, X**3, GROUPS, at={"b": [4], "a": [2]})
    plain = jb.Tasks.from_rows(np.column_stack([X, X**2]), X**3, GROUPS, at=[[2, 4]])
    np.testing.assert_array_equal(named.components.loc, plain.components.loc)


@pytest.mark.parametrize("delta", [0, 1, -0.1, 1.5, np.nan, [0.1, 2]])
def test_delta_must_be_a_level(delta):
    with pytest.raises(ValueError, match="delta must be strictly between 0 and 1"):
        decomposition().margin(delta)


def test_types():
    with pytest.raises(TypeError, match=r"source must be jb\.Tasks"):
        jb.decompose(P, finite.categorical(PROBS))
    with pytest.raises(TypeError, match="predictor must be a numpyro distribution"):
        jb.decompose(PROBS[0], finite.tasks(PROBS))


def test_traced_bad_values_spoil_only_their_own_batch_element():
    def margins(logits, weights, delta):
        d = jb.decompose(dist.CategoricalLogits(logits), finite.tasks(PROBS, weights))
        values = jnp.stack(
            [d.margin(delta, m) for m in ("quantile", "cvar", "cantelli", "published")]
        )
        return values, (values, d.status)

    logits = np.outer([0, np.nan, 0, 0, 0], np.ones(3))
    weights = np.array([[1, 1, 1], [1, 1, 1], [1, -1, 1], [0, 0, 0], [1, 1, 1.0]])
    deltas = np.array([0.3, 0.3, 0.3, 0.3, 1.5])
    run = jax.jit(jax.vmap(jax.jacrev(margins, has_aux=True)))
    slopes, (values, status) = run(logits, weights, deltas)
    assert np.isfinite(values[0]).all() and np.isfinite(slopes[0]).all()
    assert np.isnan(values[1:]).all() and np.isnan(slopes[1:]).all()
    weights_bit = jb.Status.INVALID_WEIGHTS
    assert status.tolist() == [0, jb.Status.INVALID_PARAMETERS, weights_bit, weights_bit, 0]


def test_new_levels_and_labels_do_not_compile():
    decomposition().margin(0.5)
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for delta in (0.05, 0.1, 0.2):
        jb.decompose(P, finite.tasks(PROBS), finite.tasks(PROBS, labels="xyz")).margin(delta)
    assert not [name for name in events if "compile" in name]


def test_an_outcome_that_float32_would_blur_is_refused():
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    with pytest.raises(ValueError, match="too far from zero"):
        jb.Tasks.from_rows(x, y + 1e8, np.arange(40) % 4, at=[0.0, 1.0])
    with pytest.raises(ValueError, match="too far from zero"):
        jb.NormalInverseGamma([1e8]).update(np.ones(40), y + 1e8)


def test_groups_of_one_row_keep_their_scale_under_a_faint_prior():
    x, y = np.random.default_rng(0).normal(size=(2, 400))
    scales = [
        jb.Tasks.from_rows(x, y, np.arange(400), at=[0.0], prior_rows=rows).components.scale.mean()
        for rows in (1e-3, 1e-8)
    ]
    np.testing.assert_allclose(scales, 1, rtol=0.1)


def test_the_regression_matches_columns_by_name():
    x = pd.DataFrame({"a": [1.0, 0, 2], "b": [0.0, 1, 5]})
    posterior = jb.NormalInverseGamma([0.0, 0.0]).update(x, [1.0, -2, 0])
    assert jax.tree.structure(posterior) == jax.tree.structure(jb.NormalInverseGamma([0.0, 0.0]))
    expected = x.to_numpy() @ np.asarray(posterior.loc)
    np.testing.assert_allclose(posterior.predictive(x[["b", "a"]]).loc, expected, rtol=1e-5)
    assert posterior.predictive(x.loc[2, ["b", "a"]]).loc == pytest.approx(expected[2], rel=1e-5)


def test_tasks_of_no_weight_do_not_count():
    lone = jb.Tasks(finite.categorical(PROBS), [1, 0, 0])
    with pytest.raises(ValueError, match="One task"):
        jb.bootstrap(P, lone, key=jax.random.key(0))
    locs = np.append([0, 1], np.linspace(-3000, 3000, 1000))
    found = jb.variability(jb.Tasks(dist.Normal(locs), np.arange(1002) < 2))
    assert found.lower == pytest.approx(0.382925**2 / 4, rel=2e-3)


@pytest.mark.parametrize(
    "function", [jb.least_epsilon, functools.partial(jb.decompose, dist.Normal())]
)
@pytest.mark.parametrize("laws", [dist.Poisson(np.ones(2)), dist.Normal(np.zeros(2))])
def test_histograms_are_only_compared_with_histograms(function, laws):
    histograms = jb.Tasks.from_data(np.arange(40.0), np.arange(40) % 2, bins=[10.0, 20.0])
    with pytest.raises(ValueError, match="same bins"):
        function(histograms, jb.Tasks(laws))


def test_least_epsilon_does_not_read_codes_as_counts():
    coded = jb.Tasks.from_data(list("abca"), [0, 0, 1, 1], categories=list("abc"))
    with pytest.raises(ValueError, match="must be Categorical"):
        jb.least_epsilon(coded, jb.Tasks(dist.Poisson(np.ones(2))))
