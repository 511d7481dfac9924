"""Fail a run in which any process used a kernel that `splatflow compile` would not compile.

Commands, cluster workers and xdist's workers all inherit the variable that names the log.
"""

import os
import re
import tempfile
from pathlib import Path

import pytest

from splatflow.core.kernels import signatures

PACKAGE = signatures.LIST.parents[2]
_LOG, _UNLISTED = pytest.StashKey[Path](), pytest.StashKey[list]()


def kernels_in_source():
    """Return their names. This imports nothing, so it finds those that no test does."""
    return {
        f"{'.'.join(file.relative_to(PACKAGE).with_suffix('').parts)}:{name}"
        for file in PACKAGE.rglob("*.py")
        for name in re.findall(r"^@kernel\ndef (\w+)", file.read_text("utf-8"), re.MULTILINE)
    }


def updated(listed, used, kernels):
    """A kernel with a new signature keeps only those that were used, and one that is gone, none."""
    changed = set(map(signatures.name_in, used - listed))
    kept = {line for line in listed if signatures.name_in(line) not in changed}
    return sorted(line for line in kept | used if signatures.name_in(line) in kernels)


def pytest_addoption(parser):
    parser.addoption(
        "--update-signatures",
        action="store_true",
        help="put the kernels that these tests use in splatflow/core/kernels/signatures.txt",
    )


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        handle, name = tempfile.mkstemp(prefix="kernels-")
        os.close(handle)
        config.stash[_LOG], os.environ[signatures.LOG_VARIABLE] = Path(name), name
        config.add_cleanup(config.stash[_LOG].unlink)


def pytest_sessionfinish(session):
    if not (log := session.config.stash.get(_LOG, None)):
        return
    listed = set(signatures.listed())
    used = {line for line in log.read_text().splitlines() if not line.startswith("tests.")}
    if session.config.getoption("--update-signatures"):
        lines = updated(listed, used, kernels_in_source())
        signatures.LIST.write_text("".join(f"{line}\n" for line in lines), newline="\n")
    elif unlisted := sorted(used - listed):
        session.config.stash[_UNLISTED] = unlisted
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if unlisted := config.stash.get(_UNLISTED, None):
        terminalreporter.section("FAILED: core/kernels/signatures.txt lacks these", red=True)
        terminalreporter.line("\n".join(unlisted))
        terminalreporter.line("Add them, or run the same tests with --update-signatures.")
