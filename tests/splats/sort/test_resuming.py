"""A writer that holds its encoded splats in memory makes them again from the runs in scratch."""

from unittest import mock

import pytest

import splatflow as sf
from splatflow.core.errors import ResumableError
from splatflow.engine.workspace.workspace import Workspace
from splatflow.splats.sort import arrange
from tests.support.outputs import random_cloud


@pytest.mark.parametrize("name", ["a.spz", "a.sog"])
def test_a_run_that_was_cut_off_while_compressing_carries_on(name, monkeypatch, tmp_path):
    sf.write_cloud(random_cloud(1000), tmp_path / "scan.ply")
    cloud, options = sf.open_cloud(tmp_path / "scan.ply"), {"order": "morton", "up": "y"}
    sf.write_cloud(cloud, whole := tmp_path / "whole" / name, **options)
    monkeypatch.setattr(arrange, "_MOST_ROWS_HELD", 0)  # So that the sort spills.
    run, is_resumable = Workspace.run, {}

    def cut_off(workspace, stage, *args):
        is_resumable[stage.name] = stage.resumable
        if stage.name == "Compressing":
            raise ResumableError("The run is cut off.")
        return run(workspace, stage, *args)

    with mock.patch.object(Workspace, "run", cut_off), pytest.raises(ResumableError):
        sf.write_cloud(cloud, tmp_path / name, **options)
    assert (is_resumable["Sorting"], is_resumable["Encoding"]) == (True, False)
    with mock.patch.object(arrange, "spill", side_effect=AssertionError("It sorts again.")):
        sf.write_cloud(cloud, tmp_path / name, **options)
    assert (tmp_path / name).read_bytes() == whole.read_bytes()
