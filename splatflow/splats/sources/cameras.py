"""Find and read the user's own cameras: a COLMAP model, a transforms.json or a cameras.json."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import IO, Any

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.cameras import colmap, trainers
from splatflow.formats.cameras.photo import Photo
from splatflow.formats.cameras.tracks import Track, track_in, track_of_photos
from splatflow.formats.damage import MALFORMED, DamagedError, explained
from splatflow.formats.lenient_json import parse_object, parse_value
from splatflow.formats.sniff import describe_impostor
from splatflow.formats.zips import Archive
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file

__all__ = ["Photo", "camera_files", "read_cameras", "read_track"]

MOST_JSON_BYTES = 64_000_000
_TRAINING = "dataparser_transforms.json"
_MODEL_FILE = re.compile(r"(?:cameras|images|points3d|rigs|frames|project)(\.(?:bin|txt|ply|ini))")
_MODEL_FOLDERS = "sparse/0", "sparse", "0", "colmap/sparse/0"
_KNOWN = "a COLMAP model, nerfstudio's transforms.json or 3DGS's cameras.json"
_TRACKS = f"an animation of SuperSplat or nerfstudio, a list of views, {_KNOWN}"
_PROJECT = "document.json"
# A disk skips the 2D points for nothing, but a request for each photo is slower than reading them.
_LOCAL_BUFFER, _REMOTE_BUFFER = 2**16, 2**22


def read_cameras(path: PathLike | Location) -> list[Photo]:
    """Return the photos of a file or folder of cameras, sorted by name."""
    first, *others = files = camera_files(path)
    with np.errstate(all="ignore"):
        is_model = bool(others) and others[0].name != _TRAINING
        photos = _read_model(*files) if is_model else _read_json(first, *others)
    if not photos:
        raise SplatflowError(f"{Location.of(path)} holds no cameras.")
    return sorted(photos, key=attrgetter("name"))


def read_track(path: PathLike | Location) -> tuple[Track, list[Location]]:
    """Return an animation, or one through all the photos in turn, and the files that it is from."""
    file = Location.of(path)
    if file.name.lower().endswith(".ssproj") and file.is_local and file.existing().is_folder:
        file /= _PROJECT
    if (name := file.name.lower()).endswith((".json", ".ssproj")):
        with _opened(file, _TRACKS) as data, np.errstate(all="ignore"):
            if name.endswith(".ssproj"):
                pieces = Archive(data, str(file)).pieces(_PROJECT, MOST_JSON_BYTES, 2**20)
                data = io.BytesIO(b"".join(pieces))
            if track := track_in(_parsed(data, parse_value)):
                return track, [file]
    return track_of_photos(sorted(read_cameras(file), key=_by_numbers)), camera_files(file)


def _by_numbers(photo: Photo) -> list[Any]:
    """So that frame_9 comes before frame_10."""
    parts = re.split("([0-9]{1,18})", photo.name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def camera_files(path: PathLike | Location) -> list[Location]:
    """Return the files that `read_cameras` reads."""
    given = Location.of(path)
    if part := _MODEL_FILE.fullmatch(given.name.lower()):
        given.existing()
        if files := _model_in(given.parent, part[1]):
            return files
        raise SplatflowError(
            f"{given} is not enough: a COLMAP model needs both cameras and images beside it, as "
            ".bin or as .txt."
        )
    # A web server does not tell a folder from a file.
    if given.name.lower().endswith(".json") or not (given.is_http or given.existing().is_folder):
        return _with_training(given)
    if files := _model_in(given):
        return files
    for name in ("cameras.json", "transforms.json"):
        if (given / name).exists():
            return _with_training(given / name)
    for folder in _MODEL_FOLDERS:
        inner = given
        for name in folder.split("/"):
            inner /= name
        if files := _model_in(inner):
            return files
    raise SplatflowError(f"{given} has no cameras in it, nor in sparse/0. Give {_KNOWN}.")


def _model_in(folder: Location, preferred: str = ".bin") -> list[Location]:
    for ending in (".txt", ".bin") if preferred == ".txt" else (".bin", ".txt"):
        files = [folder / f"cameras{ending}", folder / f"images{ending}"]
        if all(file.exists() for file in files):
            return files
    return []


def _with_training(file: Location) -> list[Location]:
    file.existing()
    is_nerfstudio = file.name.lower().startswith("transforms")
    training = file.parent / _TRAINING
    return [file, training] if is_nerfstudio and training.exists() else [file]


def _read_model(cameras: Location, images: Location) -> list[Photo]:
    is_text = cameras.name.endswith(".txt")
    with _opened(cameras) as file:
        lenses = (colmap.text_lenses if is_text else colmap.binary_lenses)(file)
    with _opened(images) as file:
        return (colmap.text_photos if is_text else colmap.binary_photos)(file, lenses)


def _read_json(cameras: Location, training: Location | None = None) -> list[Photo]:
    transform = None
    if training:
        with _opened(training) as file:
            transform = trainers.training_transform(_parsed(file, parse_object))
    with _opened(cameras) as file:
        if isinstance(document := _parsed(file, parse_value), list):
            return trainers.photos_of_3dgs(document)
        if not isinstance(document, dict) or "frames" not in document:
            raise DamagedError("lists no frames and no cameras")
        return trainers.photos_of_nerfstudio(document, transform)


def _parsed(file: IO[bytes], parse: Callable[[bytes], Any]) -> Any:
    if (size := file.seek(0, 2)) > MOST_JSON_BYTES:
        raise DamagedError(f"is past the limit of {MOST_JSON_BYTES:,} bytes")
    file.seek(0)
    return parse(file.read(size))


@contextmanager
def _opened(location: Location, known: str = _KNOWN) -> Iterator[IO[bytes]]:
    """Yield a file, and name it in the error if it turns out to be damaged."""
    buffer = _LOCAL_BUFFER if location.is_local else _REMOTE_BUFFER
    try:
        yield as_file(location, location.existing().size, buffer=buffer)
    except MALFORMED as error:
        if not isinstance(cause := explained(error), DamagedError):
            raise
        if impostor := describe_impostor(location.read(0, 1024)):
            raise SplatflowError(f"{location} {impostor}.") from None
        raise SplatflowError(f"{location} {cause}. Give {known}, as it was saved.") from None
