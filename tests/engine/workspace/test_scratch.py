"""Scratch has one live owner, and a dead run's is resumed or swept."""

import contextlib
import gc
import json
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from splatflow import Resources, SplatflowError
from splatflow.core.errors import ResumableError
from splatflow.engine.calls import Call
from splatflow.engine.workspace import claim as claim_module
from splatflow.engine.workspace.claim import BusyError, Claim
from splatflow.engine.workspace.folders import KEPT_SECONDS, Folders, sweep
from splatflow.engine.workspace.journal import Journal
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from tests.support.jobs import run_stage, staged, writing

NAME = "splatflow-0123456789abcdef"
_HOLD = f"""
import sys
from splatflow.engine.workspace.claim import Claim
from splatflow.storage.location import Location
for root, resumable in zip(sys.argv[1:], (True, False)):
    Claim(Location.of(root) / "{NAME}", "working", resumable=resumable).save(note="mine")
print(flush=True)
sys.stdin.read()
"""


def age(folder, seconds):
    for path in [folder, *folder.rglob("*")]:
        os.utime(path, (time.time() - seconds,) * 2)


def claim_from_elsewhere(folder, number=1, **state):
    folder.mkdir(exist_ok=True)
    record = {"host": "node7", "machine": "node7", "pid": 1, "id": "x", "resumable": True, **state}
    (folder / f"claim-{number}.json").write_text(json.dumps(record))


def test_a_folder_is_its_owners_until_the_process_dies(tmp_path):
    kept, passing, elsewhere = tmp_path / "kept", tmp_path / "passing", Location.of(tmp_path)
    command = [sys.executable, "-c", _HOLD, kept, passing]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        with pytest.raises(BusyError, match=f"process {owner.pid}"):
            Claim(Location.of(kept / NAME), "working", resumable=True)
        age(tmp_path, 2 * KEPT_SECONDS)
        sweep(elsewhere)
        assert (kept / NAME).exists()
        assert (passing / NAME).exists()
        owner.kill()

    # Any later run on this machine finds them, wherever its own scratch is.
    age(tmp_path, KEPT_SECONDS - 600)
    sweep(elsewhere)
    assert not (passing / NAME).exists()
    heir = Claim(Location.of(kept / NAME), "working", resumable=True)
    assert heir.inherited["note"] == "mine"
    heir.keep()
    age(tmp_path, KEPT_SECONDS + 600)
    sweep(elsewhere)
    assert not (kept / NAME).exists()


def test_a_reused_process_number_does_not_keep_a_claim_alive(tmp_path):
    Claim(Location.of(tmp_path / NAME), "working", resumable=False).keep()
    state = json.loads((tmp_path / NAME / "claim-1.json").read_text())
    claim_from_elsewhere(tmp_path / NAME, **{**state, "pid": os.getppid(), "started": -99})
    sweep(Location.of(tmp_path))
    assert not os.listdir(tmp_path)


def test_of_many_rivals_one_wins(tmp_path):
    start, won = threading.Barrier(8), []

    def compete():
        start.wait()
        with contextlib.suppress(BusyError):
            won.append(Claim(Location.of(tmp_path / NAME), "working", resumable=True))

    rivals = [threading.Thread(target=compete) for _ in range(8)]
    for rival in rivals:
        rival.start()
    for rival in rivals:
        rival.join()
    assert len(won) == 1
    won[0].remove()


@pytest.mark.parametrize("seeming_age", [0, 90, 86_400, "unknown"])
def test_another_machines_claim_is_watched(tmp_path, monkeypatch, seeming_age):
    folder = tmp_path / NAME

    def refresh(_=None):
        claim_from_elsewhere(folder, refreshed=time.time(), resumable=False, started=str(tmp_path))
        when = 0 if seeming_age == "unknown" else time.time() - seeming_age
        os.utime(folder / "claim-1.json", (when, when))

    refresh()
    sweep(Location.of(tmp_path))
    assert os.listdir(folder) == ["claim-1.json"]
    monkeypatch.setattr(time, "sleep", refresh)
    with pytest.raises(BusyError, match="on node7"):
        Claim(Location.of(folder), "working", resumable=True)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(claim_module, "SILENT_SECONDS", 0.2)
    Claim(Location.of(folder), "working", resumable=True).remove()
    assert not folder.exists()


def test_a_run_that_was_taken_over_neither_commits_nor_cleans_up(tmp_path):
    with writing(tmp_path / "out.bin", None, overwrite=False, identity=1) as job:
        staged(job).write(b"both runs write here")
        claim_from_elsewhere(tmp_path / ".out.bin.splatflow", 2)
        with pytest.raises(SplatflowError, match="took it over"):
            job.commit()
    assert staged(job).exists()
    assert not (tmp_path / "out.bin").exists()


