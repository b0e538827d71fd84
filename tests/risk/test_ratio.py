"""`density_ratio`, with the classifier and the table handling beneath it."""

import re
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import jaxbound as jb
from benchmarks.timing import scratch_mib
from jaxbound.optimize.classifier import predict_folds
from jaxbound.optimize.columns import read_column
from jaxbound.optimize.fence import fit_fence
from jaxbound.optimize.logistic import fit_logistic

KEY = jax.random.key(0)


def frames():
    rng = np.random.default_rng(0)

    def frame(n, shift):
        city = rng.choice(["Oslo", "Lima", "Pune"], n, p=[0.3 + shift / 2, 0.4 - shift / 2, 0.3])
        return pd.DataFrame({"age": rng.normal(40 + 10 * shift, 9, n), "city": city})

    return frame(600, 0), frame(250, 0.4)


def test_the_ratio_is_target_over_source_at_unequal_sizes():
    rng = np.random.default_rng(0)
    ratio = jb.density_ratio(rng.normal(0, 1, 200_000), rng.normal(1, 1, 20_000), key=KEY)
    assert ratio.status == 0
    assert ratio(2.0) == pytest.approx(4.4817, rel=0.03)
    np.testing.assert_allclose(jax.jit(lambda r, x: r(x))(ratio, np.array([2.0])), ratio(2.0), 1e-5)


@pytest.mark.parametrize("n", [150, 30_000])
def test_it_solves_scikit_learns_problem_on_awkward_columns(n):
    rng = np.random.default_rng(1)
    x, in_target = rng.normal(size=(2 * n, 7)), np.arange(2 * n) >= n
    x[n:, :3] += 1.5
    x[:, 3] = x[:, 0] + 1e-3 * x[:, 3]  # Nearly collinear.
    x[:, 4] = np.isin(np.arange(2 * n), [n + 1, n + 2, n + 4])  # Rare, and separable.
    x[:, 5] = rng.standard_cauchy(2 * n)
    x[:, 6] = 3.0
    scaled = StandardScaler().fit_transform(x)
    reference = LogisticRegression(C=4 / 7, solver="newton-cholesky", tol=1e-10).fit(
        scaled, in_target
    )
    x = x * [1, 1e-25, 1e25, 1, 1, 1, 1] + [1.7e9, 0, 0, 0, 0, 0, 0]
    ratio = jb.density_ratio(x[:n], x[n:], key=KEY)
    assert ratio.status == 0
    expected = np.minimum(reference.decision_function(scaled), 30)
    np.testing.assert_allclose(np.log(ratio(x)), expected, atol=0.03, rtol=0.01)


def test_the_nonlinear_model_sees_spread_and_identical_samples_give_one():
    rng = np.random.default_rng(2)
    source, target = rng.normal(0, 1, 30_000), rng.normal(0, 0.5, 30_000)
    ratio = jb.density_ratio(source, target, key=KEY, model="nonlinear")
    assert np.sqrt(np.mean((ratio(source) - 2 * np.exp(-1.5 * source**2)) ** 2)) < 0.08
    assert ratio.status == 0
    linear = jb.density_ratio(source[:500], target[:500], key=KEY)
    assert linear.status == jb.Status.SHIFT_MISSED | jb.Status.RATIO_ERROR_REFUTED
    assert 'model="nonlinear"' in str(linear) and "widened" not in str(linear)
    same = jb.density_ratio(source, source, key=KEY, model="nonlinear")
    np.testing.assert_allclose(same(source), 1, atol=0.05)
    np.testing.assert_allclose(
        jb.density_ratio(source[:500], source[:500], key=KEY)(source), 1, 1e-4
    )


def test_tables_as_users_hold_them_give_the_same_ratio():
    source, target = frames()
    ratio = jb.density_ratio(source, target, key=KEY)
    expected = ratio(source)
    assert np.mean(expected[source["city"].to_numpy() == "Oslo"]) == pytest.approx(5 / 3, rel=0.2)
    np.testing.assert_array_equal(ratio(source[["city", "age"]]), expected)
    np.testing.assert_allclose(ratio(source.iloc[0].tolist()), expected[0], rtol=1e-5)
    start = pd.Timestamp("2020-01-01", tz="UTC")
    forms = [
        lambda frame: frame.iloc[::-1] if frame is target else frame[["city", "age"]],
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_numpy().tolist(),
        lambda frame: frame.convert_dtypes(),
        lambda frame: pd.get_dummies(frame),
        lambda frame: frame.assign(city=frame["city"].map(lambda c: ord(c[0])).astype("category")),
        lambda frame: frame.assign(
            city=pd.Categorical(
                [ord(c[0]) * (1.0 if frame is target else 1) for c in frame["city"]]
            )
        ),
        lambda frame: frame.assign(age=start + pd.to_timedelta(frame["age"], "s")),
        lambda frame: frame.assign(age=frame["age"] + 1_700_000_123_457),
        lambda frame: frame.assign(age=(frame["age"] * 1e5).astype("i8") + 1700000123457000000),
        lambda frame: frame.assign(age=frame["age"] * 1e-50),
        lambda frame: frame.assign(age=frame["age"] * 1e-42),
        lambda frame: frame.assign(age=frame["age"] * 1e50),
        lambda frame: frame.assign(age=frame["age"].map(Decimal)),
    ]
    for form in forms:
        found = jb.density_ratio(form(source), form(target), key=KEY)(form(source))
        np.testing.assert_allclose(found, expected, rtol=1e-3)
    with pytest.raises(ValueError, match="'city' has the category 'Rome'"):
        ratio(source.assign(city="Rome"))


