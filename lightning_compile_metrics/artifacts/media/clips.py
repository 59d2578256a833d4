"""Audio and video as WAV, GIF and MP4 files."""

import io
from fractions import Fraction

import numpy as np

from ..types import Audio, Media, Video, as_array
from .pictures import Picture, pictures_of

_FULL_SCALE = 32767
_SHORTEST_GIF_FRAME = 20  # milliseconds: browsers hold a shorter frame for 100


def encoded(marked: Audio | Video) -> list[Media]:
    if isinstance(marked.payload, list | tuple):
        return [clip for index in range(len(marked.payload)) for clip in encoded(marked.part(index))]
    values = as_array(marked.payload)
    clips = values if marked.is_batch else values[None]
    if isinstance(marked, Audio):
        return [Media(_wav(clip, int(marked.rate)), ".wav") for clip in clips]
    encode = _gif if marked.format == "gif" else _mp4
    return [Media(encode(_frames(clip), float(marked.fps)), f".{marked.format}") for clip in clips]


def _wav(clip: np.ndarray, rate: int) -> bytes:
    from scipy.io import wavfile

    wavfile.write(stream := io.BytesIO(), rate, _as_int16(clip.T if len(clip) <= clip.shape[-1] else clip))
    return stream.getvalue()


def _as_int16(samples: np.ndarray) -> np.ndarray:
    if samples.dtype == np.int16:
        return samples
    if samples.dtype == np.uint8:  # 8-bit sound is silent at 128
        return (samples.astype(np.int16) - 128) * 256
    values = np.nan_to_num(samples.astype(np.float32), posinf=1, neginf=-1)
    loudest = max(float(np.abs(values).max()), _FULL_SCALE if samples.dtype.kind in "iu" else 1)
    return (values * (_FULL_SCALE / loudest)).round().astype(np.int16)


def _frames(clip: np.ndarray) -> list[Picture]:
    """As one batch, so that all frames share one scale of brightness."""
    return [frame.convert("RGB") for frame in pictures_of(clip[:, None] if clip.ndim == 3 else clip)]


def _gif(frames: list[Picture], fps: float) -> bytes:
    milliseconds = max(round(1000 / fps, -1), _SHORTEST_GIF_FRAME)  # GIF counts hundredths of a second
    stream = io.BytesIO()
    frames[0].save(stream, "gif", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    return stream.getvalue()


def _mp4(frames: list[Picture], fps: float) -> bytes:
    import av

    stream = io.BytesIO()
    # The form that browsers play, H.264 in yuv420p, needs even sides.
    width, height = (side + side % 2 for side in frames[0].size)
    with av.open(stream, "w", format="mp4") as container:
        track = container.add_stream("h264", rate=Fraction(fps).limit_denominator(1001))
        track.width, track.height, track.pix_fmt = width, height, "yuv420p"
        for frame in frames:
            container.mux(track.encode(av.VideoFrame.from_image(frame.crop((0, 0, width, height)))))
        container.mux(track.encode())
    return stream.getvalue()
