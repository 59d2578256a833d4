"""MLflow: images by key and step, tables for its table view, and the same files as anywhere else.

Its run summary is each metric's latest value, so the best values need nothing more than to be logged.
"""

import io
import json
import re
import tempfile
from collections import deque
from pathlib import Path, PurePosixPath

import PIL.Image

from ..._messages import Messages
from ..item import Item
from ..media.pictures import png, thumbnail
from ..tables.chunks import distinct
from ..types import Image, Marked, Mask, Media, Table
from .base import Sink
from .encoding import cell_stem, files_of, stems
from .scalar_names import MLflowNames, mlflow_key

_TABLES_TAG = "mlflow.loggedArtifacts"
_MAX_TAG = 4000  # half of what MLflow stores, which leaves room for the user's own tables
_LATEST = "latest"  # the evaluation view pairs the runs' tables by path, and runs end at different steps
_STEM = re.compile(rf"step_\d{{6,}}(-v\d+)?|{_LATEST}")


class MLflowSink(Sink):
    """Uploads files, images and tables to an MLflow run.

    It does not call `log_table`, which appends to a file that exists, and lists tables until its tag is broken.
    """

    background = True
    scalar_names = MLflowNames

    def __init__(self, logger: object, default_root_dir: str, messages: Messages) -> None:
        super().__init__(logger, default_root_dir, messages)
        self._client, self._run = self.logger.experiment, self.logger.run_id
        self._taken: dict[str, set[str]] = {}
        self._unlisted: deque[str] = deque()

    def send(self, item: Item) -> None:
        if not isinstance(item.artifact, Image | Mask):
            self._upload_files(item, self._name(item))
        for key, picture in self._named(item, item.pictures):
            self._client.log_image(self._run, picture, key=key, step=item.step, synchronous=True)

    def catch_up(self) -> None:
        """Lists the new tables. From another thread, that could undo a `log_table` that the user makes meanwhile."""
        if new := list(self._unlisted):
            tag = self._client.get_run(self._run).data.tags.get(_TABLES_TAG, "[]")
            self._client.set_tag(self._run, _TABLES_TAG, _with_tables(tag, new))
            for _ in new:
                self._unlisted.popleft()

    def _clean(self, name: str) -> str:
        return mlflow_key(name)

    def _upload_files(self, item: Item, folder: str) -> None:
        stem = self._free_stem(folder, item.step)
        files = dict(files_of(item, stem))
        views = [f"{_LATEST}.json", f"{stem}.json"] if isinstance(item.artifact, Table) and item.artifact.rows else []
        if views and item.table:
            files |= dict.fromkeys(views, _table_view(item.table, folder, stem, files))
        with tempfile.TemporaryDirectory() as directory:
            for name, content in files.items():
                Path(directory, name).write_bytes(content)
            self._client.log_artifacts(self._run, directory, folder)
        self._unlisted += [f"{folder}/{name}" for name in views]

    def _free_stem(self, folder: str, step: int) -> str:
        if folder not in self._taken:  # an earlier Trainer call or process may have written to this run
            names = (PurePosixPath(file.path).name for file in self._client.list_artifacts(self._run, folder))
            self._taken[folder] = {match[0] for name in names if (match := _STEM.match(name))}
        stem = next(stem for stem in stems(step) if stem not in self._taken[folder])
        self._taken[folder].add(stem)
        return stem


def _table_view(table: Table, folder: str, stem: str, files: dict[str, bytes]) -> bytes:
    """What `log_table` would write. Its images are the files beside the CSV, and `files` gains a thumbnail of each."""

    def image_cell(name: str) -> dict[str, str]:
        small = name.replace(".png", "_small.png")
        files[small] = png(thumbnail(PIL.Image.open(io.BytesIO(files[name]))))
        return {"type": "image", "filepath": f"{folder}/{name}", "compressed_filepath": f"{folder}/{small}"}

    names, columns, leading_images = distinct([*table.columns, "row"]), list[list[object]](), 0
    for index, cells in enumerate(zip(*table.rows, strict=True)):
        pngs = [f"{cell_stem(stem, row, index)}.png" for row in range(len(cells))]
        if all(name in files for name in pngs):  # MLflow shows images only in a column that has nothing else
            columns.append(list(map(image_cell, pngs)))
            leading_images += leading_images == index
        else:
            columns.append(["see the CSV file" if isinstance(cell, Marked | Media) else cell for cell in cells])
    # The evaluation view groups by the first column without images, and hides rows that repeat or are empty there.
    names.insert(leading_images, names.pop())
    columns.insert(leading_images, list(range(1, len(table.rows) + 1)))
    text = json.dumps({"columns": names, "data": list(zip(*columns, strict=True))}, default=str)
    if "NaN" in text or "Infinity" in text:  # which JSON does not have
        text = json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text.encode()


def _with_tables(tag: str, paths: list[str]) -> str:
    """The tag with these tables. To make room, the callback's oldest leave it, and each key's latest leaves last."""
    whole_entries = re.findall(r'\{(?:"(?:[^"\\]|\\.)*"|[^{}"])*\}', tag)  # the tag may be cut off
    entries = {entry["path"]: entry for entry in map(json.loads, whole_entries)}
    entries |= {path: {"path": path, "type": "table"} for path in paths}
    excess = len(json.dumps(list(entries.values()))) - _MAX_TAG
    for path in sorted(entries, key=lambda path: PurePosixPath(path).stem == _LATEST):
        if excess > 0 and _STEM.fullmatch(PurePosixPath(path).stem):
            excess -= len(json.dumps(entries.pop(path))) + len(", ")
    return json.dumps(list(entries.values()))
