"""The callback's arguments, from Python and from YAML as people type it."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from lightning.pytorch.cli import LightningCLI
from support import Bare

from lightning_compile_metrics import CompileMetricsCallback
from lightning_compile_metrics.labels import read_labels

pytestmark = pytest.mark.filterwarnings(
    "ignore:LightningCLI's args parameter",
    "ignore:(?s).*JsonargparseDeprecationWarning",
    "ignore:(?s).*was deprecated in v4",  # what LightningCLI uses of jsonargparse
)

CONFIG = """
trainer:
  accelerator: cpu
  callbacks:
    - class_path: lightning_compile_metrics.CompileMetricsCallback
      init_args:
        {}
"""


def from_yaml(line):
    """The argument's value, which must also survive the copy of the config that LightningCLI saves."""
    found, text = [], CONFIG.format(line)
    for _ in range(2):
        Path("config.yaml").write_text(text)
        cli = LightningCLI(Bare, run=False, args=["--config", "config.yaml"], seed_everything_default=False)
        found.append(getattr(cli.trainer.callbacks[0]._options, line.partition(":")[0]))
        text = cli.parser.dump(cli.config, skip_none=False)  # as Lightning calls it
    assert found[0] == found[1] and type(found[0]) is type(found[1])
    return found[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("max_rows: 1e5", 100_000),
        ("max_recompiles: null", None),
        ("compile: off", False),
        ("compile: [net, '!net.0']", ["net", "!net.0"]),
        ("compile_stages: train", ("train",)),
        ("compile_stages: [predict, train]", ("train", "predict")),
        ("compile_cache: s3://bucket/cache.bin", "s3://bucket/cache.bin"),
        ("compile_kwargs: {options: {triton.cudagraphs: true}}", {"options": {"triton.cudagraphs": True}}),
        ("class_names: config.id2label", "config.id2label"),
        ("class_names: {val.*: ['no', b], x: classes, y: {0: a}}", {"val.*": ["no", "b"], "x": "classes", "y": ("a",)}),
    ],
)
def test_yaml_that_works(line, expected):
    found = from_yaml(line)
    assert found == expected and type(found) is type(expected)


@pytest.mark.parametrize(
    ("names", "expected"),
    [("[0, 1, 2]", ("0", "1", "2")), ("{0: cat}", ("cat",)), ("['no', 'yes', '01']", ("no", "yes", "01"))],
)
def test_class_names_from_yaml(names, expected):
    assert read_labels(from_yaml(f"class_names: {names}")) == expected


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("class_names: [no, yes]", r'Use quotes: \["no", "yes"\]'),
        ("class_names: {0: off, 1: on}", "Use quotes"),
        ("class_names: [null, cat]", "put the name in quotes"),
        ("compile: null", r"False \(to compile nothing\)"),
        ("max_rows: 0.5", "whole number"),
        ("log_best: null", "True or False"),
        ("compile_stages: [train, val]", "'train', 'validate', 'test', 'predict'"),
    ],
)
def test_yaml_that_is_told_what_to_write(line, advice):
    with pytest.raises(ValueError, match=f"`{line.partition(':')[0]}`.*{advice}"):
        from_yaml(line)


def test_arguments_from_other_configuration_tools():
    given = {**yaml.safe_load("max_rows: 1e5"), "max_vector_length": np.int64(3), "compile_cache": Path("cache.bin")}
    options = CompileMetricsCallback(**given)._options
    assert (options.max_rows, options.max_vector_length, options.compile_cache) == (100_000, 3, "cache.bin")


@pytest.mark.parametrize(
    "argument",
    [
        *({name: "yes"} for name in ("verify", "only_if_faster", "name_dataloaders", "log_best")),
        {"compile_stages": "fit"},
        {"compile_stages": None},
        {"compile_cache": True},
        {"compile_cache": ""},
        {"max_rows": True},
        {"max_rows": float("inf")},
    ],
)
def test_a_wrong_argument_is_named(argument):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(argument))}` must be"):
        CompileMetricsCallback(**argument)
