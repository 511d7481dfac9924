"""Name a file that holds something other than was expected. Each answer follows its name."""

import re

_KNOWN = "PLY, compressed PLY, .splat (by that ending), SPZ, SOG and zarr stores can be read"
_NO_SPLATS = "which holds no Gaussian splats. Export the splats themselves, as PLY"
_MARKUP = re.compile(rb"<(?:!doctype|!--|\?xml|[a-z][a-z0-9]+[\s>][\t\n\r -~]{8})")
_SIGNATURES = {
    (b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!", b"\xfd7zXZ", b"BZh", b"\x28\xb5\x2f\xfd"): (
        "is a compressed archive. Unpack it, and give the splat file inside"
    ),
    (b"LASF",): f"is a LAS point cloud, {_NO_SPLATS}",
    (b"ASTM-E57",): f"is an E57 point cloud, {_NO_SPLATS}",
    (b"# .PCD",): f"is a PCD point cloud, {_NO_SPLATS}",
    (b"solid ", b"Kaydara FBX", b"OFF\n", b"mtllib "): f"is a mesh, {_NO_SPLATS}",
    (b"glTF",): f"is a glTF model; {_KNOWN}",
    (b"\x89PNG", b"\xff\xd8\xff"): f"is a picture; {_KNOWN}",
    (b"RIFF",): "is a picture or a video. For a SOG scene, give its meta.json",
    (b"\xff\xfe", b"\xfe\xff"): "is text in UTF-16. If it is a PLY, save it as UTF-8",
    (b"\x00\x05\x16\x07",): "is a macOS side file (._name), not the file that it is named after",
}


def describe_impostor(start: bytes) -> str | None:
    """Recognize what arrives in place of a file whose download or checkout went wrong."""
    text = start[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not start.strip():
        return "is empty. Export or copy it again"
    if text.startswith((b"version https://git-lfs", b"version https://hawser")):
        return "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository"
    if _MARKUP.match(text):
        kind = "an XML" if text.startswith(b"<?xml") and b"<html" not in text else "an HTML"
        return (
            f"is {kind} page, perhaps a server's error or login page. Download the file again, "
            "from a direct link"
        )
    return None


def describe_stranger(start: bytes) -> str:
    """Say what a file in no format of ours seems to be."""
    if b"ply\r".startswith(start):
        return "is cut short inside its header. Export or copy it again"
    for signatures, description in _SIGNATURES.items():
        if start.startswith(signatures):
            return description
    if not start.strip(b"\0"):
        return "begins with nothing but zeros, like an unfinished download. Copy it again"
    return f"is not a splat file: it starts with {start[:8]!r}. {_KNOWN}"
