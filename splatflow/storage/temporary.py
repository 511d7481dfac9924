"""The system's folder for large temporary files."""

import os
import tempfile


def temporary_folder() -> str:
    # /tmp is often held in memory, where /var/tmp is on disk.
    if not {"TMPDIR", "TEMP", "TMP"} & os.environ.keys() and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return tempfile.gettempdir()
