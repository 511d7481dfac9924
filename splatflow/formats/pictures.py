"""Encode pictures with Pillow, and frames as animated WebP or, with PyAV, as MP4."""

import io
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError, require
from splatflow.formats.splat_values import Array

_OPTIONS: dict[str, dict[str, Any]] = {
    "PNG": {"compress_level": 3},
    "JPEG": {"quality": 90, "subsampling": 0},
    "WEBP": {"quality": 90, "method": 2},
}
# By this, photo viewers know to wrap a picture around the viewer.
_PANORAMA = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-'
    'syntax-ns#"><rdf:Description rdf:about="" xmlns:GPano="http://ns.google.com/photos/1.0/'
    'panorama/" GPano:ProjectionType="equirectangular" GPano:CroppedAreaLeftPixels="0" '
    'GPano:CroppedAreaTopPixels="0" GPano:CroppedAreaImageWidthPixels="{1}" '
    'GPano:CroppedAreaImageHeightPixels="{0}" GPano:FullPanoWidthPixels="{1}" '
    'GPano:FullPanoHeightPixels="{0}"/></rdf:RDF></x:xmpmeta>'
)
_WEBP_HEADER_BYTES = 12
_IS_ANIMATED = _NO_BLENDING = 2
# BT.709 in the range that video uses, as rows for Pillow.
_TO_YUV = (
    *(0.182586, 0.614231, 0.062007, 16),
    *(-0.100644, -0.338572, 0.439216, 128),
    *(0.439216, -0.398942, -0.040274, 128),
)
# One thread and no shortcuts by processor give the same bytes anywhere. With the rest, clips that
# were encoded apart can be joined.
_X264 = {
    "preset": "veryfast",
    "crf": "18",
    "x264-params": "threads=1:cpu-independent=1:stitchable=1:bframes=0:rc-lookahead=8:"
    "colorprim=bt709:transfer=bt709:colormatrix=bt709",
}
X264_PIXEL_BYTES = 110


def encoded(pixels: Array, format: str, is_panorama: bool = False) -> memoryview:
    """`format` is "PNG", "JPEG" or "WEBP"."""
    from PIL import Image

    labels = {"xmp": _PANORAMA.format(*pixels.shape).encode()} if is_panorama else {}
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **_OPTIONS[format], **labels)
    return file.getbuffer()


def webp_frame(pixels: Array, number: int, fps: float) -> bytes:
    """Return one frame's chunk. Pillow's own animations take one thread, and are held whole."""
    milliseconds = round(1000 * (number + 1) / fps) - round(1000 * number / fps)
    place = _three_bytes(0, 0, pixels.shape[1] - 1, pixels.shape[0] - 1, milliseconds)
    picture = encoded(pixels, "WEBP")[_WEBP_HEADER_BYTES:]
    return _chunk(b"ANMF", place + bytes([_NO_BLENDING]) + picture)


def webp_header(width: int, height: int, frame_bytes: int) -> bytes:
    """Return what comes before the chunks of an animation that loops for ever."""
    canvas = _chunk(b"VP8X", struct.pack("<I", _IS_ANIMATED) + _three_bytes(width - 1, height - 1))
    start = b"WEBP" + canvas + _chunk(b"ANIM", bytes(6))
    if (size := len(start) + frame_bytes) > 2**32 - 10:
        raise SplatflowError(f"These frames take {size:,} bytes, past WebP's 4 GB. Write a .mp4.")
    return b"RIFF" + struct.pack("<I", size) + start


def video_library() -> Any:
    return require("av", "video", "Writing an MP4")


def mp4_clip(frames: Iterable[Array], width: int, height: int, fps: float) -> memoryview:
    """Return H.264 in an MP4, of frames whose sides are even."""
    from PIL import Image

    av = video_library()
    with av.open(file := io.BytesIO(), "w", "mp4") as clip:
        stream = clip.add_stream("libx264", _rate(fps), options=dict(_X264))
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        stream.codec_context.thread_count = 1
        for number, pixels in enumerate(frames):
            # FFmpeg's own conversion rounds differently on different processors.
            y, u, v = Image.fromarray(pixels).convert("RGB", _TO_YUV).split()
            planes = b"".join(plane.tobytes() for plane in (y, u.reduce(2), v.reduce(2)))
            values = np.frombuffer(planes, np.uint8).reshape(-1, width)
            frame = av.VideoFrame.from_ndarray(values, "yuv420p")
            frame.pts = number
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode())
    return file.getbuffer()


def join_mp4(clips: Iterator[bytes], fps: float, path: str) -> None:
    """Write the clips in turn, as they are, with the index first so that it plays as it loads."""
    av, number = video_library(), 0
    with av.open(path, "w", "mp4", options={"movflags": "+faststart"}) as whole:
        for data in clips:
            with av.open(io.BytesIO(data), "r", "mp4") as clip:
                if not number:
                    stream = whole.add_stream_from_template(clip.streams.video[0])
                for packet in filter(lambda each: each.size, clip.demux()):
                    packet.stream, packet.time_base = stream, 1 / _rate(fps)
                    packet.pts, packet.dts, packet.duration = number, number, 1
                    whole.mux(packet)
                    number += 1


def _rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def _three_bytes(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(3, "little") for number in numbers)


def _chunk(name: bytes, data: bytes) -> bytes:
    return name + struct.pack("<I", len(data)) + data
