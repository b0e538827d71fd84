"""Target risk and two-sample functions, beside NumPy, SciPy and scikit-learn."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit

import jaxbound as jb
from benchmarks.catalogue.cases import KEY, NO_GRADIENT, Job, case

ROWS = (200, 20_000, "rows")


def weighted_rows(n):
    """Losses, exact weights and predictions, for a source Exp(1) and a target Exp(0.7)."""
    rng = np.random.default_rng(n)
    x = rng.exponential(size=n)
    mean = expit(x - 2)
    return np.float32([rng.beta(4 * mean, 4 * (1 - mean)), 0.7 * np.exp(0.3 * x), 0.9 * mean])


def tables(n, features=8):
    """Correlated source and target features, with a shift in the mean, and 0-1 source losses."""
    rng = np.random.default_rng(n)
    mixing = np.eye(features) + rng.uniform(-0.3, 0.3, (features, features))
    source, target = (rng.normal(mean, 1, (n, features)) @ mixing for mean in (0, 0.25))
    return source, target, 1.0 * (rng.random(n) < expit(source[:, 0] - 1))


def bernstein(values, span, delta):
    level, n = np.log(2 / delta), len(values)
    return np.sqrt(2 * values.var(ddof=1) * level / n) + 7 * span * level / (3 * (n - 1))


def bernstein_ends(losses, weights, tau, delta):
    kept = np.minimum(weights, tau)
    gain, rest = kept * losses, kept * (1 - losses)
    upper = gain.mean() + max(1 - kept.mean(), 0) + bernstein(rest, tau, delta)
    return gain.mean() - bernstein(gain, tau, delta), upper


def classifier(source, target, penalty=1.0):
    from sklearn.linear_model import LogisticRegression

    labels = np.arange(len(source) + len(target)) >= len(source)
    return LogisticRegression(C=1 / penalty).fit(np.concatenate([source, target]), labels)


@case("importance_weighted, self_normalized, augmented", *ROWS, "NumPy")
def estimators(n):
    def ours(losses, weights, predicted):
        plain = jb.risk.importance_weighted, jb.risk.self_normalized
        doubly = jb.risk.augmented(losses, weights, predicted, predicted, tau=3.0)
        return *(estimator(losses, weights, tau=3.0) for estimator in plain), doubly

    def plain():
        weighted = np.mean(np.minimum(weights, 3) * losses)
        doubly = predicted.mean() + np.mean(np.minimum(weights, 3) * (losses - predicted))
        return weighted, np.average(losses, weights=np.minimum(weights, 3)), doubly

    losses, weights, predicted = rows = tuple(weighted_rows(n))
    return Job(ours, rows, plain)


@case("error_terms, oracle_radius", *ROWS, "NumPy")
def error_terms(n):
    def ours(population):
        radius = jb.risk.oracle_radius(population, tau=3.0, n=n, target_n=n)
        return jb.risk.error_terms(0.3, population, tau=3.0), radius

    def plain():
        kept, miss, level = np.minimum(weights, 3), mean - predicted, np.log(4 / 0.05)
        risk, remainder = np.mean(ratio * mean), np.mean((kept - ratio) * miss)
        parts = np.mean((weights - ratio) * miss), np.mean((kept - weights) * miss)
        bound = np.sqrt(np.mean((kept - ratio) ** 2) * np.mean(miss**2))
        radius = bound + np.sqrt(level / (2 * n)) + 3 * np.sqrt(2 * level / n)
        return risk, 0.3 - risk - remainder, parts, remainder, bound, radius

    mean, ratio, predicted = weighted_rows(n)
    weights = ratio**0.9
    return Job(ours, (jb.risk.Population(ratio, mean, weights, predicted),), plain)


def interval(n, baseline, tolerance, **options):
    def ours(*rows):
        risk = jb.target_risk(*rows, ratio_error=0, **options)
        return risk.unclipped_lower, risk.unclipped_upper

    rows = tuple(weighted_rows(n)[:2])
    return Job(ours, rows, lambda: baseline(*rows), tolerance)


@case("target_risk (betting)", *ROWS, "NumPy grid", costly=True)
def betting(n):
    def plain(*rows):
        from benchmarks.risk import grid_search

        return grid_search(*rows)

    return interval(n, plain, 1e-3 + 0.5 / n**0.5)


@case("target_risk (Bernstein)", *ROWS, "NumPy", costly=True)
def concentration(n):
    def plain(*rows):
        return bernstein_ends(*rows, 3.0, 0.025)

    return interval(n, plain, 1e-4, method="bernstein", tau=3.0)


@case("risk_loss", *ROWS, "NumPy")
def risk_loss(n):
    rows = tuple(weighted_rows(n)[:2])
    return Job(
        lambda *rows: jb.risk_loss(*rows, tau=3.0, ratio_error=0),
        rows,
        lambda: bernstein_ends(*rows, 3.0, 0.05)[1],
    )


@case("select_threshold", *ROWS, "SciPy", costly=True)
def select_threshold(n):
    def width(log_tau):
        lower, upper = bernstein_ends(*rows, float(np.exp(log_tau)), 0.025)
        return upper - lower

    def plain():
        grid = np.linspace(np.log(0.25), np.log(2 * n**0.5), 40)  # We return this curve too.
        start = grid[np.argmin([width(at) for at in grid])]
        return minimize_scalar(width, bounds=(start - 0.3, start + 0.3)).fun

    rows = tuple(weighted_rows(n)[:2])
    return Job(
        lambda *rows: jb.select_threshold(*rows, ratio_error=0, n=n).bound, rows, plain, 2e-3
    )


@case("density_ratio (8 features)", *ROWS, "scikit-learn", costly=True)
def density_ratio(n):
    source, target, _ = tables(n)
    return Job(
        lambda source, target, key: jb.density_ratio(source, target, key=key)(source[:50]),
        (source, target, KEY),
        lambda: np.exp(classifier(source, target).decision_function(source[:50])),
        1e-3 + 20 / n,
    )


@case("estimate_risk (linear, 8 features)", *ROWS, "scikit-learn", NO_GRADIENT, costly=True)
def estimate_risk(n):
    def ours(losses, source, target, key):
        return jb.estimate_risk(losses, source, target, key=key, model="linear").estimate

    def plain():
        from sklearn.linear_model import LogisticRegression

        total = 0
        for fold in range(5):
            out = np.arange(n) % 5 == fold
            weights = np.exp(classifier(source[~out], target[~out]).decision_function(source[out]))
            model = LogisticRegression().fit(source[~out], losses[~out])
            old, new = (model.predict_proba(x[out])[:, 1] for x in (source, target))
            total += new.mean() + np.mean(weights * (losses[out] - old))
        return total / 5

    source, target, losses = tables(n)
    return Job(ours, (losses, source, target, KEY), plain, 0.5 / n**0.5)


@case("tv_from_samples (4 features)", 200, 5000, "rows", "scikit-learn", costly=True)
def tv_from_samples(n):
    def plain():
        from sklearn.ensemble import HistGradientBoostingClassifier

        rows, labels, gaps = np.concatenate([x, y]), np.arange(2 * n) >= n, []
        for seen in (np.arange(2 * n) % 2 == half for half in range(2)):
            model = HistGradientBoostingClassifier(max_depth=3, early_stopping=True, random_state=0)
            gaps.append(2 * model.fit(rows[seen], labels[seen]).score(rows[~seen], labels[~seen]))
        return np.mean(gaps) - 1

    x, y, _ = tables(n, 4)
    y = 1.4 * y
    return Job(
        lambda x, y, key: jb.tv_from_samples(x, y, key=key).value, (x, y, KEY), plain, 3 / n**0.5
    )
