import pytest

from splatflow.splats.sources.ply import binary as binary_ply
from splatflow.splats.sources.ply import body as ply_body
from splatflow.splats.sources.ply import open as ply
from splatflow.splats.sources.ply import text as text_ply
from splatflow.storage.location import Location
from tests.support.web_formats import random_block


@pytest.fixture
def block():
    return random_block(200, 3)


@pytest.fixture
def small_pieces(monkeypatch):
    """Make a few hundred splats take the paths of a large file: many pieces, and many blocks."""
    for module in (binary_ply, ply_body, text_ply):
        monkeypatch.setattr(module, "PIECE_BYTES", 3001)
    monkeypatch.setattr(ply, "rows_per_block", lambda _: 64)


@pytest.fixture
def reads(monkeypatch):
    """The size of every read of a file from now on."""
    sizes = []
    read, read_into = Location.read, Location.read_into

    def counted_read(self, *span):
        data = read(self, *span)
        sizes.append(len(data))
        return data

    def counted_read_into(self, buffer, offset=0):
        sizes.append(memoryview(buffer).nbytes)
        return read_into(self, buffer, offset)

    monkeypatch.setattr(Location, "read", counted_read)
    monkeypatch.setattr(Location, "read_into", counted_read_into)
    return sizes
