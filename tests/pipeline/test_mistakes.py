"""Every mistake is reported before any work, with its line and the way out."""

import codecs
import tomllib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import splatflow as sf
from splatflow.pipeline.document import PipelineFile
from splatflow.pipeline.planning import plan_pipeline
from splatflow.pipeline.reading import read_pipeline
from splatflow.storage.location import Location
from tests.pipeline.scans import contents

# A sound output comes first, so that a mistake found late would leave a file.
START = """\
[open_cloud.scan]
paths = "scan.ply"
[write_cloud.first]
cloud = "scan"
destination = "out/first.ply"
"""
EDITED = '\ncloud = "scan"\n[write_cloud.second]\ncloud = "it"\ndestination = "out/second.ply"'
WRITE = '[write_cloud.it]\ncloud = "scan"\n'
LAND = "[heightfield.it]\nwidth = 65\nheight = 65\n"
WRITE_LAND = '\n[write_terrain.it]\nfield = "it"\ndestination = "out/land.zarr"'

# "#!" marks the line that the message must name.
MISTAKES = {
    "function": ("[corp.it] #!" + EDITED, "no function 'corp'. Did you mean 'crop'?"),
    "option": (
        "[crop.it]\nboxx = 1 #!" + EDITED,
        "[crop.it] boxx: no such option. Did you mean 'box'?",
    ),
    "misspelt required option": (WRITE + 'destinaton = "a.ply" #!', "Did you mean 'destination'?"),
    "missing option": (
        "[limit_sh_degree.it] #!" + EDITED,
        "degree is missing. Give a whole number",
    ),
    "step's name": (
        '[write_cloud.it]\ncloud = "scna" #!\ndestination = "a.ply"',
        "no step is named 'scna'. Did you mean 'scan'?",
    ),
    "path for a name": (
        '[write_cloud.it]\ncloud = "scan.ply" #!\ndestination = "a.ply"',
        "not a path",
    ),
    "output for a name": (
        '[write_cloud.it]\ncloud = "first" #!\ndestination = "a.ply"',
        "is an output",
    ),
    "other job's result": (
        '[write_terrain.it]\nfield = "scan" #!\ndestination = "a.png"',
        "'scan' is a cloud, and this takes a terrain",
    ),
    "no name": ('[crop] #!\ncloud = "scan"', "head it [crop.NAME]"),
    "list of tables": ('[[crop]] #!\ncloud = "scan"', "head it [crop.NAME]"),
    "one name twice": (
        '[drop_invalid.scan] #!\ncloud = "scan"',
        "the step on line 1 has this name",
    ),
    "unused step": ('[drop_invalid.it] #!\ncloud = "scan"', "no step uses it"),
    "own result": ('[drop_invalid.it] #!\ncloud = "it"', "needs its own result"),
    "text for a number": (
        '[decimate.it]\ncount = "9" #!' + EDITED,
        'must be a whole number, not "9"',
    ),
    "true for a number": ("[transform.it]\nscale = true #!" + EDITED, "must be a number, not true"),
    "date": (WRITE + "destination = 2026-01-01 #!", "must be a path in quotes, not the date"),
    "short corner": ("[crop.it]\nbox = [[0, 0], [1, 1, 1]] #!" + EDITED, "box"),
    "box and sphere missing": ("[crop.it] #!" + EDITED, "either a box, a sphere or a polygon"),
    "condition": (
        '[keep_where.it]\ncondition = "opacty > 0.1" #!' + EDITED,
        "Did you mean 'opacity'?",
    ),
    "too many splats": ("[decimate.it]\ncount = 3001 #!" + EDITED, "from 1 to 3,000"),
    "strength": ("[drop_floaters.it]\nstrength = -1 #!" + EDITED, "strength"),
    "nothing to merge": ("[merge_clouds.it]\nclouds = [] #!", "is empty"),
    "format": (WRITE + 'destination = "a.obj" #!', "does not tell a format"),
    "order": (WRITE + 'destination = "a.ply"\norder = "mortn" #!', "Did you mean 'morton'?"),
    "other format's option": (WRITE + 'destination = "a.ply"\nlevels = 2 #!', "does not apply"),
    "levels": (WRITE + 'destination = "w/lod-meta.json"\nlevels = 14 #!', "can fill at most"),
    "rule": (
        WRITE
        + 'destination = "w/lod-meta.json"\n[write_cloud.it.statistics]\nlod_multipler = 2 #!',
        "statistics.lod_multipler: no such option. Did you mean 'lod_multiplier'?",
    ),
    "overwrite": (WRITE + 'destination = "a.ply"\noverwrite = true #!', "Pass --overwrite"),
    "one output twice": (WRITE + 'destination = "out/../out/first.ply" #!', "also written by"),
    "output inside another": (
        WRITE + 'destination = "a.zarr"\n[write_cloud.b]\n'
        'cloud = "scan"\ndestination = "a.zarr/b.ply" #!',
        "lies inside an output of [write_cloud.it]",
    ),
    "output is its input": (WRITE + 'destination = "scan.ply" #!', "is also an input"),
    "output matches its glob": (
        '[open_cloud.all]\npaths = "t/*.ply"\n[write_cloud.it]\n'
        'cloud = "all"\ndestination = "t/all.ply" #!',
        "is also an input",
    ),
    "output on the web": (WRITE + 'destination = "http://127.0.0.1/a.ply" #!', "for inputs only"),
    "drive": (WRITE + "destination = 'D:\\a.ply' #!", "on a Windows drive"),
    "cloud as terrain": (
        '[open_terrain.it]\npath = "out/first.ply" #!' + WRITE_LAND,
        "open_terrain cannot read that format",
    ),
    "kind": (LAND + 'kind = "ridgd" #!' + WRITE_LAND, "Did you mean 'ridged'?"),
    "domain": (LAND + "domain = { min = 5, max = 1 } #!" + WRITE_LAND, "is above its max"),
    "octaves": (LAND + "octaves = 99 #!" + WRITE_LAND, "octaves"),
    "window": (LAND + WRITE_LAND + "\nwindow = [0, 0, 99, 99] #!", "window"),
    "resource": (
        '[resources]\nmemroy = "1GB" #!',
        "[resources] memroy: no such option. Did you mean 'memory'?",
    ),
    "size": ('[resources]\nworkers = 1\nmemory = "lots" #!', "is not a size"),
    "unquoted": ("[resources]\nmemory = 2GB #!", "Text goes in quotes"),
    "curly quotes": ("[resources]\nmemory = “2GB” #!", "curly quotes"),
    "backslash": (WRITE + 'destination = "out\\scan.ply" #!', "'single quotes'"),
    "table twice": ("[open_cloud.scan] #!", "twice"),
}


