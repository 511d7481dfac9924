"""JSON and text as editors and exporters save them."""

import json
import math
import subprocess
import sys

import pytest

import splatflow as sf
from splatflow.core.text import decode_text
from splatflow.formats.lenient_json import parse_object

WESTERN = ["plain", "Müller", "Büro", "café", "Größe – 5 €"]
NAMES = [*WESTERN, "東京タワー", "Москва", "Łódź", "🌍"]
UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def texts(name):
    """Each in an odd and an even length, since only the even can be mistaken for UTF-16."""
    tile = {"geometricError": 0, "content": {"uri": f"{name}/0.glb"}}
    for text in (
        json.dumps({"root": tile}, ensure_ascii=False, separators=(",", ":")),
        json.dumps({"asset": [{"version": "1.1"}] * 99, "root": tile}, ensure_ascii=False),
        f'# {"-" * 60}\n# coding: cp437\n[steps.scan]\nread = "{name}.ply"\n',
    ):
        yield from (text, text + " ")


@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("cp1252", ""), *((encoding, mark) for encoding in UNICODE for mark in ("", "\ufeff"))],
)
def test_text_is_read_as_it_was_typed(encoding, mark):
    for name in WESTERN if encoding == "cp1252" else NAMES:
        for text in texts(name):
            assert decode_text((mark + text).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "cp1251"])
def test_a_name_in_another_code_page_spoils_nothing_else(encoding):
    text = '{"asset": {"version": "2.0"}, "materials": [{"name": "%s"}], "scene": 0}'
    name = "Ђорђе" if encoding == "cp1251" else "\u3000東京"
    for spaces in ("", " "):
        assert parse_object((text % name + spaces).encode(encoding))["scene"] == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a": 1e999, "b": "\\ud800"}', {"a": math.inf, "b": "\ud800"}),
        ('// top\r{"a": [1, /* 2, */ 3,], // "b\r}// end', {"a": [1, 3]}),
        ('{"a": "http://b/*c*/,]",}', {"a": "http://b/*c*/,]"}),
        ('{"a": [-Infinity, 0.1, 18446744073709551617],}', {"a": [-math.inf, 0.1, 2**64 + 1]}),
        (r'{"a": "b\tiles\0.glb", "c": "\"\u00e9\n"}', {"a": r"b\tiles\0.glb", "c": '"é\n'}),
        (r'{/* 5" in C:\x */ "a": "b\new\x.glb"}', {"a": r"b\new\x.glb"}),
        (r'{"a": "..\users\", "b": 1}', {"a": "..\\users\\", "b": 1}),
    ],
)
def test_what_people_type_has_the_value_they_meant(text, expected):
    assert parse_object(text.encode()) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{ /* é\r\n */ "éé": 1 "b": 2}', "Missing a comma .* at line 2, column 13$"),
        ('{"a": "b', "closing quotation mark"),
        ('{"a": ' + "1" * 5000 + "}", "is not valid JSON"),
        ('{"a": ' + "[" * 1_000_000, "nested deeper"),
        ('// c\n{"a": ' + "[" * 1_000_000, "nested deeper"),
        ("// c\n" + '{"a":' * 1_000_000, "nested deeper"),
        ("[1]", "not a JSON object"),
        ("", "is empty"),
    ],
    ids=lambda value: ascii(value[:16]),
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, message):
    with pytest.raises(sf.SplatflowError, match=message):
        parse_object(text.encode())


def test_converting_a_ply_imports_neither_library(tmp_path):
    (tmp_path / "a.splat").write_bytes(bytes(12) + b"\0\0\x80?" * 3 + b"\xff" * 8)
    program = "from splatflow.cli import main, process; process.prepare(); main.main()"
    program += "; import sys; print(*sys.modules)"
    for source, target in (("a.splat", "b.ply"), ("b.ply", "c.compressed.ply")):
        command = [sys.executable, "-c", program, "convert", tmp_path / source, tmp_path / target]
        modules = subprocess.run(command, capture_output=True, check=True, text=True).stdout.split()
        assert (tmp_path / target).exists()
        assert not {"charset_normalizer", "rapidjson"} & set(modules)
