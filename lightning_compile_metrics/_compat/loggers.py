"""Private names of logger libraries."""

from typing import Any


def wandb_media_path(media: Any) -> str | None:
    """The file behind an Audio, Video, Html or other media object. Only Image exposes its content."""
    return getattr(media, "_path", None)


def wandb_caption(media: Any) -> str | None:
    return getattr(media, "_caption", None)


def add_png_to_tensorboard(writer: Any, tag: str, png: bytes, size: tuple[int, int], step: int) -> bool:
    """`add_image` would encode the picture again, which takes longer than drawing it. False for an unknown writer."""
    if not type(writer).__module__.startswith("torch.") or not hasattr(writer, "_get_file_writer"):
        return False
    from tensorboard.compat.proto.summary_pb2 import Summary

    image = Summary.Image(width=size[0], height=size[1], colorspace=3, encoded_image_string=png)
    writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)
    return True
