"""The code in the README, the docs and the docstrings runs. `mkdocs build --strict` checks the links."""

import doctest
import functools
import importlib
import inspect
import io
import pkgutil
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from support import ROOT

import lightning_compile_metrics as package

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = [page for page in PAGES if "```python" in page.read_text()]


def without_fractions(line):
    return re.sub(r" *-?\d+\.\d+(e-?\d+)?", " #", line)


def lines_that_are_not_shown(printed, text):
    """Trained and timed numbers differ between processors. A comment marks the output blocks that have some."""
    exact, varying = set(), set()
    for marker, block in re.findall(r"(<!-- (?:trained|timed) -->\s*)?```text\n(.*?)```", text, re.DOTALL):
        lines = [line.rstrip() for line in block.splitlines()]
        exact.update(lines)
        varying.update(map(without_fractions, lines) if marker else ())
    lines = [line.rstrip() for line in printed.splitlines()]
    return [line for line in lines if line and line not in exact and without_fractions(line) not in varying]


def test_only_the_fractions_of_a_marked_block_may_differ():
    text = "```text\nmean 2.0\n```\n<!-- trained -->\n```text\nepoch 2: 0.97\n```"
    printed = "mean 2.0\nmean 4.0\nepoch 2: 0.95\nepoch 3: 0.97"
    assert lines_that_are_not_shown(printed, text) == ["mean 4.0", "epoch 3: 0.97"]


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_page_runs_by_itself_and_shows_what_it_prints(page):
    text, printed = page.read_text(), io.StringIO()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    if "devices=2" in "".join(blocks):  # Lightning starts the second rank by running the script again
        Path("script.py").write_text("".join(blocks))
        printed.write(subprocess.check_output([sys.executable, "script.py"], text=True, timeout=300))
        assert printed.getvalue()
    else:
        names = {"__name__": __name__, "print": functools.partial(print, file=printed)}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", package.CompileMetricsWarning)
            for block in blocks:
                exec(compile(block, str(page), "exec"), names)
        for warning in caught:
            assert str(warning.message)[:60] in text
    assert lines_that_are_not_shown(re.sub(r"(?m)^\[Gloo\].*", "", printed.getvalue()), text) == []


def test_troubleshooting_quotes_the_warnings_exactly():
    sources = "".join(path.read_text() for path in Path(package.__file__).parent.rglob("*.py"))
    joined = re.sub(r'"\n\s*f?"', "", sources)
    section = (ROOT / "docs/troubleshooting.md").read_text().partition("## The callback's warnings")[2]
    rows = re.findall(r"^\| (`.*?) \|", section.partition("## A bad batch")[0], re.MULTILINE)
    pieces = [piece.strip() for row in rows for text in re.findall("`(.*?)`", row) for piece in text.split("…")]
    assert len(rows) > 40 and [piece for piece in pieces if piece not in joined] == []


def test_docstrings():
    modules = [
        importlib.import_module(found.name) for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 5 and not any(result.failed for result in results)


@pytest.mark.parametrize("module", [package, package.artifacts])
def test_the_reference_has_a_docstring_for_each_public_name(module):
    page = (ROOT / "docs/reference.md").read_text()
    assert f"::: {module.__name__}\n" in page
    for name in module.__all__:
        assert f"`{name}" in page
        text = getattr(module, name).__doc__
        assert text and not text.startswith(f"{name}("), name  # a dataclass without one gets its signature


def test_every_argument_is_documented():
    text = (ROOT / "docs/configuration.md").read_text()
    assert all(f"| `{name}` |" in text for name in inspect.signature(package.CompileMetricsCallback).parameters)