def test_sweeping_takes_only_what_is_ours(tmp_path):
    for path in (f"{NAME}/notes.txt", ".a.ply.splatflow/0123abcd/scratch/late", "mine/0123abcd/x"):
        Location.of(tmp_path / path).write(b"x")
    claim_from_elsewhere(tmp_path / "splatflow-results")
    sweep(Location.of(tmp_path))
    assert len(os.listdir(tmp_path)) == 4
    age(tmp_path, 2 * KEPT_SECONDS)
    sweep(Location.of(tmp_path))
    assert sorted(os.listdir(tmp_path)) == ["mine", NAME, "splatflow-results"]


def test_sweeping_brings_back_an_output_that_was_set_aside(tmp_path, monkeypatch):
    def write(data):
        with writing(tmp_path / "out.d", None, overwrite=True, identity=data) as job:
            (staged(job) / "inner").write(data)
            job.commit()

    write(b"old")
    with monkeypatch.context() as killed:
        killed.setattr(
            os,
            "replace",
            lambda old, new: old.endswith(f"output{os.sep}out.d") or os.rename(old, new),
        )
        killed.setattr(Folders, "remove", lambda _: None)
        write(b"new")
    assert not (tmp_path / "out.d").exists()
    age(tmp_path, 2 * KEPT_SECONDS)
    sweep(Location.of(tmp_path))
    assert os.listdir(tmp_path) == ["out.d"]
    assert (tmp_path / "out.d/inner").read_bytes() == b"old"


def test_a_result_in_scratch_goes_with_its_last_reference(tmp_path):
    with Workspace(Resources(scratch=tmp_path), identity=1) as workspace:
        (workspace.scratch / "x").write(b"x")
    folders, copy = workspace.folders, pickle.loads(pickle.dumps(workspace.folders))
    del workspace
    assert os.listdir(tmp_path)
    del folders
    assert (os.listdir(tmp_path), copy.claims) == ([], [])


def test_scratch_is_claimed_only_for_work_that_uses_it(tmp_path):
    with Workspace(Resources(scratch=tmp_path)) as workspace:
        assert not os.listdir(tmp_path)
        (workspace.scratch / "x").write(b"x")
        assert os.listdir(tmp_path)
    assert not os.listdir(tmp_path)


def stashed(root, identity, ran):
    with Workspace(Resources(scratch=root), identity=identity) as stash:
        run_stage(stash, "Reading", [Call(ran.append, identity)])
    return stash


def test_stashes_of_the_same_work_never_share_a_folder(tmp_path):
    first, second = stashed(tmp_path, "a", ran := []), stashed(tmp_path, "a", ran)
    assert (ran, len(os.listdir(tmp_path))) == (["a", "a"], 2)
    del first
    gc.collect()
    assert [second.scratch.url.startswith(str(path)) for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize(("identity", "runs"), [("a", ["a"]), ("b", ["a", "b"])])
def test_a_stash_outlives_the_lost_cluster_of_a_later_run(identity, runs, tmp_path):
    stash = stashed(tmp_path, "a", ran := [])
    with pytest.raises(ResumableError), Workspace(None, inputs=[stash.scratch]):
        raise ResumableError("lost")
    stash.folders.remove()
    stashed(tmp_path, identity, ran).folders.remove()
    assert (ran, os.listdir(tmp_path)) == (runs, [])


def lose_then_rerun(folder, between, identity=1):
    """Return how often a task ran, in a run that was cut short and its rerun."""
    ran = []

    def work(error):
        with writing(folder / "out.bin", None, overwrite=False, identity=identity) as job:
            run_stage(job, "Writing", [Call(ran.append, 1)])
            raise error

    with pytest.raises(ResumableError):
        work(ResumableError("lost"))
    between()
    with pytest.raises(ZeroDivisionError):
        work(ZeroDivisionError)
    return len(ran)


def test_what_is_resumed(tmp_path, monkeypatch):
    def free(size):
        return lambda: monkeypatch.setattr("splatflow.engine.budget.free_memory", lambda: size)

    monkeypatch.setattr("splatflow.engine.budget._cores", lambda: 1)
    free(10**9)()
    assert lose_then_rerun(tmp_path, free(9 * 10**8)) == 1
    assert lose_then_rerun(tmp_path, free(3 * 10**8)) == 2
    assert lose_then_rerun(tmp_path, lambda: None, identity=None) == 2
    rebooted = psutil.boot_time() + 3600
    assert (
        lose_then_rerun(
            tmp_path, lambda: monkeypatch.setattr(psutil, "boot_time", lambda: rebooted)
        )
        == 2
    )


def test_a_journal_gives_back_only_whole_records_of_plain_data(tmp_path):
    ledger = Journal(Location.of(tmp_path), resumed=True).stage("Writing", 4)
    for index, result in enumerate([np.arange(3), "to be cut short", Path("not ours"), None]):
        ledger.recorder(index)(result)
    os.truncate((ledger.folder / "1").url, 12)
    finished = ledger.finished()
    assert sorted(finished) == [0, 3]
    assert finished[0].tolist() == [0, 1, 2]
