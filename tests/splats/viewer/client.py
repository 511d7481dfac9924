"""Ask a server of ours for a path."""

import http.client
from contextlib import closing
from urllib.parse import urlsplit


def get(url, path, **headers):
    """Return a file, or the status that refuses it. The path goes as it is written."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("GET", path, headers=headers)
        answer = connection.getresponse()
        return answer.read() if answer.status == 200 else answer.status
