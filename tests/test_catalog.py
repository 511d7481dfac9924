"""A new output, input or edit is one module and one entry in a table. This is the toys' module."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from plyfile import PlyData

import splatflow as sf
from splatflow.core.records import Input, Option, Output, Step
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan
from splatflow.engine.workspace.joining import filling
from splatflow.splats import catalog
from splatflow.splats.cloud import DIMS, SIZES, Cloud
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless
from splatflow.splats.writers.write import cloud_job

ROOT = Path(__file__).parent.parent
POINTS = np.array([[0, 0, 1], [4, 0, 2], [0, 5, 3], [6, 7, 4]], np.float32)


def open_xyz(found, every=1):
    position = np.loadtxt(found.location.url, np.float32)[::every]
    parts = [(len(position), partial(as_splats, position))]
    return Cloud.of(f"{found.token}-{every}", parts, 0, inputs=[found.location])


def as_splats(position):
    shapes = {name: [SIZES[dim] for dim in DIMS[name][1:]] for name in DIMS if name != "sh_rest"}
    block = {name: np.ones((len(position), *shape), np.float32) for name, shape in shapes.items()}
    return block | {"position": position}


def lift(cloud, *, height: float = 1.0):
    moved = cloud.mapped(partial(lifted, height), ["position"], np.float32, (3,))
    return cloud.with_columns(position=moved)


def lifted(height, block):
    return block["position"] + np.float32([0, 0, height])


def write_points(cloud, destination, bits=32):
    rows = Arrangement(cloud, "keep", Sink(Lossless.of(cloud.columns, ["position"])))
    dtype = np.dtype(f"<f{bits // 8}")

    def plan(context):
        sizes = [3 * dtype.itemsize * len(span) for span in rows.spans()]
        writing, file = rows.ranges("Pointing"), filling(destination, sum(sizes), sizes, context)

        def run(workspace):
            with file.run(workspace) as parts:
                writing.run(workspace, put_points, parts, dtype)
            return rows.written()

        return Plan([writing, file], run)

    return rows.job(destination, plan)


def put_points(rows, file, dtype):
    file.write(3 * dtype.itemsize * rows.start, rows.block()["position"].astype(dtype))


def write_both(cloud, destination):
    """A writer that holds the plans of two others."""
    ply = destination.parent / "beside.ply"
    jobs = write_points(cloud, destination), cloud_job(cloud, ply)

    def plan(context):
        plans = [job.plan(context) for job in jobs]
        return Plan(plans, lambda workspace: [workspace.execute(each) for each in plans][-1])

    return Job(plan, destination=destination, companions=[ply.name])


@pytest.fixture
def toys(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "toys", sys.modules[__name__])
    every, bits = Option("every", "keep each Nth", int), Option("bits", "", int, choices=(32, 64))
    entries = [
        (catalog.INPUTS, Input("XYZ", "toys:open_xyz", (".xyz",), options=[every])),
        (catalog.EDITS, Step("lift", "toys:lift", [Option("height", "", float, flag="--lift")])),
        (catalog.OUTPUTS, Output(".points", "toys:write_points", [bits])),
        (catalog.OUTPUTS, Output(".both", "toys:write_both")),
    ]
    for table, entry in entries:
        table.append(entry)
    monkeypatch.chdir(tmp_path)
    np.savetxt("scan.xyz", POINTS)
    yield
    for table, entry in entries:
        table.remove(entry)


@pytest.mark.usefixtures("toys")
class TestToys:
    PIPELINE = """
        [open_cloud.scan]
        paths = "scan.xyz"
        every = 2
        [lift.up]
        cloud = "scan"
        height = 10
        [write_cloud.out]
        cloud = "up"
        destination = "out.points"
        bits = 64
    """
    LIFTED = POINTS[::2] + np.array([0, 0, 10])

    def test_they_have_flags(self, cli):
        flags = "--every", "2", "--lift", "10", "--bits", "64"
        assert cli("convert", "scan.xyz", "out.points", *flags).status == 0
        assert np.array_equal(np.fromfile("out.points", "<f8").reshape(-1, 3), self.LIFTED)
        assert "only to .points" in cli("convert", "scan.xyz", "out.ply", "--bits", "64").err

    def test_they_are_steps_and_keys_of_a_pipeline(self, cli):
        Path("job.toml").write_text(self.PIPELINE)
        plan = cli("run", "job.toml", "--dry-run").out
        assert "2 splats -> out.points" in plan
        assert "tasks: Pointing 1" in plan
        assert "output 48 bytes" in plan
        assert "Pointing: 1 task" in cli("run", "job.toml").err
        assert np.array_equal(np.fromfile("out.points", "<f8").reshape(-1, 3), self.LIFTED)

    @pytest.mark.parametrize(
        ("right", "wrong", "message"),
        [
            ("[lift.", "[lfit.", "Did you mean 'lift'?"),
            ("height", "hieght", "Did you mean 'height'?"),
            ("every = 2", 'every = "2"', "must be a whole number"),
            ("bits = 64", "bits = 8", "Choose from: 32, 64."),
        ],
    )
    def test_their_mistakes_are_found(self, cli, right, wrong, message):
        Path("job.toml").write_text(self.PIPELINE.replace(right, wrong))
        assert message in cli("run", "job.toml", "--dry-run").err

    def test_python_opens_and_writes_them(self):
        written = sf.write_cloud(sf.open_cloud("scan.xyz", every=2), "out.points")
        assert (written.count, written.bytes) == (2, 24)
        assert np.array_equal(np.fromfile("out.points", "<f4").reshape(-1, 3), POINTS[::2])

    def test_a_plan_holds_another_writers(self):
        sf.write_cloud(sf.open_cloud("scan.xyz"), "out.both")
        assert np.array_equal(np.fromfile("out.both", "<f4").reshape(-1, 3), POINTS)
        assert np.array_equal(PlyData.read("beside.ply")["vertex"]["z"], POINTS[:, 2])


def test_no_folder_has_more_than_twenty_modules():
    folders = {file.parent for file in (ROOT / "splatflow").rglob("*.py")}
    assert max(len(list(folder.glob("*.py"))) for folder in folders) <= 20
