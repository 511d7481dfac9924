"""The `cameras` and `images` of a COLMAP model, in text or binary. 2D points are passed over.

An image's quaternion and shift take world points to the camera's: x right, y down, z forward.
"""

import io
import json
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from splatflow.formats.cameras.photo import Lens, Photo
from splatflow.formats.damage import DamagedError

# In the order of their numbers: how many parameters, and how many of the first are focal lengths.
_MODELS = {
    "SIMPLE_PINHOLE": (3, 1),
    "PINHOLE": (4, 2),
    "SIMPLE_RADIAL": (4, 1),
    "RADIAL": (5, 1),
    "OPENCV": (8, 2),
    "OPENCV_FISHEYE": (8, 2),
    "FULL_OPENCV": (12, 2),
    "FOV": (5, 2),
    "SIMPLE_RADIAL_FISHEYE": (4, 1),
    "RADIAL_FISHEYE": (5, 1),
    "THIN_PRISM_FISHEYE": (12, 2),
    "RAD_TAN_THIN_PRISM_FISHEYE": (16, 2),
    "SIMPLE_DIVISION": (4, 1),
    "DIVISION": (5, 2),
    "SIMPLE_FISHEYE": (3, 1),
    "FISHEYE": (4, 2),
    "EUCM": (6, 2),
    "EQUIRECTANGULAR": (2, 0),
}
_POINT_BYTES = 24
_LONGEST_NAME, _LONGEST_LINE = 4096, 8192
_ONLY_NUMBERS = re.compile(r"[-+.0-9eE\s]*")


def binary_lenses(file: IO[bytes]) -> dict[int, Lens]:
    lenses = {}
    for _ in range(*_unpacked(file, "<Q")):
        camera, number, width, height = _unpacked(file, "<IIQQ")
        if number >= len(_MODELS):
            raise DamagedError(f"has the unknown camera model {number}")
        model = list(_MODELS)[number]
        lenses[camera] = _lens(model, width, height, _unpacked(file, f"<{_MODELS[model][0]}d"))
    _check_end(file)
    return lenses


def binary_photos(file: IO[bytes], lenses: Mapping[int, Lens]) -> list[Photo]:
    photos, size = [], file.seek(0, io.SEEK_END)
    file.seek(0)
    for _ in range(*_unpacked(file, "<Q")):
        *pose, camera = _unpacked(file, "<4x7dI")
        name = b""
        while (letter := _unpacked(file, "c")[0]) != b"\0":
            if len(name := name + letter) > _LONGEST_NAME:
                raise DamagedError(f"has a name of over {_LONGEST_NAME:,} bytes")
        photos.append(_photo(name.decode(errors="replace"), pose, camera, lenses))
        (points,) = _unpacked(file, "<Q")
        if (end := file.tell() + points * _POINT_BYTES) > size:
            raise DamagedError(f"is cut short in the 2D points of {photos[-1].name!r:.80}")
        file.seek(end)
    _check_end(file)
    return photos


def text_lenses(file: IO[bytes]) -> dict[int, Lens]:
    lenses = {}
    for number, line in _lines(file):
        if not line:
            continue
        try:
            camera, model, *rest = line.split()
            key, (width, height, *parameters) = int(camera), map(float, rest)
        except ValueError:
            raise _unlike(number, line, "CAMERA_ID MODEL WIDTH HEIGHT PARAMS") from None
        if (model := model.upper()) not in _MODELS:
            raise DamagedError(f"has the unknown camera model {model!r:.40} in line {number:,}")
        if len(parameters) < max(1, _MODELS[model][1]):
            raise DamagedError(f"has no focal length in line {number:,}")
        lenses[key] = _lens(model, width, height, parameters)
    return lenses


def text_photos(file: IO[bytes], lenses: Mapping[int, Lens]) -> list[Photo]:
    """Each image's line is followed by one of 2D points, which editors drop where it is empty."""
    photos, may_be_points = [], False
    for number, line in _lines(file):
        fields = line.split(maxsplit=9)
        # A name can be a number, but points come in threes.
        is_pose = len(fields) == 10 and len(fields[9].split()) == 1
        if not line or (may_be_points and not is_pose and _ONLY_NUMBERS.fullmatch(line)):
            may_be_points = False
            continue
        try:
            _, *pose = map(float, fields[:8])
            camera, name = int(fields[8]), fields[9]
        except (ValueError, IndexError):
            raise _unlike(number, line, "IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME") from None
        photos.append(_photo(name, pose, camera, lenses))
        may_be_points = True
    return photos


def _lens(model: str, width: float, height: float, parameters: Sequence[float]) -> Lens:
    if not (focals := _MODELS[model][1]):
        return Lens.of_panorama(width)
    return Lens(width, height, parameters[0], parameters[focals - 1])


def _photo(name: str, pose: Sequence[float], camera: int, lenses: Mapping[int, Lens]) -> Photo:
    if camera not in lenses:
        raise DamagedError(f"gives {name!r:.80} the camera {camera}, which the model lacks")
    w, x, y, z = np.divide(pose[:4], np.linalg.norm(pose[:4]))
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    back = np.eye(3) - 2 * w * cross + 2 * cross @ cross
    return Photo.of(name, np.column_stack([back, -back @ pose[4:]]), lenses[camera])


def _unpacked(file: IO[bytes], form: str) -> tuple[Any, ...]:
    if len(data := file.read(size := struct.calcsize(form))) < size:
        raise DamagedError(f"is cut short: it ends after {file.tell():,} bytes")
    return struct.unpack(form, data)


def _check_end(file: IO[bytes]) -> None:
    if file.read(1):
        raise DamagedError(f"goes on after its last entry, which ends at byte {file.tell() - 1:,}")


def _lines(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yield the number and the start of each line but comments. One line may hold megabytes."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    text, number = io.TextIOWrapper(file, encoding, "replace"), 0
    while line := text.readline(_LONGEST_LINE):
        piece = line
        while piece and not piece.endswith("\n"):
            piece = text.readline(_LONGEST_LINE)
        number += 1
        if not (line := line.strip()).startswith("#"):
            yield number, line


def _unlike(number: int, line: str, form: str) -> DamagedError:
    return DamagedError(f"has {line!r:.60} as line {number:,}, where {form} belongs")
