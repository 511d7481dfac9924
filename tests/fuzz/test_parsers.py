"""A short, seeded run of each fuzz target. `python -m tests.fuzz` runs one for longer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.targets import TARGETS, check, save_damaged


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_damage_gives_a_result_or_our_own_error(name, tmp_path):
    make_samples, parse = TARGETS[name]
    originals = make_samples(tmp_path)

    @settings(max_examples=300 if name == "ply" else 40)
    @given(st.data())
    def run(data):
        check(parse, save_damaged(data.draw, originals, tmp_path / "damaged"))

    run()
