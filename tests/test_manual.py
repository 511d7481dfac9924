"""Run the manual's code and commands, and the examples in public docstrings."""

import doctest
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import splatflow
from splatflow.cli.main import COMMANDS
from tests.splats.reference import random_cloud, save_ply
from tests.support.outside import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"(?:<!-- ([\w ]+) -->\n+)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
HERE_DOCUMENT = re.compile(r"^cat > (\S+) <<'END'\n(.*?)^END\n", re.DOTALL | re.MULTILINE)


@pytest.fixture
def _folder_with_a_scan(tmp_path, monkeypatch):
    save_ply(random_cloud(4000, 3), tmp_path / "scan.ply")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shell(cli, monkeypatch):
    """Run commands, and return what they print. One process spares them their imports."""

    def run(code):
        for name, text in HERE_DOCUMENT.findall(code):
            Path(name).write_text(text)
        printed = ""
        for line in HERE_DOCUMENT.sub("", code).replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "python":
                monkeypatch.setattr(sys, "argv", arguments)
                runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
                continue
            assert program == "splatflow", line
            # `view` would serve until Ctrl-C. The viewer's own tests open its pages.
            serves = arguments[0] == "view" or "--view" in arguments
            outcome = cli(*arguments, *["--dry-run"] * serves)
            assert outcome.status == 0, f"{line}\n{outcome.err}"
            printed += outcome.out + outcome.err
        return printed

    return run


def blocks(page):
    """Return the kind and text of each block that is run, or that quotes a run's output."""
    if page.name == "architecture.md":  # test_catalog.py runs its toys.
        return []
    found = [(mark or kind, text) for mark, kind, text in BLOCK.findall(page.read_text())]
    return [(kind, text) for kind, text in found if kind in ("sh", "python", "prints")]


def is_quoted(quote, printed):
    """Spacing does not count, and three dots stand for any text."""
    parts = (re.escape(" ".join(part.split())) for part in quote.split("..."))
    return re.search(".*".join(parts), " ".join(printed.split()))


@pytest.mark.slow
@pytest.mark.usefixtures("_folder_with_a_scan")
@pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_a_pages_blocks_run_in_order(page, shell):
    namespace, printed = {}, ""
    for kind, text in blocks(page):
        if kind == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif kind == "sh":
            printed = shell(text)
        else:
            assert is_quoted(text, printed), f"{page.name} quotes\n{text}\nof\n{printed}"


def test_the_manual_names_every_flag(cli):
    manual = "".join(page.read_text() for page in PAGES if page.parent.name == "docs")
    # The audit's limits are listed once, by their names in Python.
    named = {word.strip("-").replace("_", "-") for word in re.findall(r"[\w-]+", manual)}
    helps = "".join(cli(command, "--help").out for command in COMMANDS)
    flags = set(re.findall(r"^  (?:-\w, )?--([\w-]+)", helps, re.MULTILINE))
    assert "crop-box" in flags
    assert flags - named <= {"help"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.usefixtures("_folder_with_a_scan")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "align_to"))
        for name in splatflow.__all__
    ],
)
def test_a_public_names_example_runs(name):
    public = getattr(splatflow, name)
    assert public.__doc__
    namespace = {"splatflow": splatflow, **{n: getattr(splatflow, n) for n in splatflow.__all__}}
    example = doctest.DocTestParser().get_doctest(public.__doc__, namespace, name, None, 0)
    assert example.examples or isinstance(public, type)
    assert doctest.DocTestRunner().run(example).failed == 0
