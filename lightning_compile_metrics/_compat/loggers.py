"""Private names of logger libraries. tests/artifacts reads back what each of them wrote.

They are used only while an artifact is converted or written, so a missing name costs that artifact, with a warning.
"""

import importlib
import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import PIL.Image

if TYPE_CHECKING:
    import wandb


def is_wandb_media(value: object) -> bool:
    """Whether it is an Audio, Video, Html or other media object. Their base class has no public name."""
    return hasattr(value, "bind_to_run") and any(cls.__module__.startswith("wandb.") for cls in type(value).__mro__)


def wandb_media_path(media: Any) -> str | None:
    """The file behind a media object, or None for a URL. Only Image exposes its content."""
    return media._path


def wandb_caption(media: object) -> str | None:
    return getattr(media, "_caption", None)


def wandb_masks(image: Any) -> Iterator[np.ndarray]:
    """The labels of each of an Image's masks, at the image's size. W&B stretches a mask over its image too."""
    for mask in (getattr(image, "_masks", None) or {}).values():
        labels = mask._val["mask_data"] if hasattr(mask, "_val") else np.asarray(PIL.Image.open(mask._path))
        yield np.asarray(
            PIL.Image.fromarray(labels.astype(np.uint8)).resize(image.image.size, PIL.Image.Resampling.NEAREST)
        )


def wandb_boxes(image: Any) -> Iterator[tuple[int, list[float]]]:
    """The class of each of an Image's boxes, and its left, top, right and bottom edges in pixels."""
    for box in (box for layer in (getattr(image, "_boxes", None) or {}).values() for box in layer._val):
        place = box["position"]
        if "middle" in place:
            corners = place["middle"] + np.outer((-0.5, 0.5), (place["width"], place["height"]))
        else:
            corners = np.array([(place["minX"], place["minY"]), (place["maxX"], place["maxY"])])
        scale = 1 if box.get("domain") == "pixel" else image.image.size
        yield box.get("class_id", 0), np.sort(corners * scale, axis=0).ravel().tolist()


def has_finished(logger: object) -> bool:
    """Whether the user has ended a logger's run of W&B or Comet. The public `experiment` would start a run."""
    run = getattr(logger, "_experiment", None)
    return getattr(run, "_is_finished", None) is True or getattr(run, "ended", None) is True


def wandb_table(
    columns: list[str], rows: list[list[object]], telling: Iterable[Sequence[object]] | None
) -> "wandb.Table":
    """The columns' types are those of the `telling` rows, or any at all. A TypeError says that those rows disagree.

    The constructor takes time quadratic in the number of columns.
    """
    import wandb
    from wandb.sdk.data_types import _dtypes

    table, kind = wandb.Table(columns=[]), _dtypes.AnyType if telling is None else _dtypes.UnknownType
    table.columns = columns
    table._column_types = _dtypes.TypedDictType({name: _dtypes.OptionalType(kind()) for name in columns})
    for row in telling or ():
        table.add_data(*row)
    table.data = rows
    return table


def empty_wandb_table_like(table: "wandb.Table") -> "wandb.Table":
    """With the same columns, types and `log_mode`. No public name tells whether it allows mixed types."""
    import wandb

    empty = wandb.Table(columns=list(table.columns), log_mode=table.log_mode)
    empty._column_types = table._column_types
    return empty


def add_picture_to_tensorboard(writer: Any, tag: str, content: bytes, step: int) -> None:
    """`add_image` would encode the picture again, which takes longer than drawing it, and `add_video` needs moviepy."""
    width, height = PIL.Image.open(io.BytesIO(content)).size
    image = {"width": width, "height": height, "colorspace": 3, "encoded_image_string": content}
    _add_summary(writer, {"tag": tag, "image": image}, step)


def add_wav_to_tensorboard(writer: Any, tag: str, content: bytes, step: int) -> None:
    """`add_audio` takes one channel only."""
    audio = {"encoded_audio_string": content, "content_type": "audio/wav"}
    _add_summary(writer, {"tag": tag, "audio": audio}, step)


def tensorboard_hparams(logger: Any) -> dict[str, object]:
    """The hyperparameters as Lightning writes them."""
    owner = next(
        cls for cls in type(logger).__mro__ if cls.__name__ == "TensorBoardLogger" and "fabric" in cls.__module__
    )
    return logger._sanitize_params(sys.modules[owner.__module__]._flatten_dict(logger.hparams))


def keep_hp_metric(logger: Any) -> None:
    """Stop the logger from resetting `hp_metric` to -1 at the start of its next Trainer call, such as `test`."""
    logger._default_hp_metric = False


def _add_summary(writer: Any, value: dict[str, object], step: int) -> None:
    """Lightning's writer is torch's or tensorboardX's, and each has protobuf classes of its own."""
    package = "tensorboardX" if type(writer).__module__.startswith("tensorboardX") else "torch.utils.tensorboard"
    summary = importlib.import_module(f"{package}.summary").Summary(value=[value])
    writer._get_file_writer().add_summary(summary, step)
