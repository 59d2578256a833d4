"""Tables, pictures and media as wandb's own objects, which is the only form that it takes."""

import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..._compat import loggers
from ..item import Item
from ..media.masks import IGNORED, coloured
from ..media.pictures import Picture, layers_of, pictures_of
from ..tables.chunks import distinct
from ..types import PLAIN, Audio, Image, Mask, Media, Table, Video
from .encoding import extension_of

if TYPE_CHECKING:
    import wandb

_CLASSES = {
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".bmp"], "Image"),
    **dict.fromkeys([".wav", ".mp3", ".flac", ".ogg"], "Audio"),
    **dict.fromkeys([".gif", ".mp4", ".webm"], "Video"),
    **dict.fromkeys([".obj", ".gltf", ".glb", ".stl"], "Object3D"),
}


class WandbValues:
    """Makes wandb's objects. They refer to files in `directory`, which must last until they have been logged."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def table(self, table: Table) -> "wandb.Table":
        rows = [list(row) if PLAIN.issuperset(map(type, row)) else list(map(self._cell, row)) for row in table.rows]
        # wandb infers the columns' types again from each row, which is slow. Rows of the same plain types add nothing.
        kinds = [tuple(map(type, row)) for row in rows]
        telling = {kind if PLAIN.issuperset(kind) else index: rows[index] for index, kind in enumerate(kinds)}
        try:
            return loggers.wandb_table(distinct(table.columns), rows, telling.values())
        except TypeError:
            return loggers.wandb_table(distinct(table.columns), rows, None)

    def images(self, image: Image | Mask) -> list[object]:
        import wandb

        if image.native is not None:
            return [image.native]
        if isinstance(image, Mask):
            return [_overlay(labels, under, image.class_names or ()) for labels, under in layers_of(image)]
        if isinstance(image.data, list) and all(isinstance(part, Image | Mask) for part in image.data):
            return [made for part in image.data for made in self.images(part)]
        return [wandb.Image(picture, caption=image.caption) for picture in pictures_of(image)]

    def media(self, media: Media) -> object | None:
        """None for a kind of file that W&B cannot show."""
        import wandb

        extension = extension_of(media).lower()
        if media.native is not None:
            return media.native
        if extension in (".html", ".htm"):
            return wandb.Html(io.StringIO(media.content.decode(errors="replace")), inject=False)
        if extension not in _CLASSES:
            return None
        (path := Path(tempfile.mkdtemp(dir=self._directory), f"media{extension}")).write_bytes(media.content)
        options = {"format": extension[1:]} if _CLASSES[extension] == "Video" else {}
        return getattr(wandb, _CLASSES[extension])(str(path), **options)

    def _cell(self, value: object) -> object:
        if isinstance(value, list):
            return list(map(self._cell, value))
        if isinstance(value, Image | Mask):
            made = self.images(value)
        elif isinstance(value, Audio | Video | Media):
            made = [self.media(clip) or f"a {extension_of(clip)} file" for clip in Item("", 0, value).media]
        else:
            return value
        return made[0] if len(made) == 1 else made


def _overlay(labels: np.ndarray, under: Picture | None, names: Sequence[str]) -> "wandb.Image":
    """W&B's own overlay needs an image, and class ids that fit in a byte."""
    import wandb

    if under is None or labels.max() > IGNORED:
        return wandb.Image(coloured(labels, under))
    labels = np.where(labels < 0, np.uint8(IGNORED), labels).astype(np.uint8)
    classes = {label: str(label) for label in np.unique(labels).tolist()} | dict(enumerate(map(str, names)))
    return wandb.Image(under, masks={"mask": {"mask_data": labels, "class_labels": classes}})