@pytest.mark.parametrize("flags", [(), ("--dry-run",)], ids=["run", "dry"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_placed_and_nothing_is_written(name, flags, run, folder):
    text, expected = START + MISTAKES[name][0], MISTAKES[name][1]
    line = text[: text.index("#!")].count("\n") + 1
    status, _, err = run(text, *flags)
    assert status == 1
    assert err.startswith(f"splatflow: error: job.toml:{line}: "), err
    assert expected in err
    assert sorted(path.name for path in folder.iterdir()) == ["job.toml", "scan.ply"]


def test_mistakes_of_every_kind_come_in_one_message(run):
    status, _, err = run("""
        [open_cloud.scan]
        paths = "absent.ply"
        [transform.moved]
        cloud = "scan"
        rotation = [0, 0, 90]
        [keep_where.solid]
        cloud = "moved"
        condition = "opacity >"
        [write_cloud.out]
        cloud = "solid"
        destination = "out.obj"
    """)
    heading, *lines = err.splitlines()
    assert status == 1
    assert "4 mistakes" in heading
    assert [line.split(":")[1] for line in lines] == ["2", "5", "8", "11"]


def test_a_later_output_that_cannot_be_written_stops_the_first(run, folder):
    (folder / "old.ply").write_text("mine")
    for destination, cause in [("old.ply", "already exists"), ("old.ply/a.ply", "is a file")]:
        status, _, err = run(f'{START}{WRITE}destination = "{destination}"')
        assert (status, cause in err, "job.toml:8:" in err) == (1, True, True), err
        assert not (folder / "out").exists()


def test_an_output_inside_its_input_stops_the_first(run, folder):
    sf.write_cloud(sf.open_cloud("scan.ply"), "scan.zarr")
    text = START.replace("scan.ply", "scan.zarr") + WRITE + 'destination = "scan.zarr/a.ply"'
    status, _, err = run(text)
    assert (status, "job.toml:8:" in err, "an input" in err) == (1, True, True), err
    assert not (folder / "out").exists()


def test_a_budget_too_small_for_a_later_output_stops_the_first(run, folder):
    wide = LAND.replace("65", "4097") + WRITE_LAND.replace("zarr", "r16")
    status, _, err = run(START + wide, "--memory", "270MB")
    assert (status, "[write_terrain.it]" in err, "too small" in err) == (1, True, True), err
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", "has no output"),
        (b'memory = "1GB"', "belongs in the table [resources]"),
        (b"ply\0\0\x01\x02", "is not text"),
        (b"#" * 1_000_001, "past the limit"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b"a = " + b"9" * 5000, "too long"),
    ],
    ids=["empty", "stray key", "binary", "long", "deep", "digits"],
)
def test_what_is_not_a_pipeline_is_refused(data, expected, cli, tmp_path):
    (tmp_path / "job.toml").write_bytes(data)
    status, _, err = cli("run", tmp_path / "job.toml")
    assert (status, expected in err) == (1, True), err


