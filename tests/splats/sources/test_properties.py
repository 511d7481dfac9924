"""Properties that hold for every sound PLY."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import splatflow as sf
from splatflow.formats.ply.comments import format_comments, parse_comments
from splatflow.formats.ply.header import Property
from splatflow.formats.ply.text import parse_rows
from tests.splats.sources.plies import assert_holds, columns_of, opened, save
from tests.support.web_formats import random_block


@settings(max_examples=40)
@given(
    count=st.integers(1, 150),
    coeffs=st.sampled_from([0, 3, 8]),
    body=st.sampled_from([{}, {"byte_order": ">"}, {"text": True}]),
    extras=st.lists(st.sampled_from(["u1", "i2", "u4", "f4", "f8"]), max_size=4),
    random=st.randoms(use_true_random=True),
)
def test_any_sound_layout(tmp_path, small_pieces, count, coeffs, body, extras, random):
    block = random_block(count, coeffs)
    share = random.choice([0, 0.3, 1])
    columns = [
        (name, values.astype("f8" if random.random() < share else "f4"))
        for name, values in columns_of(block).items()
    ]
    if random.random() < 0.5:
        random.shuffle(columns)
    for index, dtype in enumerate(extras):
        columns.insert(random.randint(0, len(columns)), (f"extra{index}", np.ones(count, dtype)))
    cloud = opened(save(tmp_path / "a.ply", dict(columns), **body))[0]
    for index, dtype in enumerate(extras):
        np.testing.assert_array_equal(cloud[f"extra{index}"], np.ones(count, dtype), strict=True)
    assert_holds(cloud[list(block)], block)


@given(
    origin=st.tuples(*[st.floats(-1e300, 1e300)] * 3),
    code=st.integers(1, 999_999),
    others=st.lists(st.text()),
)
def test_comments_come_back_exactly(origin, code, others):
    attrs = {"crs": f"EPSG:{code}", "render_mode": "mip"}
    assert parse_comments([*others, *format_comments(origin, attrs)], "") == (origin, attrs)


@given(crs=st.text(min_size=1).map(lambda text: f"LOCAL_CS[{text * 30} end_header]"))
def test_any_crs_comes_back_from_short_plain_comments(crs):
    comments = format_comments(None, {"crs": crs})
    assert parse_comments(comments, "") == (None, {"crs": crs})
    for comment in comments:
        assert comment.isascii()
        assert comment.isprintable()
        assert len(comment) < 256
        assert "end_header" not in comment


@settings(max_examples=300)
@given(
    st.builds(format, st.floats(), st.sampled_from(["", ".9g", ".18e", ".30f", "+.3E"]))
    | st.text("0123456789.+-eEinf", min_size=1, max_size=8)
)
def test_numbers_in_text_are_read_as_python_reads_them(word):
    arguments = f"1 {word}".encode(), 0, 1, [Property("a", "f4"), Property("b", "f8")], "a.ply", 0
    try:
        expected = float(word)
    except ValueError:
        with pytest.raises(sf.SplatflowError, match="not a number"):
            parse_rows(*arguments)
    else:
        np.testing.assert_allclose(parse_rows(*arguments), [[1, expected]], rtol=5e-16)
