"""Compiling in other processes: everything ahead of time, and a job's later kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import splatflow as sf
from splatflow.core.kernels import signatures
from splatflow.engine.compiling.process import Compiler
from tests.support.outputs import random_cloud

CONVERT = "convert", "scan.ply", "out.compressed.ply", "--overwrite"
NOTICE = "Compiling kernels"


@pytest.fixture
def _folder_with_a_scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sf.write_cloud(random_cloud(3000), "scan.ply")
    sf.write_cloud(sf.open_cloud("scan.ply"), "expected.compressed.ply")


def run(*arguments, prefix=(), **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {name: str(value) for name, value in variables.items()}
    command = [*prefix, sys.executable, "-m", "splatflow", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def is_converted():
    return Path("out.compressed.ply").read_bytes() == Path("expected.compressed.ply").read_bytes()


def test_a_small_budget_and_a_scheduler_are_refused(cli):
    assert "compiling needs at least 630MB" in cli("compile", "--memory", "400MB").err
    with pytest.raises(sf.SplatflowError, match="on each host"):
        sf.compile_kernels(resources=sf.Resources(scheduler="tcp://127.0.0.1:1"))


@pytest.mark.slow
def test_a_failure_names_the_kernel():
    compiler = Compiler()
    try:
        with pytest.raises(sf.SplatflowError, match=r"(?s)formats.strided:_absent: .*attribute"):
            compiler.compile("formats.strided:_absent(int64)")
    finally:
        compiler.stop()


@pytest.mark.slow
@pytest.mark.usefixtures("_folder_with_a_scan")
@pytest.mark.parametrize(("memory", "is_helped"), [("2GB", True), ("500MB", False)])
def test_only_the_first_run_compiles_and_is_helped_where_there_is_room(memory, is_helped, tmp_path):
    command = *CONVERT, "--memory", memory, "--workers", "2"
    counting = "open('processes', 'a').write('.')"
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(counting)
    paths = os.pathsep.join(map(str, [tmp_path / "site", signatures.LIST.parents[3]]))
    for is_first in (True, False):
        Path("processes").write_text("")
        done = run(*command, NUMBA_CACHE_DIR=tmp_path / "cache", PYTHONPATH=paths)
        assert done.stderr.count(NOTICE) == is_first, done.stderr
        assert (len(Path("processes").read_text()) > 1) == (is_first and is_helped)
        assert is_converted()


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.usefixtures("_folder_with_a_scan")
def test_a_read_only_install_loads_what_was_compiled(tmp_path):
    install, home, log = tmp_path / "install", tmp_path / "install/home", tmp_path / "log"
    run(*CONVERT, **{signatures.LOG_VARIABLE: log})
    needed = set(log.read_text().splitlines())
    package = signatures.LIST.parents[2]
    shutil.copytree(package, install / "splatflow", ignore=shutil.ignore_patterns("__pycache__"))
    (listed := install / "splatflow/core/kernels/signatures.txt").write_text("\n".join(needed))
    home.mkdir()
    places = {"PYTHONPATH": install, "HOME": home, "XDG_CACHE_HOME": home}
    assert f"{len(needed)} compiled, 0 already" in run("compile", **places).stdout

    listed.write_text("\n".join([*needed, min(set(signatures.listed()) - needed)]))
    for path in [install, *install.rglob("*")]:
        os.utime(path, (0, 0))  # As an image's layers may.
        path.chmod(0o555)
    # Modes bind root only once it has given up its privileges.
    powerless = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if os.geteuid() == 0 else ()
    Path("out.compressed.ply").unlink()
    done = run(*CONVERT, prefix=powerless, **places)
    assert NOTICE not in done.stderr
    assert is_converted()
    refused = run("compile", prefix=powerless, **places)
    assert refused.returncode == 1
    assert "nothing can be written in" in refused.stderr
