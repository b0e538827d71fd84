"""Every public function, in every form and at three sizes, beside a baseline that must agree.

Pass words from the cases' names to run only those. Most of the run is compilation, so a case that
is costly to compile takes every form at its usual size only, unless you pass --every-form.
"""

import argparse
import functools
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.catalogue import CASES
from benchmarks.catalogue.cases import Sampled, value_of
from benchmarks.timing import header, once, race, row

ERROR, BATCH, WINDOW = 1e-3, 4, 0.06
FORMS = ("eager", "jit", "grad", "vmap")


def transformed(job, form):
    """The function and its arguments. The gradient and the batch are in the first argument."""
    first, *rest = jax.device_put(job.args)
    if form == "vmap":
        batch = jax.tree.map(lambda a: jnp.stack([a] * BATCH), first)
        return jax.vmap(job.function, (0, *[None] * len(rest))), (batch, *rest)

    def total(*args):
        return sum(leaf.sum() for leaf in jax.tree.leaves(value_of(job.function(*args))))

    def gradient(*args):
        slopes = jax.tree.leaves(jax.grad(total, allow_int=True)(*args))
        return [slope for slope in slopes if slope.dtype != jax.dtypes.float0]

    return gradient if form == "grad" else job.function, (first, *rest)


def empty_call(function, args):
    """The floor: a compiled call with the same arguments, that writes zeros for the results."""
    shapes = jax.eval_shape(function, *args)
    call = jax.jit(lambda *_: jax.tree.map(jnp.zeros_like, shapes), keep_unused=True)
    return functools.partial(call, *args)


def host_mib(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def compare(ours, theirs, tolerance):
    """Whether the results agree, and by what to multiply the baseline's time."""
    found = flat(value_of(ours))
    if not isinstance(theirs, Sampled):
        return np.allclose(found, flat(theirs), tolerance, tolerance), 1.0
    mean, variance = flat(theirs.mean), flat(theirs.variance)
    goal = max(ERROR, float(np.max(getattr(ours, "stderr", 0))))
    agree = abs(found[: len(mean)] - mean) < 5 * np.sqrt(variance / theirs.points + goal**2)
    return agree.all(), float(variance.mean() / goal**2 / theirs.points * len(found) / len(mean))


def measure(case, size, forms):
    """Prints one row, and returns whether every form agreed with the baseline."""
    job, calls, mib, first = case.build(size), {}, "", None
    jax.clear_caches()
    for form in forms:
        if form == "eager":
            calls[form] = functools.partial(job.function, *job.args)
            first = once(calls[form])
            continue
        function, args = transformed(job, form)
        function = jax.jit(function)
        calls[form] = functools.partial(function, *args)
        seconds = once(calls[form])
        first = first or seconds
        if form == "jit":
            memory = function.lower(*args).compile().memory_analysis()
            mib = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 2**20
            calls["floor"] = empty_call(function, args)
    if case.forms == ("eager",):
        mib = host_mib(calls["eager"])

    theirs, direct = job.baseline(), [form for form in ("eager", "jit") if form in forms]
    checks = [compare(calls[form](), theirs, job.tolerance) for form in direct]
    agree = all(check[0] for check in checks)
    times = race(calls | {"baseline": job.baseline}, seconds=WINDOW, rounds=2)
    times["baseline"] *= checks[0][1]
    cells = [1e3 * times[form] if form in times else "" for form in (*FORMS, "floor", "baseline")]
    ratios = [times["baseline"] / times[form] if form in times else "" for form in FORMS[:2]]
    verdict = "yes" if agree else "NO"
    row(case.name, f"{size:,} {case.unit}", first, *cells, *ratios, mib, case.against, verdict)
    return agree


def run(case, every_form=False):
    """The small, the usual and the tenfold size."""
    plan = dict.fromkeys((case.small, case.usual, 10 * case.usual), case.forms)
    if case.costly and not every_form:
        plan[case.small], plan[10 * case.usual] = ("eager",), ("jit",)
    agreed = [measure(case, size, forms) for size, forms in plan.items()]
    return all(agreed)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--every-form", action="store_true")
    args = parser.parse_args(argv)
    chosen = [c for c in CASES if not args.words or any(word in c.name for word in args.words)]
    if not chosen:
        parser.error(f"choose words from: {'; '.join(case.name for case in CASES)}")
    header(
        "Times in ms. A ratio is the baseline's time over ours",
        *("case", "size", "first call, s", "eager", "jit", "grad", f"vmap of {BATCH}"),
        *("empty call", "baseline", "ratio, eager", "ratio, jit", "peak MiB", "against", "agree"),
    )
    if wrong := [case.name for case in chosen if not run(case, args.every_form)]:
        sys.exit(f"These disagree with their baselines: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
