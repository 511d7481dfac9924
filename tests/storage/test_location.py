import os
from pathlib import Path

import pytest

from splatflow.storage.location import Location


@pytest.mark.parametrize("relative", [True, False])
def test_brackets_in_a_folder_that_exists_are_no_pattern(tmp_path, monkeypatch, relative):
    monkeypatch.chdir(tmp_path)
    for name in ("site [1]/a.ply", "site 1/b.ply", "site 2/c.ply"):
        Location.of(name).write(b"ply")

    def matched(pattern):
        return [
            at.name for at in Location.of(pattern if relative else tmp_path / pattern).matches()
        ]

    assert matched("site [1]/*.ply") == ["a.ply"]
    assert matched("site [12]/*.ply") == ["b.ply", "c.ply"]
    assert matched("**/[ab].ply") == ["b.ply", "a.ply"]


def test_a_file_url_keeps_its_host():
    assert Path(Location.of("file://nas/share/a%20b.ply").url) == Path("//nas/share/a b.ply")
    assert Location.of("file://localhost/a.ply").url == os.path.abspath("/a.ply")
