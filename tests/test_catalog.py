"""A new edit, output or input is one module and one entry in a table.

The toys are the very code of docs/architecture.md, put where its blocks say.
"""

import doctest
import importlib
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from plyfile import PlyData

import splatflow as sf
from splatflow.core.records import Output
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan
from splatflow.splats.catalog.outputs import OUTPUTS
from splatflow.splats.sources import open as _opening  # noqa: F401  (or its signature takes a toy's)
from splatflow.splats.writers.write import cloud_job
from tests.splats.reference import random_cloud, save_ply

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/architecture.md").read_text()
POINTS = np.array([[0, 0, 1], [4, 0, 2], [0, 5, 3], [6, 7, 4]], np.float32)


def write_both(cloud, destination):
    """A writer that holds the plans of two others."""
    ply = destination.parent / "beside.ply"
    jobs = (
        cloud_job(cloud, ply),
        sys.modules["splatflow.splats.writers.xyz"].write(cloud, destination),
    )

    def plan(context):
        plans = [job.plan(context) for job in jobs]
        return Plan(plans, lambda workspace: [workspace.execute(each) for each in plans][-1])

    return Job(plan, destination=destination, companions=[ply.name])


@pytest.fixture
def toys(tmp_path, monkeypatch):
    entries = [(OUTPUTS, Output(".both", f"{__name__}:write_both"))]
    for code in re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        path = code.split()[1]
        module_name = path.removesuffix(".py").replace("/", ".")
        if path.startswith("splatflow/splats/catalog/"):
            catalog = importlib.import_module(module_name)
            exec(code, dict(vars(catalog)), tables := {})
            for name, (_, entry) in tables.items():
                entries.append((getattr(catalog, name), entry))
        elif path == "splatflow/__init__.pyi":
            exec(code, {"__package__": "splatflow"}, exports := {})
            for name, function in exports.items():
                monkeypatch.setitem(vars(sf), name, function)
        else:
            assert (ROOT / path).parent.is_dir()
            module = ModuleType(module_name)
            monkeypatch.setitem(sys.modules, module.__name__, module)
            exec(compile(code, path, "exec"), vars(module))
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
        destination = "out.xyz"
        decimals = 1
    """
    LIFTED = "# 2 points\n0.0 0.0 11.0\n0.0 5.0 13.0\n"

    def test_the_pages_commands_and_example_run(self, cli):
        save_ply(scan := random_cloud(50), "scan.ply")
        (commands,) = re.findall(r"^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
        for line in commands.splitlines():
            assert cli(*shlex.split(line)[1:]).status == 0, line
        raised = scan.position.values + np.array([0, 0, 10])
        np.testing.assert_allclose(np.loadtxt("raised.xyz"), raised, 0, 0.0051)
        example = doctest.DocTestParser().get_doctest(sf.lift.__doc__, {"splatflow": sf}, "", "", 0)
        assert doctest.DocTestRunner().run(example) == (0, 1)

    def test_they_have_flags(self, cli):
        flags = "--every", "2", "--lift", "10", "--decimals", "1"
        assert cli("convert", "scan.xyz", "out.xyz", *flags).status == 0
        assert Path("out.xyz").read_text() == self.LIFTED
        assert "only to .xyz" in cli("convert", "scan.xyz", "out.ply", "--decimals", "1").err

    def test_they_are_steps_and_keys_of_a_pipeline(self, cli):
        Path("job.toml").write_text(self.PIPELINE)
        plan = cli("run", "job.toml", "--dry-run").out
        assert "2 splats -> out.xyz" in plan
        assert "tasks: Encoding 1, Joining 1" in plan
        assert "output 80 bytes" in plan
        assert "Encoding: 1 task" in cli("run", "job.toml").err
        assert Path("out.xyz").read_text() == self.LIFTED

    @pytest.mark.parametrize(
        ("right", "wrong", "message"),
        [
            ("[lift.", "[lfit.", "Did you mean 'lift'?"),
            ("height", "hieght", "Did you mean 'height'?"),
            ("every = 2", 'every = "2"', "must be a whole number"),
            ("decimals = 1", "decimals = 12", "Choose from: 0, 1, 2"),
        ],
    )
    def test_their_mistakes_are_found(self, cli, right, wrong, message):
        Path("job.toml").write_text(self.PIPELINE.replace(right, wrong))
        assert message in cli("run", "job.toml", "--dry-run").err

    def test_python_opens_edits_and_writes_them(self):
        cloud = sf.lift(sf.keep_where(sf.open_cloud("scan.xyz"), "x < 1"), height=10)
        written = sf.write_cloud(cloud, "out.xyz", decimals=1)
        assert (written.count, written.bytes) == (2, len(self.LIFTED))
        assert Path("out.xyz").read_text() == self.LIFTED

    def test_a_plan_holds_another_writers(self):
        sf.write_cloud(sf.open_cloud("scan.xyz"), "out.both")
        assert np.array_equal(np.loadtxt("out.both"), POINTS)
        assert np.array_equal(PlyData.read("beside.ply")["vertex"]["z"], POINTS[:, 2])


def test_the_page_names_only_modules_that_exist():
    named = set(re.findall(r"`((?:\w+/)+\w+\.py)`", PAGE))
    assert [
        at for at in named if not any((top / at).exists() for top in (ROOT, ROOT / "splatflow"))
    ] == []


def test_no_folder_has_more_than_twenty_modules():
    folders = {file.parent for file in (ROOT / "splatflow").rglob("*.py")}
    assert max(len(list(folder.glob("*.py"))) for folder in folders) <= 20
