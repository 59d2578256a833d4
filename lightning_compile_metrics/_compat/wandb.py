"""wandb's private names."""

from typing import Any


def media_path(media: Any) -> str | None:
    """The file behind an Audio, Video, Html or other media object. Only Image exposes its content."""
    return getattr(media, "_path", None)


def caption(media: Any) -> str | None:
    return getattr(media, "_caption", None)
