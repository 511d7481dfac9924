"""The cache is rid only of a file too large to stay there, and of one that is being replaced."""

import os

import numpy as np
import pytest

from splatflow.core.job import Job
from splatflow.core.location import Location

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
    with Job(output, None, overwrite=True, identity=1) as job:
        job.file(3).write(0, b"new")
        assert dropped == [(b"earlier", 0, 0, os.POSIX_FADV_DONTNEED)] * replaces
        assert output.read_bytes() == b"earlier" if replaces else not output.exists()
        job.commit()
    assert output.read_bytes() == b"new"
