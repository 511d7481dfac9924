import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import splatflow as sf
from splatflow.engine.budget import Budget, bounding_whole_process, free_memory
from splatflow.splats.sort.sizing import SortShape, fit_sizes, range_bytes

WORK = st.builds(
    SortShape,
    rows=st.integers(1, 10**10) | st.integers(1, 10**6),
    block_rows=st.integers(1, 300_000),
    source_bytes=st.integers(56, 400),
    record_bytes=st.integers(11, 100).map(lambda words: 4 * words),
    granule=st.sampled_from([1, 256, 65_536, 131_072]),
    output_bytes=st.integers(0, 130),
    fixed_bytes=st.integers(0, 40 * 10**6),
    sorts=st.booleans(),
    remote=st.booleans(),
)


@settings(max_examples=500)
@given(WORK, st.integers(10**6, 10**9) | st.integers(10**9, 10**11), st.integers(1, 64))
def test_a_plan_fits_its_budget_or_names_one_that_would(work, memory, workers):
    budget = Budget.local(sf.Resources(memory=memory, workers=workers))
    try:
        sizes = fit_sizes(work, budget)
    except sf.SplatflowError as refusal:
        needed = str(refusal).partition("at least ")[2].partition(".")[0]
        assert sf.Resources(memory=needed).memory > memory
        budget = Budget.local(sf.Resources(memory=needed, workers=workers))
        sizes = fit_sizes(work, budget)
    assert sizes.range_rows > 0
    assert sizes.range_rows % work.granule == 0
    assert sizes.run_rows % work.block_rows == 0
    assert sizes.read_bytes <= budget.most_bytes
    assert (
        range_bytes(work, min(sizes.range_rows, work.rows), sizes.bucket_rows) <= budget.most_bytes
    )


def test_a_command_counts_its_own_libraries():
    resources = sf.Resources(memory="512MB", workers=16)
    with bounding_whole_process():
        command = Budget.local(resources)
    assert command.slots * command.task_bytes < 260e6 < Budget.local(resources).most_bytes
    assert 1 < command.slots < 16


def test_free_memory_honours_a_containers_limit(tmp_path):
    (tmp_path / "cgroup").write_text("0::/pod/job\n")
    (tmp_path / "pod/job").mkdir(parents=True)
    for folder, limit in (("pod", "300000000"), ("pod/job", "max")):
        (tmp_path / folder / "memory.max").write_text(limit)
        (tmp_path / folder / "memory.current").write_text("250000000")
        (tmp_path / folder / "memory.stat").write_text("anon 100000000\nfile 150000000\n")
    assert free_memory(tmp_path, tmp_path / "cgroup") == 200_000_000


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MB", 512 * 10**6), ("1.5 gb", 15 * 10**8), ("2GiB", 2**31), ("64M", 64 * 10**6)],
)
def test_sizes_as_people_type_them(text, size):
    assert sf.Resources(memory=text).memory == size


@pytest.mark.parametrize(
    "options", [{"memory": "lots"}, {"memory": -1}, {"workers": 0}, {"workers": 1.5}]
)
def test_bad_resources_are_refused(options):
    with pytest.raises(sf.SplatflowError):
        sf.Resources(**options)
