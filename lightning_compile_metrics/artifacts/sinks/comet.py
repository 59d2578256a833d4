"""Comet: confusion matrices, images, media, text, and CSV files as tables."""

import io
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..._compat import lightning
from ..item import Item
from ..types import Matrix, Media, Text, as_array
from .base import Sink
from .encoding import extension_of, folder_of, shortened, stems, table_files
from .scalar_names import CometNames, comet_key

MAX_CATEGORIES = 25
_FILE_NAME_ROOM = 50


class CometSink(Sink):
    """Uses Comet's own form of an artifact where it has one, beside the image and the CSV file."""

    scalar_names = CometNames

    def send(self, item: Item) -> None:
        experiment, artifact, step = self.logger.experiment, item.artifact, item.step
        if experiment.disabled:
            raise ValueError("its experiment is disabled. To run offline, set COMET_START_ONLINE=0, not `online=False`")
        name = self._name(item)
        if isinstance(artifact, Text):
            experiment.log_text(artifact.text, step=step, metadata={"key": name})
        for part, media in self._named(item, item.parts):
            self._media(part, media, step)
        if item.table is not None:
            # As assets, because `log_table` takes no step. Comet shows a CSV asset as a table.
            for file_name, content in table_files(item.table, next(stems(step))).items():
                experiment.log_asset(io.BytesIO(content), file_name=f"{name}/{file_name}", step=step)
        if isinstance(artifact, Matrix) and artifact.is_confusion and len(artifact.values) <= MAX_CATEGORIES:
            counts, labels = as_array(artifact.values).tolist(), artifact.labels(0)
            experiment.log_confusion_matrix(
                matrix=counts, labels=labels, title=item.key, file_name=f"{name}.json", step=step
            )

    def summarize(self, values: Mapping[str, float]) -> None:
        prefix = lightning.logger_prefix(self.logger)
        self.logger.experiment.log_others({comet_key(prefix + name): v for name, v in values.items()})

    def _clean(self, name: str) -> str:
        """Comet would cut a long name at the length that its server states, and so merge keys."""
        limit = self.logger.experiment.asset_name_max_length
        return shortened(folder_of(name), max(limit - _FILE_NAME_ROOM, 20)) if limit else folder_of(name)

    def _media(self, name: str, media: Media, step: int) -> None:
        experiment, extension = self.logger.experiment, extension_of(media)
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, next(stems(step)) + extension)).write_bytes(media.content)
            if extension.lower() == ".wav":
                experiment.log_audio(str(path), file_name=f"{name}.wav", step=step)
            elif extension.lower() in (".mp4", ".gif", ".mov", ".wmv"):
                experiment.log_video(str(path), name=name, step=step)
            elif extension.lower() in (".png", ".jpg", ".jpeg"):
                experiment.log_image(str(path), name=name, step=step)
            else:
                experiment.log_asset(io.BytesIO(media.content), file_name=f"{name}/{path.name}", step=step)
