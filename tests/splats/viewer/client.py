"""Ask a server of ours for a path, and read what a page holds."""

import base64
import http.client
import json
import re
import zipfile
import zlib
from contextlib import closing
from urllib.parse import urlsplit


def get(url, path, **headers):
    """Return a file, or the status that refuses it. The path goes as it is written."""
    return _ask(url, "GET", path, None, headers)


def post(url, path, text, **headers):
    return _ask(url, "POST", path, text, headers)


def _ask(url, method, path, body, headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(method, path, body, headers)
        answer = connection.getresponse()
        return answer.read() if answer.status in (200, 206) else answer.status


def files_inside(page):
    files = {}
    for name, text in re.findall(rb'data-file="(.*?)"[^>]*>([^<]*)</script>', page.read_bytes()):
        part = zlib.decompress(base64.a85decode(text.replace(b"~", b"<")))
        files[name.decode()] = files.get(name.decode(), b"") + part
    return files


def unpacked_pieces(page, folder):
    """Return a glob of the pieces as whole SOG files, each with any palette that they share."""
    files = files_inside(page)
    folder.mkdir(exist_ok=True)
    for name in (name for name in files if name.endswith(".sog")):
        (folder / name).write_bytes(files[name])
        if "palette.webp" in files:
            with zipfile.ZipFile(folder / name, "a") as archive:
                archive.writestr("palette.webp", files["palette.webp"])
    return folder / "*.sog"


def first_view(page):
    return json.loads(re.search(rb"const view = (.*);", page.read_bytes())[1])
