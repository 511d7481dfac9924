"""Paths in a pipeline or batch file, which are relative to that file."""

import glob
import os
import re
from urllib.parse import quote, urljoin

from splatflow.core.errors import SplatflowError
from splatflow.core.text import with_slashes
from splatflow.storage.location import Location


def resolve(file: Location, text: str, *, pattern: bool = False) -> str:
    """Return the path or URL that `text` means in `file`. With `pattern`, it may be a glob."""
    path = with_slashes(text)
    if not path.strip() or not path.replace(" ", "").isprintable():
        raise SplatflowError(f"{text!r:.60} is not a path or a URL.")
    if "://" in path or os.path.isabs(path) or path.startswith("~/"):
        Location.of(path)  # It refuses a URL that it cannot use.
        return path
    if re.match("[A-Za-z]:/", path):
        raise SplatflowError(f"{path} is on a Windows drive. Give a path relative to this file.")
    if not file.is_local:
        # urljoin resolves ".." only for the schemes that it knows.
        joined = urljoin(
            f"http://{file.url.partition('://')[2]}", quote(path) if file.is_http else path
        )
        return f"{file.protocol}://{joined.partition('://')[2]}"
    target = file.parent / path
    if pattern and glob.has_magic(path) and not os.path.lexists(target.url):
        # Brackets in the name of the file's own folder are not part of the pattern.
        return os.path.normpath(os.path.join(glob.escape(str(file.parent)), path))
    return str(target)


def covers(path: str, target: Location) -> bool:
    """Whether `path`, which may be a glob, names `target`, whether or not that exists."""
    url = Location.of(path).url
    if real_url(Location(url)) == real_url(target):
        return True
    if not glob.has_magic(path) or target.is_http:
        return False
    from fsspec.utils import glob_translate

    if target.is_local and not os.path.isabs(os.path.expanduser(path)):
        url = os.path.normpath(os.path.join(glob.escape(os.getcwd()), path))
    pattern = glob_translate(re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", url.replace(os.sep, "/")))
    return re.match(pattern, target.url.replace(os.sep, "/")) is not None


def real_url(location: Location) -> str:
    """Return the same text for every name of one file."""
    if location.is_local:
        return os.path.realpath(location.url).replace(os.sep, "/")
    return location.url
