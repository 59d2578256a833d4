"""The code in the README, the docs and the docstrings runs. `mkdocs build --strict` checks the links."""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest
from support import ROOT

import lightning_compile_metrics as package

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_code_blocks():
    names, count = {"__name__": __name__}, 0
    for page in PAGES:
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(compile(block, str(page), "exec"), names)
            count += 1
    assert count >= 7


def test_docstrings():
    modules = [
        importlib.import_module(found.name) for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 5 and not any(result.failed for result in results)


@pytest.mark.parametrize("module", [package, package.artifacts])
def test_the_reference_has_a_docstring_for_each_public_name(module):
    assert f"::: {module.__name__}\n" in (ROOT / "docs/reference.md").read_text()
    for name in module.__all__:
        text = getattr(module, name).__doc__
        assert text and not text.startswith(f"{name}("), name  # a dataclass without one gets its signature


def test_every_argument_is_documented():
    text = (ROOT / "docs/logging.md").read_text()
    assert all(f"| `{name}` |" in text for name in inspect.signature(package.CompileMetricsCallback).parameters)
