"""MLflow: images by key and step, tables for its table view, and the same files as anywhere else."""

import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ..._messages import Messages
from ..item import Item
from ..types import Image, Media, Table
from .base import Sink, distinct
from .encoding import files_of, shortened, stems

_DROPPED_BY_LIGHTNING = re.compile(r"[^a-zA-Z0-9_/. -]")
# MLflow uses keys as paths, and refuses those that a path would normalise.
_REFUSED = re.compile(rf"{_DROPPED_BY_LIGHTNING.pattern}|^/|/$|(?<=/)/|^\.(?=\.|/|$)|(?<=/)\.(?=\.?(/|$))")
_MAX_KEY = 150  # an image's file name adds about 90 characters, and has at most 255
# By logger, across Trainer calls. Asking the server would take as long as the upload.
_WRITTEN: WeakKeyDictionary[Any, set[tuple[str, str, str]]] = WeakKeyDictionary()


def escaped(key: str) -> str:
    """A key in MLflow's characters. Each other character becomes its code point: "é" is "_u00e9"."""
    return shortened(_REFUSED.sub(lambda match: f"_u{ord(match[0]):04x}", key), _MAX_KEY)


class MLflowSink(Sink):
    def send(self, item: Item) -> None:
        client, run, artifact = self.logger.experiment, self.logger.run_id, item.artifact
        if escaped(item.key) != item.key:
            self._warn(item, "key", f"does not take this key as it is, and stores it as {escaped(item.key)!r}.")
        folder = self._name(item, clean=escaped)
        taken = _WRITTEN.setdefault(self.logger, set())
        stem = next(stem for stem in stems(item.step) if (run, folder, stem) not in taken)
        taken.add((run, folder, stem))
        if not isinstance(artifact, Image):
            with tempfile.TemporaryDirectory() as directory:
                for name, content in files_of(item, stem).items():
                    Path(directory, name).write_bytes(content)
                client.log_artifacts(run, directory, folder)
        for index, picture in enumerate(item.pictures):
            key = self._name(item, f"/{index}" if len(item.pictures) > 1 else "", escaped)
            client.log_image(run, picture, key=key, step=item.step, synchronous=True)
        if isinstance(artifact, Table) and artifact.rows:
            columns = zip(distinct(artifact.columns), zip(*artifact.rows, strict=True), strict=True)
            client.log_table(run, {name: _column(cells) for name, cells in columns}, f"{folder}/{stem}.json")


def _column(cells: tuple[Any, ...]) -> list[Any]:
    """MLflow shows pictures only in a column that has nothing else."""
    pictures = [Item("", 0, cell).pictures for cell in cells if isinstance(cell, Image)]
    if len(pictures) == len(cells) and all(len(own) == 1 for own in pictures):
        return [own[0] for own in pictures]
    return ["see the CSV file" if isinstance(cell, Image | Media) else cell for cell in cells]


class ScalarKeys:
    """Wraps `MLFlowLogger.log_metrics`, which drops characters from keys, so that class names would collide."""

    def __init__(self, made_by_plugin: Callable[[str], bool], messages: Messages) -> None:
        self._made_by_plugin, self._messages = made_by_plugin, messages
        self._stored: dict[str, str] = {}
        self._taken: set[str] = set()

    def __call__(self, log_metrics: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None) -> None:
        for key in sorted(metrics.keys() - self._stored.keys(), key=lambda key: (escaped(key) != key, key)):
            self._stored[key] = self._choose(key)
        log_metrics({self._stored[key]: value for key, value in metrics.items()}, step)

    def _choose(self, key: str) -> str:
        """A user's own key keeps the name that plain Lightning gives it, unless that is taken or refused."""
        stripped = _DROPPED_BY_LIGHTNING.sub("", key)
        if not self._made_by_plugin(key) and stripped not in self._taken and not _REFUSED.search(stripped):
            self._taken.add(stripped)
            return key
        name = escaped(key)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        if name != key:
            text = f"MLflow does not take the key {key!r} as it is, and stores it as {name!r}. Other keys may follow."
            self._messages.warn(text, topic="mlflow keys")
        return name
