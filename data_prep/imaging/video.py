"""Decodes a video into upright frames, and encodes frames as an MP4 file that browsers play."""

import contextlib
import dataclasses
import importlib.util
import os
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import cv2
import numpy as np
from etils import epath

from data_prep.errors import UserError, require
from data_prep.imaging import images
from data_prep.imaging.transforms import LazyImage

SUFFIXES = tuple(
    f".{suffix}" for suffix in "mp4 m4v mov 3gp mkv webm avi mpg mpeg ts mts m2ts wmv flv ogv".split()
)

# FFmpeg detects a format from the content. A playlist, which is not listed, would make it open other URLs.
_DEMUXERS = "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg"
_DEFAULT_FRAME_RATE = Fraction(25)
_BT709 = 1  # FFmpeg's value for the colour matrix, the primaries and the transfer function.
# The EXIF orientation for the signs of the entries (a, b, c, d) of a display matrix.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


@dataclasses.dataclass(frozen=True)
class VideoProperties:
    frame_rate: Fraction  # Per second. The timestamps take precedence where they differ.
    time_base: Fraction  # Seconds per timestamp unit.
    pixel_aspect_ratio: Fraction  # Width / height of a pixel of an upright frame.
    frame_count: int  # As the container states it; 0 if it does not.


class VideoFrame(LazyImage):
    """`timestamp` and `duration` are in units of `properties.time_base`. Timestamps increase from 0."""

    def __init__(
        self, pixels: np.ndarray, index: int, timestamp: int, duration: int, properties: VideoProperties
    ) -> None:
        super().__init__(pixels)
        self.index = index
        self.timestamp = timestamp
        self.duration = duration
        self.properties = properties


def is_video_path(path: epath.PathLike) -> bool:
    return os.fspath(path).lower().endswith(SUFFIXES)


def require_video_support() -> None:
    require(
        importlib.util.find_spec("av") is not None,
        'video needs PyAV; in the webseg source directory, run: pip install ".[video]"',
    )


def iterate_frames(path: epath.Path) -> Iterator[VideoFrame]:
    """Yields the frames of the main video stream, rotated as a player shows them, at the first one's size."""
    import av

    try:
        with (
            path.open("rb") as file,
            av.open(file, container_options={"format_whitelist": _DEMUXERS}) as container,
        ):
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise UserError(f"{path} has no video stream that can be decoded; convert it to H.264")
            yield from _convert_frames(container.decode(stream), stream, path)
    except (av.FFmpegError, OSError) as error:
        raise UserError(
            f"{path} is damaged or not a video ({error.strerror}); replace or remove it"
        ) from error


def _convert_frames(frames: Iterator[Any], stream: Any, path: epath.Path) -> Iterator[VideoFrame]:
    from av.video.reformatter import VideoReformatter

    frame = next(frames, None)
    if frame is None:
        raise UserError(f"{path} has no frames; replace or remove it")
    orientation = _get_orientation(frame)
    aspect_ratio = _convert_to_fraction(stream.sample_aspect_ratio) or Fraction(1)
    properties = VideoProperties(
        frame_rate=_convert_to_fraction(stream.guessed_rate) or _DEFAULT_FRAME_RATE,
        time_base=_convert_to_fraction(stream.time_base),
        pixel_aspect_ratio=1 / aspect_ratio if orientation > 4 else aspect_ratio,
        frame_count=stream.frames,
    )
    size = frame.width, frame.height
    reformatter = VideoReformatter()
    default_duration = max(round(1 / (properties.frame_rate * properties.time_base)), 1)
    index = timestamp = 0
    while frame is not None:
        pixels = np.ascontiguousarray(reformatter.reformat(frame, *size, "rgb24").to_ndarray())
        duration = frame.duration if frame.duration > 0 else default_duration
        yield VideoFrame(
            images.apply_orientation(pixels, orientation), index, timestamp, duration, properties
        )
        previous_pts = frame.pts
        if (frame := next(frames, None)) is not None:
            index += 1
            # Timestamps can be missing, and they restart in concatenated streams.
            has_valid_pts = None not in (frame.pts, previous_pts) and frame.pts > previous_pts
            timestamp += frame.pts - previous_pts if has_valid_pts else duration


def _convert_to_fraction(ratio: Any) -> Fraction:
    """Returns 0 for an unknown `ratio`."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio and ratio.denominator else Fraction(0)


def _get_orientation(frame: Any) -> int:
    """Returns the EXIF orientation that equals the frame's display matrix, or 1 for an oblique rotation."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 1
    a, b, _, c, d = np.sign(np.frombuffer(bytes(side_data), np.int32)[:5]).tolist()
    return _ORIENTATIONS.get((a, b, c, d), 1)


class VideoEncoder:
    """Writes H.264 with 4:2:0 chroma to an MP4 container. Use `open_encoder`."""

    def __init__(self, container: Any) -> None:
        from av.video.reformatter import VideoReformatter

        self._container = container
        self._reformatter = VideoReformatter()
        self._stream: Any = None
        self._frame_duration = 0

    def write_frame(self, pixels: np.ndarray, source_frame: VideoFrame) -> None:
        """Appends RGB `pixels` at the time of `source_frame`. An odd height or width is padded by 1."""
        import av

        pixels = cv2.copyMakeBorder(pixels, 0, len(pixels) % 2, 0, pixels.shape[1] % 2, cv2.BORDER_REPLICATE)
        if self._stream is None:
            self._add_stream(pixels.shape, source_frame.properties)
        frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            format="yuv420p",
            dst_colorspace="ITU709",
            dst_color_range="MPEG",
        )
        frame.pts = source_frame.timestamp
        frame.time_base = source_frame.properties.time_base
        self._frame_duration = source_frame.duration
        self._encode_frame(frame)

    def flush(self) -> None:
        self._encode_frame(None)

    def _add_stream(self, shape: tuple[int, ...], properties: VideoProperties) -> None:
        # Without B-frames, the stream's duration is right at a variable frame rate too.
        options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        self._stream = self._container.add_stream("libx264", properties.frame_rate, options)
        context = self._stream.codec_context
        context.height, context.width = shape[:2]
        context.pix_fmt = "yuv420p"
        context.time_base = properties.time_base
        context.sample_aspect_ratio = properties.pixel_aspect_ratio
        context.colorspace = context.color_primaries = context.color_trc = _BT709

    def _encode_frame(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._frame_duration  # It matters only for the last frame.
            self._container.mux(packet)


@contextlib.contextmanager
def open_encoder(path: epath.Path) -> Iterator[VideoEncoder]:
    """Yields an encoder for at least one frame. The local file `path` is complete when the block ends.

    Its index precedes its data, so that a browser can play it while it downloads.
    """
    import av

    try:
        with av.open(str(path), "w", "mp4", container_options={"movflags": "+faststart"}) as container:
            encoder = VideoEncoder(container)
            yield encoder
            encoder.flush()
    except av.FFmpegError as error:
        raise UserError(
            f"cannot encode {path.name} ({error.strerror}); check the free disk space, or omit --overlay"
        ) from error
