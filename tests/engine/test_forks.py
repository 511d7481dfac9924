"""An audit from the command line, whose tasks run in forked processes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.lod.assets import grid, pyramid, save, tile, tileset
from tests.support.processes import start, stop, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def audit(source, folder, workers=2):
    command = [sys.executable, "-m", "splatflow", "lod-stats", str(source), str(folder)]
    return [*command, "--workers", str(workers), "--memory", "2GB"]


@pytest.fixture
def running(tmp_path):
    """A long audit, and its two forks."""
    root = tile("a.glb", 1, *[tile("a.glb")] * 5000)
    source = save(tmp_path, {"tileset.json": tileset(root), "a.glb": grid(200)})
    command = start(audit(source, tmp_path / "out"), tmp_path / "log", start_new_session=True)
    children = psutil.Process(command.pid).children
    yield command, wait_for(lambda: len(forks := children()) == 2 and forks, "two forks")
    stop(command)


def test_forks_give_the_bytes_of_one_thread(tmp_path):
    source = pyramid(tmp_path / "asset", levels=5)
    (tmp_path / "asset/tiles/r3333.glb").write_bytes(b"glTF")
    for workers in (1, 3):
        subprocess.run(audit(source, tmp_path / str(workers), workers), check=True)
    for name in ("stats.json", "report.html"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "3" / name).read_bytes()
    assert "r3333.glb is cut short" in (tmp_path / "3/report.html").read_text()


def test_a_refusal_in_a_fork_is_one_line(tmp_path):
    source = pyramid(tmp_path / "asset", levels=5)
    os.truncate(tmp_path / "asset/tiles/r3333.glb", 3 * 10**9)
    done = subprocess.run(
        [*audit(source, tmp_path / "out"), "--quiet"], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "r3333.glb: it needs at least" in done.stderr
    assert not (tmp_path / "out/stats.json").exists()


def test_a_killed_fork_is_reported(running, tmp_path):
    command, forks = running
    forks[0].kill()
    assert command.wait(60) == 1
    log = (tmp_path / "log").read_text()
    assert "was killed, perhaps for want of memory" in log
    assert "Traceback" not in log
    assert not (tmp_path / "out/stats.json").exists()


def test_ctrl_c_is_reported_once(running, tmp_path):
    command, _ = running
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait(60) == 130
    log = (tmp_path / "log").read_text()
    assert (log.count("interrupted"), log.count("Traceback")) == (1, 0)


def test_forks_end_with_a_killed_command(running):
    command, forks = running
    command.kill()

    def has_ended(fork):
        try:
            return fork.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_for(lambda: all(map(has_ended, forks)), "the forks to end", seconds=30)
