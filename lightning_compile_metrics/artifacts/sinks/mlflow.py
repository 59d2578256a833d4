"""MLflow: images by key and step, tables for its table view, and the same files as anywhere else.

Its run summary is each metric's latest value, so the best values need nothing more than to be logged.
"""

import json
import re
import tempfile
from collections import deque
from collections.abc import Container, Sequence
from pathlib import Path, PurePosixPath

from ..._messages import Messages
from ..item import Item
from ..tables.chunks import distinct
from ..types import Image, Marked, Media, Table
from .base import Sink
from .encoding import cell_stem, files_of, stems
from .mlflow_keys import escaped

_TABLES_TAG = "mlflow.loggedArtifacts"
_MAX_TAG = 4000  # half of what MLflow stores, which leaves room for the user's own tables
_STEM = re.compile(r"step_\d{6,}(-v\d+)?")


class MLflowSink(Sink):
    """Does not call `log_table`. That appends to a file that exists, and lists tables until its tag is broken."""

    background = True

    def __init__(self, logger: object, default_root_dir: str, messages: Messages) -> None:
        super().__init__(logger, default_root_dir, messages)
        self._client, self._run = self.logger.experiment, self.logger.run_id
        self._taken: dict[str, set[str]] = {}
        self._unlisted: deque[str] = deque()

    def send(self, item: Item) -> None:
        if escaped(item.key) != item.key:
            self._warn(item, "key", f"does not take this key as it is, and stores it as {escaped(item.key)!r}.")
        if not isinstance(item.artifact, Image):
            self._upload_files(item, self._name(item, clean=escaped))
        for key, picture in zip(self._names(item, len(item.pictures), escaped), item.pictures, strict=True):
            self._client.log_image(self._run, picture, key=key, step=item.step, synchronous=True)

    def catch_up(self) -> None:
        """Lists the new tables. From another thread, that could undo a `log_table` that the user makes meanwhile."""
        if new := list(self._unlisted):
            tag = self._client.get_run(self._run).data.tags.get(_TABLES_TAG, "[]")
            self._client.set_tag(self._run, _TABLES_TAG, _with_tables(tag, new))
            for _ in new:
                self._unlisted.popleft()

    def _upload_files(self, item: Item, folder: str) -> None:
        stem = self._free_stem(folder, item.step)
        files = dict(files_of(item, stem))
        if isinstance(item.artifact, Table) and item.artifact.rows:
            files[f"{stem}.json"] = _table_view(item.artifact, folder, stem, files)
        with tempfile.TemporaryDirectory() as directory:
            for name, content in files.items():
                Path(directory, name).write_bytes(content)
            self._client.log_artifacts(self._run, directory, folder)
        if isinstance(item.artifact, Table) and item.artifact.rows:
            self._unlisted.append(f"{folder}/{stem}.json")

    def _free_stem(self, folder: str, step: int) -> str:
        if folder not in self._taken:  # an earlier Trainer call or process may have written to this run
            names = (PurePosixPath(file.path).name for file in self._client.list_artifacts(self._run, folder))
            self._taken[folder] = {match[0] for name in names if (match := _STEM.match(name))}
        stem = next(stem for stem in stems(step) if stem not in self._taken[folder])
        self._taken[folder].add(stem)
        return stem


def _table_view(table: Table, folder: str, stem: str, files: Container[str]) -> bytes:
    """What `log_table` would write. Its pictures are the files beside the CSV, so that each is uploaded once."""

    def shown(cells: Sequence[object], column: int) -> Sequence[object]:
        if not any(isinstance(cell, Marked | Media) for cell in cells):
            return cells
        names = [f"{cell_stem(stem, row, column)}.png" for row in range(len(cells))]
        if all(name in files for name in names):  # MLflow shows pictures only in a column that has nothing else
            return [
                {"type": "image", "filepath": f"{folder}/{n}", "compressed_filepath": f"{folder}/{n}"} for n in names
            ]
        return ["see the CSV file" if isinstance(cell, Marked | Media) else cell for cell in cells]

    columns = [shown(cells, column) for column, cells in enumerate(zip(*table.rows, strict=True))]
    text = json.dumps({"columns": distinct(table.columns), "data": list(zip(*columns, strict=True))}, default=str)
    if "NaN" in text or "Infinity" in text:  # which JSON does not have
        text = json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text.encode()


def _with_tables(tag: str, paths: list[str]) -> str:
    """The tag with these tables. To make room, the plugin's oldest leave it, and the newest of each key leave last."""
    entries = [
        json.loads(entry) for entry in re.findall(r'\{(?:"(?:[^"\\]|\\.)*"|[^{}"])*\}', tag)
    ]  # it may be cut off
    entries += [{"path": path, "type": "table"} for path in paths]
    ours = {i: path for i, entry in enumerate(entries) if _STEM.fullmatch((path := PurePosixPath(entry["path"])).stem)}
    newest = {path.parent: index for index, path in ours.items()}
    excess, dropped = len(json.dumps(entries)) - _MAX_TAG, set()
    for index in sorted(ours, key=lambda index: newest[ours[index].parent] == index):
        if excess > 0:
            excess -= len(json.dumps(entries[index])) + len(", ")
            dropped.add(index)
    return json.dumps([entry for index, entry in enumerate(entries) if index not in dropped])
