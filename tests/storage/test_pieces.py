"""Pieces become the same file however they are cut."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splatflow import SplatflowError
from splatflow.core.sizes import MIB
from splatflow.storage import pieces as assemble
from splatflow.storage.location import Location
from splatflow.storage.pieces import Assembler, Span


@given(st.lists(st.tuples(st.binary(max_size=30), st.booleans())), st.integers(1, 40))
def test_parts_are_equal_but_for_the_last(tmp_path, pieces, step):
    whole, file, mixed = b"".join(data for data, _ in pieces), Location.of(tmp_path / "f"), []
    file.write(whole)
    for data, in_file in pieces:
        start = sum(map(assemble.size_of, mixed))
        mixed.append(Span(file, start, len(data)) if in_file else data)
    parts = [bytes(assemble.joined(part)) for part in assemble.recut(mixed, step)]
    assert parts == [whole[start : start + step] for start in range(0, len(whole), step)]


@given(st.integers(1, 5 * 2**40))
def test_parts_are_within_the_limits_of_s3(size):
    step = assemble.part_bytes(size)
    assert 5 * MIB <= step <= 5 * 2**30
    assert step * 10_000 >= size


def test_a_lost_piece_is_noticed(tmp_path):
    file = Assembler("out.bin", 6, Location.of(tmp_path), in_place=False)
    file.write(4, b"ef")
    file.write(0, b"a", b"b")
    with pytest.raises(SplatflowError, match="at byte 2 has gone"):
        file.pieces()
    file.write(2, b"cd")
    file.write(2, b"")
    assert assemble.joined(file.pieces()) == b"abcdef"
