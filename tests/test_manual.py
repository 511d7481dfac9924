"""Run the manual's code and commands, and the examples in public docstrings."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import splatflow
from tests.splats.reference import random_cloud, save_ply
from tests.support.outside import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n+)?^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def _folder_with_a_scan(tmp_path, monkeypatch):
    save_ply(random_cloud(4000, 3), tmp_path / "scan.ply")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def blocks(page):
    return [(kind, code) for skipped, kind, code in BLOCK.findall(page.read_text()) if not skipped]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_a_pages_blocks_run_in_order(page, cli):
    namespace = {}
    for kind, code in blocks(page):
        lines = code.replace("\\\n", " ").splitlines()
        if kind == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif all(
            line.startswith("splatflow ") and not re.search(r"[|;&$]| > \S+$", line)
            for line in lines
        ):
            # In this process, which spares each command its imports.
            for line in lines:
                outcome = cli(*shlex.split(line, comments=True)[1:])
                assert outcome.status == 0, f"{line}\n{outcome.err}"
        else:
            done = subprocess.run(
                ["bash", "-e", "-c", code], capture_output=True, text=True, check=False
            )
            assert done.returncode == 0, f"{code}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", splatflow.__all__)
def test_a_public_names_example_runs(name):
    public = getattr(splatflow, name)
    assert public.__doc__
    namespace = {"splatflow": splatflow, **{n: getattr(splatflow, n) for n in splatflow.__all__}}
    example = doctest.DocTestParser().get_doctest(public.__doc__, namespace, name, None, 0)
    assert example.examples or isinstance(public, type)
    assert doctest.DocTestRunner().run(example).failed == 0
