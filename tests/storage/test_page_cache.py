"""What the system's cache is asked to load and to drop."""

import os
import threading

import numpy as np
import pytest

from splatflow.engine.workspace.joining import filling
from splatflow.storage.location import Location
from splatflow.storage.page_cache import read_ahead, releasing_behind
from tests.support.jobs import writing

pytestmark = pytest.mark.skipif(
    not hasattr(os, "posix_fadvise"), reason="the system takes no such advice"
)


@pytest.mark.parametrize(("share_of_memory", "is_dropped"), [(0.01, False), (0.9, True)])
def test_what_is_dropped(share_of_memory, is_dropped, tmp_path, monkeypatch):
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    (sparse := tmp_path / "scan").write_bytes(b"12345678")
    os.truncate(sparse, int(share_of_memory * memory))
    advice, block = [], np.empty(2**21, np.uint8)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, *given: advice.append(given))
    Location.of(sparse).read_into(block, 5)
    assert bytes(block[:4]) == b"678\0"
    assert advice == [(5, 2**21, os.POSIX_FADV_DONTNEED)] * is_dropped


@pytest.mark.parametrize("replaces", [False, True])
def test_an_earlier_output_is_dropped_and_stays_whole(replaces, tmp_path, monkeypatch):
    output, dropped, advise = tmp_path / "out.bin", [], os.posix_fadvise
    if replaces:
        output.write_bytes(b"earlier")

    def recorded(descriptor, *advice):
        dropped.append((os.pread(descriptor, 99, 0), *advice))
        advise(descriptor, *advice)

    monkeypatch.setattr(os, "posix_fadvise", recorded)
    with writing(output, None, overwrite=True, identity=1) as job:
        file = filling(job.output.destination, 3, [3], job.context)
        with file.run(job) as assembler:
            assembler.write(0, b"new")
        assert dropped == [(b"earlier", 0, 0, os.POSIX_FADV_DONTNEED)] * replaces
        assert output.read_bytes() == b"earlier" if replaces else not output.exists()
        job.commit()
    assert output.read_bytes() == b"new"


def test_only_a_file_that_can_stay_is_read_ahead(tmp_path, monkeypatch):
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name, size in (("small", 3_000_001), ("huge", memory)):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    loaded, send, before = [], os.sendfile, set(threading.enumerate())
    monkeypatch.setattr(os, "sendfile", lambda *given: loaded.append(send(*given)))
    for name in ("small", "huge", "pipe", "folder", "missing", "nul\0"):
        read_ahead(str(tmp_path / name))
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
    assert loaded == [3_000_001]


def test_a_large_output_is_released_as_it_is_filled(tmp_path, monkeypatch):
    file, swept, advise = Location.of(tmp_path / "out"), threading.Event(), os.posix_fadvise
    file.allocate(size := 2**28 + 1)
    file.write_at(size - 2, b"ab")

    def recorded(descriptor, at, length, advice):
        advise(descriptor, at, length, advice)
        if at + length >= size and advice == os.POSIX_FADV_DONTNEED:
            swept.set()

    monkeypatch.setattr(os, "posix_fadvise", recorded)
    before = set(threading.enumerate())
    with releasing_behind(file.url):
        assert swept.wait(30)
    assert set(threading.enumerate()) <= before
    assert file.read(size - 3) == b"\0ab"


def test_making_room_for_a_write_keeps_the_rest_of_the_file(tmp_path):
    file, first, second = Location.of(tmp_path / "out"), b"a" * (2**20 + 5), b"b" * (2**20 + 9)
    file.allocate(len(first) + len(second) + 3)
    file.write_at(len(first), second[:4], second[4:])
    file.write_at(0, first)
    assert file.read() == first + second + bytes(3)