@pytest.mark.parametrize(
    "form",
    [
        lambda days: days.dt.date,
        lambda days: days.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo").astype(object),
        lambda days: days.dt.to_period("D"),
        lambda days: (days - pd.Timestamp(0)).astype(object),
        lambda days: pd.Series(list(days.to_numpy()), dtype=object),
    ],
)
def test_times_held_as_objects_are_seconds(form):
    days = pd.Series(pd.to_datetime([-3, 0, 20_000], unit="D"))
    np.testing.assert_array_equal(read_column("x", form(days)), [-259_200, 0, 1_728_000_000])


@pytest.mark.parametrize(
    ("code", "rows"), [(99_999, slice(1, 2)), (-9999, slice(30)), (1e37, slice(200))]
)
def test_a_code_is_a_category_beside_its_column(code, rows):
    """With the code's column, these tables have the shape of `frames()`."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=850), rng.random(850) < 0.02, np.full(850, 0.1)])
    x[600:, 0] += 0.7
    x[rows, 0] = x[600:][rows, 0] = code
    coded = x[:, 0] == code
    plain = np.column_stack([np.where(coded, np.median(x[~coded, 0]), x[:, 0]), x[:, 1:], coded])
    expected = jb.density_ratio(plain[:600], plain[600:], key=KEY)(plain)
    np.testing.assert_allclose(jb.density_ratio(x[:600], x[600:], key=KEY)(x), expected, rtol=0.01)


def test_values_near_a_code_have_weights_near_its_own():
    rng, levels = np.random.default_rng(0), [0, 1, 2, 99.9]
    source, target = (rng.choice(levels, 2000, p=p) for p in ([0.4, 0.3, 0.2, 0.1], [0.25] * 4))
    ratio = jb.density_ratio(source, np.float32(target), key=KEY)
    np.testing.assert_allclose(ratio(np.array([99, 99.9, np.float32(99.9), 120])), 2.5, rtol=0.15)


def test_the_fence_leaves_a_second_cluster_its_detail():
    x = np.float32(np.random.default_rng(0).normal(100 * (np.arange(1000) % 5 == 0)))[:, None]
    np.testing.assert_allclose(jax.jit(fit_fence)(x, True), [x.min(0), x.max(0)])


def test_the_fence_finds_the_bulk_and_spares_sparse_columns():
    rng = np.random.default_rng(0)
    normal, rank = rng.normal(size=1000), np.arange(1000)
    clean = [
        normal,
        normal,
        normal,
        normal > 0,
        normal > 2.5,
        np.maximum(normal - 1.5, 0),
        rank * 0,
    ]
    far = np.column_stack([rank < count for count in (1, 200, 700, 50, 0, 0, 0)])
    x = np.where(far, 99_999 + 9 * (rank % 2)[:, None] * (far.mean(0) < 0.5), np.transpose(clean))
    fence = jax.jit(fit_fence)(x, True)
    np.testing.assert_allclose(fence.low, np.min(x, 0, where=~far, initial=np.inf), rtol=1e-6)
    np.testing.assert_allclose(fence.high, np.max(x, 0, where=~far, initial=-np.inf), rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.rename(columns={"age": "years"}), r"lacks \['age'\] and adds \['years'\]"),
        (lambda t: t.assign(age=t["age"].mask(t.index == 7)), "'age' has a missing.*row 7"),
        (lambda t: t.assign(age=np.inf), "target_x column 'age'.*infinite"),
        (lambda t: t.assign(city=t["city"].mask(t.index == 3)), "'city' has a missing.*row 3"),
        (lambda t: t.convert_dtypes().mask(t == "Oslo"), "'city' has a missing"),
        (lambda t: t.assign(age=["?", *t["age"][1:]]), "'age' mixes numbers and text"),
        (lambda t: t.assign(city=1), "'city' holds numbers, against categories"),
        (lambda t: t[["age", "age", "city"]], "repeated column names: age"),
        (lambda t: t.to_numpy(), "Only one of source_x and target_x has column names"),
        (lambda t: t.iloc[:0], "target_x is empty"),
        (lambda t: {"age": np.ones(2000), "city": np.arange(2000).astype(str)}, "identifier"),
    ],
)
def test_bad_frames_name_their_cause(change, message):
    source, target = frames()
    with pytest.raises(ValueError, match=message):
        jb.density_ratio(source, change(target), key=KEY)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (np.ones((4, 3)), "3 columns, against 2"),
        (np.ones((4, 2, 2)), "shape"),
        ([[1, 2], [3]], "same number of entries"),
        ([[1, 2j]], "real"),
        ([[1, None]], "column 1 has a missing"),
        (np.ma.masked_equal([[1, 2]], 2), "column 1 has a missing"),
    ],
)
def test_bad_arrays_name_their_cause(target, message):
    with pytest.raises(ValueError, match=message):
        jb.density_ratio(np.ones((4, 2)), target, key=KEY)


def test_the_fit_is_differentiable_and_traced_faults_become_a_status():
    rng = np.random.default_rng(3)
    source, target = rng.normal(size=(2, 200, 2)).astype(np.float32)

    @jax.jit
    @jax.grad
    def slope(shift):
        return jb.density_ratio(source, target + shift, key=KEY)(jnp.ones(2))

    def weight(shift):
        return jb.density_ratio(source, target + shift, key=KEY)([1, 1])

    assert slope(0.3) == pytest.approx(float(weight(0.31) - weight(0.29)) / 0.02, rel=0.01)
    assert np.isnan(slope(np.nan))


def test_a_batch_of_fits_solves_one_system_at_a_time():
    """Batches of triangular solves can hang jaxlib 0.10.2."""
    x = np.ones((20, 2), np.float32)
    slopes = jax.vmap(jax.grad(lambda shift: jb.density_ratio(x, x + shift, key=KEY)(x[0])))
    lowered = jax.jit(slopes).trace(np.ones(7)).lower(lowering_platforms=("cpu",)).as_text()
    solves = re.findall(r"trsm.*-> tensor<(\w+)>", lowered)
    assert solves and set(solves) == {"3x1xf32"}


def test_a_batch_of_long_narrow_tables_agrees_with_scikit_learn():
    """The rows are summed eight at a time, and these leave five over."""
    rng = np.random.default_rng(0)
    sources, target = rng.normal(size=(2, 1002, 3)), rng.normal(0.4, 1, (1003, 3))
    target[-5:] += 3
    found = jax.jit(jax.vmap(lambda x: jb.density_ratio(x, target, key=KEY)(target[:9])))(sources)
    for source, weights in zip(sources, found, strict=True):
        x = StandardScaler().fit_transform(np.vstack([source, target]))
        model = LogisticRegression(class_weight="balanced", tol=1e-8)
        logits = model.fit(x, np.arange(2005) >= 1002).decision_function(x[1002:1011])
        np.testing.assert_allclose(np.log(weights), logits, atol=1e-4)


def test_each_member_of_a_batch_takes_its_own_form():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(3000, 1)))
    truth = np.stack([2 * x[:, 0], 2 * x[:, 0] ** 2 - 2])
    labels, rows = np.float32(1 / (1 + np.exp(-truth))), np.arange(3000)

    def predict(labels):
        return predict_folds(x, labels, jnp.ones((1, 3000)), rows % 3 == 0, KEY, "auto")

    labels[0] += 0.1 * np.exp(-8 * x[:, 0] ** 2) * (rows % 3 > 0)  # A bend that validation refutes.
    found = jax.jit(jax.vmap(predict))(labels)
    assert found.nonlinear[:, 1].tolist() == [False, True] and found.converged.all()
    np.testing.assert_array_equal(found.logits[0, 1], found.logits[0, 0])
    assert np.median(abs(found.logits[1, 1, 0] - truth[1])) < 0.1


def test_memory_is_linear_in_the_rows():
    x = jax.ShapeDtypeStruct((200_000, 50), np.float32)
    data_mib = 2 * 200_000 * 50 * 4 / 2**20
    assert scratch_mib(lambda a, b: jb.density_ratio(a, b, key=KEY), x, x) < 4 * data_mib


def test_the_gradient_of_a_wide_fit_holds_no_table_for_each_column():
    def total(x):
        return fit_logistic(x, 1.0 * (x[:, 0] > 0), jnp.ones(len(x))).coefficients.sum()

    assert scratch_mib(jax.grad(total), jax.ShapeDtypeStruct((4000, 100), np.float32)) < 40


def test_a_row_is_matched_by_its_labels():
    source = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["b", "a"])
    ratio = jb.density_ratio(source, source.assign(b=source.b + 1), key=jax.random.key(0))
    row = pd.DataFrame({"a": [-1.0], "b": [2.0]})
    assert float(ratio(row.iloc[0])) == pytest.approx(float(ratio(row)[0]), rel=1e-5)
