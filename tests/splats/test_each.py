"""`--each`: the bytes of single conversions, whatever befalls the other inputs."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import splatflow as sf
from splatflow.engine.runner import Runner
from tests.splats.reference import random_cloud, save_ply
from tests.support.outputs import contents

EDITS = [{"step": "keep_where", "condition": "x > 0"}, {"step": "decimate", "fraction": 0.5}]
FLAGS = ["--where", "x > 0", "--decimate", "50%"]


@pytest.fixture
def frames(tmp_path):
    (folder := tmp_path / "frames").mkdir()
    for number in range(4):
        save_ply(random_cloud(300 + number, seed=number), folder / f"take 1.{number}.ply")
    return folder


@pytest.mark.parametrize("name", ["{name}.compressed.ply", "{name}/meta.json", "{name}.zarr"])
def test_every_way_in_writes_what_single_conversions_do(name, frames, cli, scheduler, tmp_path):
    for frame in frames.iterdir():
        cli("convert", frame, tmp_path / "singly" / name.format(name=frame.stem), *FLAGS)
    for way, flags in (("threads", []), ("cluster", ["--scheduler", scheduler])):
        outcome = cli("convert", frames / "*.ply", tmp_path / way / name, "--each", *FLAGS, *flags)
        assert "Wrote 4 outputs" in outcome.err
        assert "Surveying" not in outcome.err
    assert len(sf.convert_each(frames / "*.ply", tmp_path / "python" / name, edits=EDITS)) == 4
    (tmp_path / "job.toml").write_text(
        f'[convert_each.a]\npaths = "frames/*.ply"\ndestination = "pipeline/{name}"\n'
        'edits = [{step = "keep_where", condition = "x > 0"}, {step = "decimate", fraction = 0.5}]'
    )
    assert "Converting 4" in cli("run", tmp_path / "job.toml", "--dry-run").out
    assert cli("run", tmp_path / "job.toml").status == 0
    for way in ("threads", "cluster", "python", "pipeline"):
        assert contents(tmp_path / way) == contents(tmp_path / "singly")


def test_a_pipeline_reads_what_each_wrote_and_checks_its_edits(frames, cli, tmp_path):
    text = (
        '[open_cloud.all]\npaths = "web/*.spz"\n'
        '[write_cloud.one]\ncloud = "all"\ndestination = "one.ply"\n'
        '[convert_each.a]\npaths = "frames/*.ply"\ndestination = "web/{name}.spz"\n'
    )
    (tmp_path / "job.toml").write_text(text + 'edits = [{step = "crop", bx = 1}, {step = "crp"}]')
    mistakes = cli("run", tmp_path / "job.toml").err
    assert ("Did you mean 'box'" in mistakes, "Did you mean 'crop'" in mistakes) == (True, True)
    (tmp_path / "job.toml").write_text(text)
    assert cli("run", tmp_path / "job.toml").status == 0
    assert sf.open_cloud(tmp_path / "one.ply").sizes["splat"] == 1206
    assert len(list((tmp_path / "web").iterdir())) == 4


def test_a_bad_file_stops_nothing_and_a_rerun_does_only_that(frames, cli):
    bad, command = (
        frames / "take 1.2.ply",
        ["convert", frames / "*.ply", frames / "{name}.compressed.ply"],
    )
    whole = bad.read_bytes()
    bad.write_bytes(whole[:-50])
    outcome = cli(*command, "--each")
    assert outcome.status == 1
    assert f"{bad} is cut short" in outcome.err
    made = {path: path.stat().st_mtime_ns for path in frames.glob("*.compressed.ply")}
    assert len(made) == 3
    bad.write_bytes(whole)
    outcome = cli(*command, "--each")
    assert (outcome.status, "Kept 3" in outcome.err, "Wrote 1 output:" in outcome.err) == (
        0,
        True,
        True,
    )
    assert made == {path: path.stat().st_mtime_ns for path in made}
    assert len(list(frames.iterdir())) == 8
    assert "also an input" in cli(*command, "--each", "--overwrite").err


def test_a_second_run_takes_none_of_its_own_outputs_for_an_input(frames, cli, tmp_path):
    (tmp_path / "job.toml").write_text(
        '[convert_each.a]\npaths = "frames/*.ply"\ndestination = "frames/{name}_small.ply"\n'
    )
    assert cli("run", tmp_path / "job.toml").status == 0
    once, output = contents(frames), frames / "{name}_small.ply"
    assert len(once) == 8
    assert cli("run", tmp_path / "job.toml").status == 0
    assert "Left out" in cli("convert", frames / "*.ply", output, "--each").err
    assert "in quotes" in cli("convert", *frames.iterdir(), output, "--each").err
    assert contents(frames) == once


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it signals one thread")
def test_ctrl_c_stops_the_conversions_in_hand(frames, cli, tmp_path, monkeypatch):
    """The signal reaches the main thread, while other threads are between two stages."""
    run, stopping, once = Runner.run, threading.Event(), threading.Lock()

    def interrupting(runner, *arguments, **options):
        if threading.current_thread() is not threading.main_thread():
            if once.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            stopping.wait(60)
        return run(runner, *arguments, **options)

    def leaving(pool, *_):
        if threading.current_thread() is threading.main_thread() and once.locked():
            stopping.set()
        pool.shutdown()

    monkeypatch.setattr(Runner, "run", interrupting)
    monkeypatch.setattr(ThreadPoolExecutor, "__exit__", leaving)
    output = tmp_path / "out/{name}.splat"
    assert cli("convert", frames / "*.ply", output, "--each", "--max-size", "5kB").status == 130
    assert not contents(tmp_path / "out")


def test_a_warning_comes_once_and_names_a_file(frames, cli, tmp_path):
    outcome = cli("convert", frames / "*.ply", tmp_path / "{name}.splat", "--each", "-q")
    assert outcome.err.count("clamped") == 1
    assert "take 1.0.ply" in outcome.err
    assert "3 more" in outcome.err


def test_an_input_that_needs_the_whole_budget_gets_it(tmp_path):
    save_ply(random_cloud(450_000), tmp_path / "a.ply")
    resources = sf.Resources(memory="160MB", workers=2)
    (written,) = sf.convert_each(tmp_path / "a.ply", tmp_path / "{name}.sog", resources=resources)
    assert written.count == 450_000


@pytest.mark.parametrize(
    ("inputs", "output", "cause"),
    [
        (["*.ply"], "out.spz", "Put {name} in"),
        (["*.ply", "TAKE 1.0.spz"], "{name}.sog", "have the same {name}"),
        (["*.ply"], "{name}.obj", "does not tell a format"),
        (["*.ply"], "{name}.ply", "is also an input"),
    ],
)
def test_what_cannot_work_writes_nothing(inputs, output, cause, frames, cli):
    before = contents(frames)
    outcome = cli("convert", *(frames / name for name in inputs), frames / output, "--each")
    assert (outcome.status, cause in outcome.err, contents(frames)) == (1, True, before)


@pytest.mark.parametrize("edit", ["crop", {"step": "crp"}, {"step": "crop", "bx": 1}])
def test_an_edit_that_does_not_exist_is_refused(edit, frames):
    with pytest.raises(sf.SplatflowError, match="edit"):
        sf.convert_each(frames / "*.ply", frames / "{name}.spz", edits=[edit])
