"""Target risk: speed beside scikit-learn and NumPy, memory, coverage, and real data.

Run `python -m benchmarks.risk`, or name some of: speed calls memory coverage real samples.
"""

import argparse
import multiprocessing
import resource
from functools import partial
from itertools import product

import jax
import numpy as np
from scipy.special import ndtr
from scipy.stats import expon, laplace, norm, uniform
from sklearn.linear_model import LogisticRegression

import jaxbound as jb
from benchmarks import risk_cases as cases
from benchmarks.timing import header, once, race, row


def grid_search(losses, weights, delta=0.05, points=1000):
    """A betting interval as it is usually found: one adaptive bet, at every candidate mean."""
    means = np.linspace(0, 1, points + 1)[1:]

    def lower(values):
        count = np.arange(1, len(values) + 1)
        centre = (0.5 + np.cumsum(values)) / (count + 1)
        variance = np.append(0.25, (0.25 + np.cumsum((values - centre) ** 2)) / (count + 1))[:-1]
        bets = np.sqrt(2 * np.log(2 / delta) / (len(values) * variance)).astype(values.dtype)
        wealth = [np.log1p(np.minimum(bets, 0.5 / m) * (values - m)).sum() for m in means.tolist()]
        return np.max(means, where=np.array(wealth) >= np.log(2 / delta), initial=0)

    return lower(weights * losses), 1 - lower(weights * (1 - losses))


def ratio_fits(correlation, dtype, n=200_000, d=50):
    """Both libraries' fits to two shifted normals, and each one's error in the log ratio."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.cholesky(correlation ** abs(np.subtract.outer(range(d), range(d)))).T
    shift = np.full(d, d**-0.5)
    noise = rng.standard_normal((2 * n, d))
    noise[n:] += shift
    x, in_target = (noise @ mixing).astype(dtype), np.arange(2 * n) >= n
    calls = {
        "ours": lambda: jb.density_ratio(x[:n], x[n:], key=jax.random.key(0)),
        "theirs": lambda: LogisticRegression().fit(x, in_target),
    }
    logits = np.log(calls["ours"]()(x)), calls["theirs"]().decision_function(x)
    errors = [float(np.sqrt(np.mean((logit - noise @ shift + 0.5) ** 2))) for logit in logits]
    return race(calls, seconds=1.5), errors


def speed():
    columns = "jaxbound, ms", "scikit-learn, ms", "speed-up", "our log-ratio error", "theirs"
    header("Ratio fit, 200,000 rows a side × 50 features", "features", *columns)
    for correlation in (0.0, 0.8):
        for dtype in ("float64", "float32"):
            times, errors = ratio_fits(correlation, dtype)
            ours, theirs = times.values()
            label = f"correlation {correlation:g}, {dtype}"
            row(label, ours * 1e3, theirs * 1e3, theirs / ours, *errors)

    columns = "jaxbound, ms", "NumPy grid, ms", "speed-up", "our width", "grid's"
    header("Importance-weighted betting interval, called eagerly", "rows", *columns)
    for n, dtype in product((10_000, 100_000), ("float64", "float32")):
        rows = cases.simulate(np.random.default_rng(0), 1.0, n, 1)
        rows = {name: values.astype(dtype) for name, values in rows.items()}
        calls = {
            "ours": partial(jb.target_risk, rows["losses"], rows["weights"], ratio_error=0),
            "grid": partial(grid_search, rows["losses"], rows["weights"]),
        }
        ours, grid = race(calls).values()
        risk, (lower, upper) = (call() for call in calls.values())
        widths = float(risk.upper - risk.lower), float(upper - lower)
        row(f"{n:,}, {dtype}", ours * 1e3, grid * 1e3, grid / ours, *widths)


def calls():
    def upper(rows, method):
        return jb.target_risk(**rows, ratio_error=0.05, method=method).upper

    columns = "first call", "eager", "jit", "grad", "vmap of 8"
    header("Augmented interval, ms", "method", "rows a side", *columns)
    for method in ("betting", "bernstein"):
        for n in (1_000, 1_000_000):
            rows = jax.device_put(cases.simulate(np.random.default_rng(0), 1.0, n, n))
            batch = jax.device_put(cases.simulate(np.random.default_rng(0), 1.0, n, n, (8,)))
            end = partial(upper, method=method)
            forms = {
                "eager": partial(end, rows),
                "jit": partial(jax.jit(end), rows),
                "grad": partial(jax.jit(jax.grad(end)), rows),
                "vmap": partial(jax.jit(jax.vmap(end)), batch),
            }
            times = once(forms["eager"]), *race(forms, seconds=0.3).values()
            row(method, f"{n:,}", *(time * 1e3 for time in times))


def peak_memory(method):
    """Seconds and the process's peak MiB, for an augmented interval on ten million rows a side."""
    rows = cases.simulate(np.random.default_rng(0), 1.0, 10**7, 10**7)
    seconds = once(lambda: jb.target_risk(**rows, ratio_error=0.05, method=method))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory():
    header("Ten million rows a side", "method", "first call, s", "peak of the process, MiB")
    for method in ("betting", "bernstein", "hoeffding"):
        # A process of its own, forked from a small server so that it inherits no peak.
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            row(method, *pool.apply(peak_memory, (method,)))


