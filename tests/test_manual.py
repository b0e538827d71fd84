"""Every code block, docstring example and example script runs."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpyro
import numpyro.distributions as dist
import pytest

import jaxbound as jb
from jaxbound.divergences.closed_forms import REGISTERED

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def holding(text, pattern):
    paths = sorted(path for path in ROOT.glob(pattern) if text in path.read_text("utf-8"))
    return pytest.mark.parametrize("path", paths, ids=[path.stem for path in paths])


@pytest.fixture(autouse=True)
def leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rules = dict(REGISTERED)
    yield
    REGISTERED.clear()
    REGISTERED.update(rules)
    plt.close("all")


def test_readme_example_prints_what_the_readme_shows(capsys):
    (code,), (shown,) = (blocks(ROOT / "README.md", language) for language in ("python", "text"))
    exec(code, {})
    assert len(code.splitlines()) <= 15
    assert capsys.readouterr().out == shown


@pytest.mark.slow
@holding("```python", "docs/*.md")
def test_page(path):
    namespace = {"__name__": path.stem}
    for number, code in enumerate(blocks(path, "python"), 1):
        exec(compile(code, f"{path.name}, block {number}", "exec"), namespace)
    assert namespace["jb"] is jb


@holding(">>>", "jaxbound/*/*.py")
def test_docstring_examples(path):
    module = importlib.import_module(f"jaxbound.{path.parent.name}.{path.stem}")
    names = {"jax": jax, "jnp": jnp, "numpyro": numpyro, "dist": dist, "jb": jb}
    failed, attempted = doctest.testmod(module, extraglobs=names)
    assert attempted and not failed


@pytest.mark.slow
@holding("def main", "examples/*.py")
def test_example(path, tmp_path):
    if "from flax import nnx" in path.read_text("utf-8"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax trails the newest JAX.
    runpy.run_path(str(path))["main"](["--quick", "--out", str(tmp_path / "out")])
    figures = list(tmp_path.glob("out/*.png"))
    assert figures and all(plt.imread(figure).std() > 0 for figure in figures)