@pytest.mark.parametrize(
    "text",
    [
        '[open_cloud.a]\npaths = "https://me:hunter2@127.0.0.1/a.ply?signature=hunter2"\n'
        '[write_cloud.a]\ncloud = "a"\ndestination = "a.ply"\n'
        '[resources]\nscheduler = "tcp://me:hunter2@127.0.0.1:1"',
        '[resources]\nscratch = "s3://me:hunter2@bucket/scratch"',
        '[open_cloud.a]\npaths = ["https://127.0.0.1/a.ply?signature=hunter2", 1]',
        '[resources]\nsecret_key = "hunter2"',
        "[resources]\nsecret_key = hunter2",
    ],
)
def test_keys_are_never_printed(text, run):
    _, out, err = run(text, "--dry-run")
    assert "job.toml" in out + err
    assert "hunter2" not in out + err


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace('"out/té.ply"', r"'out\té.ply'").encode(),
        lambda text: text.replace("out/t", r"out\t").encode(),
    ],
    ids=["notepad", "powershell", "ansi", "old mac", "backslash", "backslash read as a tab"],
)
def test_a_file_saved_on_windows_runs_the_same(save, cli, folder):
    (folder / "job.toml").write_bytes(save(START.replace("first.ply", "té.ply")))
    assert cli("run", "job.toml").status == 0
    assert contents("out") == {"té.ply": Path("scan.ply").read_bytes()}


def test_a_name_with_one_accent_reads_from_windows_1252(cli, folder):
    Path("scan.ply").rename("Büro.ply")
    (folder / "job.toml").write_bytes(START.replace("scan.ply", "Büro.ply").encode("cp1252"))
    assert cli("run", "job.toml").status == 0
    assert contents("out") == {"first.ply": Path("Büro.ply").read_bytes()}


def test_lines_are_found_past_text_that_looks_like_tables():
    text = "\n".join(
        [
            "# [not.this] ' \"",
            "[ a . 'b.c' ]  # ]",
            'long = """',
            '[nor.this] \\""" """"',
            "list = [",
            "  [1, 2], # ]",
            "  ['] #'],",
            "]",
            "dotted.key = { inner = '''x''' }",
            "[[d]]",
            "last = 1",
        ]
    )
    document = PipelineFile(Location.of("job.toml"), text)
    keys = [(), ("long",), ("list",), ("dotted", "key", "inner")]
    assert [document.line_of(("a", "b.c", *key)) for key in keys] == [2, 3, 5, 9]
    assert document.line_of(("d", "last")) == 11


VALUES = [
    "0",
    "-1",
    "1e999",
    "nan",
    "99999999999999999999",
    "true",
    '""',
    '"x"',
    '"scan"',
    "[]",
    "{}",
]
VALUES += [
    "[[]]",
    "[0, 0]",
    '["a", 1]',
    "[nan, 1, inf]",
    "12:00:00",
    '"\\u0000"',
    '"[**a"',
    "{ a = 1 }",
]
LINES = [
    line
    for config in sorted((Path(__file__).parents[2] / "configs").glob("*.toml"))
    for line in [config.read_text().replace("tiles/*", "scan").splitlines()]
]


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_damaged_file_gives_a_plan_or_our_error(data, folder):
    lines = list(data.draw(st.sampled_from(LINES)))
    for _ in range(data.draw(st.integers(1, 2))):
        at = data.draw(st.sampled_from([i for i, line in enumerate(lines) if " = " in line]))
        lines[at] = f"{lines[at].partition(' = ')[0]} = {data.draw(st.sampled_from(VALUES))}"
    assert tomllib.loads("\n".join(lines))
    (folder / "job.toml").write_text("\n".join(lines))
    try:
        pipeline = read_pipeline(Location.of("job.toml"))
        outcome = str(
            plan_pipeline(
                pipeline, pipeline.resources or sf.Resources(), dry_run=True
            ).pipeline.name
        )
    except sf.SplatflowError as error:
        outcome = str(error)
    assert outcome.startswith("job.toml")