def coverage(runs=1000):
    rng = np.random.default_rng(0)
    widths, least = {}, {}
    for n in cases.TUTORIAL_WIDTHS:
        batch = (min(runs, 1_000_000 // n),)
        for shift in cases.SHIFTS:
            for order, m in ((None, n), ("loss", n), ("covariate", n // 3)):
                results = [
                    cases.many_intervals(
                        cases.simulate(rng, shift, n, m, batch, order),
                        cases.simulate(rng, shift, min(n, 2000), 1, batch),
                        0.0,
                    )
                    for _ in range(runs // batch[0])
                ]
                for name in results[0]:
                    lower, upper = np.concatenate([ends[name] for ends in results]).T
                    truth = cases.true_risk(shift)
                    covered = float(np.mean((lower <= truth) & (truth <= upper)))
                    least[name] = min(least.get(name, 1.0), covered)
                    if order is None:
                        widths[name, shift, n] = np.mean(upper - lower)

    title = f"Mean width at n = 500 / 5,000 / 50,000, and least coverage, over {runs:,} runs"
    header(title, "method", *(f"μ = {shift:g}" for shift in cases.SHIFTS), "least coverage")
    tutorial = np.array(list(cases.TUTORIAL_WIDTHS.values())).T
    row("tutorial, true norms", *(" / ".join(f"{w:.3f}" for w in cell) for cell in tutorial), "")
    for name in least:
        cells = [[widths[name, shift, n] for n in cases.TUTORIAL_WIDTHS] for shift in cases.SHIFTS]
        row(name, *(" / ".join(f"{w:.4f}" for w in cell) for cell in cells), least[name])


def real(splits=20):
    columns = "true", "unweighted", "weighted", "augmented", "splits that reject covariate shift"
    header(f"Real data, means of {splits} splits", "data", *columns)
    for name, data in cases.real_data().items():
        reports = [cases.assess(*data, seed) for seed in range(splits)]
        values = [
            (r.diagnostics.labelled_risk, r.unweighted, r.importance_weighted, r.estimate)
            for r in reports
        ]
        rejected = sum(bool(r.status & jb.Status.SHIFT_VIOLATED) for r in reports)
        row(name, *np.mean(values, axis=0).tolist(), rejected)


def samples(n=4000, runs=20):
    rng, grid = np.random.default_rng(0), np.linspace(-30, 30, 600_001)
    pairs = {
        "N(0, 1)": norm(),
        "N(1, 1)": norm(1),
        "N(0, 2²)": norm(0, 2),
        "Laplace, same mean and variance": laplace(0, 0.5**0.5),
        "uniform, same mean and variance": uniform(-(3**0.5), 12**0.5),
        "exponential, same mean and variance": expon(-1),
    }
    title = f"TV from N(0, 1) in the first column, {n:,} rows a side, means of {runs} runs"
    header(title, "other", "true", "estimate, d = 1", "lower", "estimate, d = 10", "lower")
    for name, other in pairs.items():
        truth = np.trapezoid(abs(other.pdf(grid) - norm.pdf(grid)), grid) / 2
        cells = []
        for d in (1, 10):
            x, y = rng.standard_normal((2, runs, n, d))
            y[..., 0] = other.ppf(ndtr(y[..., 0]))
            found = [jb.tv_from_samples(x[i], y[i], key=jax.random.key(i)) for i in range(runs)]
            cells += np.mean([(tv.value, tv.lower) for tv in found], axis=0).tolist()
        row(name, *(f"{value:.3f}" for value in (truth, *cells)))


def main(argv=None):
    tables = {table.__name__: table for table in (speed, calls, memory, coverage, real, samples)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables))
    for name in parser.parse_args(argv).tables:
        if name not in tables:
            parser.error(f"choose from {', '.join(tables)}")
        tables[name]()


if __name__ == "__main__":
    main()
