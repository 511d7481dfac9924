"""Tell a file's format from its name and first bytes, or what it holds in place of one.

Each description follows the file's name in a message.
"""

import re
import zlib
from contextlib import suppress

PLY_START = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*+ply[ \t]*(\r\n|\r|\n)", re.IGNORECASE)
ZIP_MAGIC, GZIP_MAGIC, SPZ_MAGIC = b"PK\x03\x04", b"\x1f\x8b", b"NGSP"
RAD_MAGIC, RAD_CHUNK_MAGIC = b"RAD0", b"RADC"

_NO_SPLATS = "which holds no Gaussian splats. Export the splats themselves, as PLY"
_MARKUP = re.compile(rb"<(?:!doctype|!--|\?xml|[a-z][a-z0-9]+[\s>][\t\n\r -~]{8})")
_SIGNATURES = {
    (b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!", b"\xfd7zXZ", b"BZh", b"\x28\xb5\x2f\xfd"): (
        "is a compressed archive. Unpack it, and give the splat file inside"
    ),
    (b"ASTM-E57",): "is an E57 point cloud. Export it as LAS, LAZ or PLY",
    (b"# .PCD",): "is a PCD point cloud. Export it as LAS, LAZ or PLY",
    (b"solid ", b"Kaydara FBX", b"OFF\n", b"mtllib "): f"is a mesh, {_NO_SPLATS}",
    (b"\x89PNG", b"\xff\xd8\xff"): "is a picture; {known}",
    (b"ncols", b"NCOLS"): f"is an Esri ASCII grid of heights, {_NO_SPLATS}",
    (b"RIFF",): "is a picture or a video. For a SOG scene, give its meta.json",
    (b"\xff\xfe", b"\xfe\xff"): "is text in UTF-16. If it is a PLY, save it as UTF-8",
    (b"\x00\x05\x16\x07",): "is a macOS side file (._name), not the file that it is named after",
}


def looks_like_object(data: bytes | memoryview, in_list: bool = False) -> bool:
    """Whether this begins a JSON object in any encoding, or with `in_list` a list of them."""
    start = bytes(data[:4096]).translate(None, b"\0\xef\xbb\xbf\xff\xfe \t\r\n")
    return start.removeprefix(b"[" * in_list).startswith((b"{", b"//", b"/*"))


def is_ply(name: str, start: bytes) -> bool:
    return PLY_START.match(start) is not None


def is_spz(name: str, start: bytes) -> bool:
    if name.endswith(".spz") and start.startswith(GZIP_MAGIC):
        return True
    with suppress(zlib.error):
        start = zlib.decompressobj(wbits=31).decompress(start, len(SPZ_MAGIC))
    return start.startswith(SPZ_MAGIC)


def is_rad(name: str, start: bytes) -> bool:
    # `.splat` has no signature, and its first float may be any.
    return start.startswith((RAD_MAGIC, RAD_CHUNK_MAGIC)) and not name.endswith(".splat")


def is_las(name: str, start: bytes) -> bool:
    return start.startswith(b"LASF") and not name.endswith(".splat")


def is_zip(name: str, start: bytes) -> bool:
    return start.startswith(ZIP_MAGIC)


def is_streamed_sog(name: str, start: bytes) -> bool:
    return is_json(name, start) and (name == "lod-meta.json" or b'"lodLevels"' in start)


def is_tileset(name: str, start: bytes) -> bool:
    is_named = name == "tileset.json" and start.startswith(GZIP_MAGIC)
    return is_named or (
        is_json(name, start) and (name == "tileset.json" or b'"geometricError"' in start)
    )


def is_gltf(name: str, start: bytes) -> bool:
    if name.endswith((".glb", ".gltf")) and start.startswith(GZIP_MAGIC):
        return True
    return start.startswith(b"glTF") or (name.endswith(".gltf") and is_json(name, start))


def is_json(name: str, start: bytes) -> bool:
    # `.splat` has no signature, and its first float can begin as JSON does.
    return looks_like_object(start) and (start.isascii() or not name.endswith(".splat"))


def describe_impostor(start: bytes) -> str | None:
    """Recognize what arrives in place of a file whose download or checkout went wrong."""
    text = start[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not start.strip():
        return "is empty. Export or copy it again"
    if text.startswith((b"version https://git-lfs", b"version https://hawser")):
        return "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository"
    if text.startswith(b"<") and b"<vrtdataset" in text:
        return "is a GDAL virtual raster (VRT). Convert it to a GeoTIFF with gdal_translate"
    if _MARKUP.match(text):
        kind = "an XML" if text.startswith(b"<?xml") and b"<html" not in text else "an HTML"
        return (
            f"is {kind} page, perhaps a server's error or login page. Download the file again, "
            "from a direct link"
        )
    return None


def describe_unknown_splats(start: bytes, known: str) -> str:
    """Say what a file in no format of ours seems to be. `known` lists those that we read."""
    if b"ply\r".startswith(start):
        return "is cut short inside its header. Export or copy it again"
    for signatures, description in _SIGNATURES.items():
        if start.startswith(signatures):
            return description.format(known=known)
    if not start.strip(b"\0"):
        return "begins with nothing but zeros, like an unfinished download. Copy it again"
    return f"is not a splat file: it starts with {start[:8]!r}. {known}"
