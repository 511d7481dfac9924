"""A kernel is loaded only from a whole file, made from the same source for the same processor."""

import importlib.util
import sys

import numba
import pytest
from numba.core.codegen import JITCPUCodegen

from splatflow.core import compiler

DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
}


def triple(number):
    return 3 * number


def is_compiled_anew(number=14):
    kernel = compiler.cached(triple, [])
    assert kernel(number) == 3 * number
    return not kernel.stats.cache_hits


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))


def test_a_damaged_entry_is_compiled_again_once(tmp_path):
    assert is_compiled_anew()
    (file,) = tmp_path.rglob("*.kernel")
    for name, damage in DAMAGE.items():
        file.write_bytes(damage(file.read_bytes()))
        assert [is_compiled_anew(), is_compiled_anew()] == [True, False], name


def test_each_signature_and_processor_has_its_own_entry(monkeypatch):
    assert [is_compiled_anew(at) for at in (1, 0.5, 1, 0.5)] == [True, True, False, False]
    with monkeypatch.context() as patch:
        patch.setattr(JITCPUCodegen, "magic_tuple", lambda _: "another processor")
        assert is_compiled_anew()
    assert not is_compiled_anew()


def test_an_edit_to_the_source_is_noticed(tmp_path, monkeypatch):
    for factor in (2, 30):
        (source := tmp_path / f"{factor}.py").write_text(f"def scaled(x): return {factor} * x")
        spec = importlib.util.spec_from_file_location("tests.edited", source)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, spec.name, module)
        assert compiler.cached(module.scaled, [])(7) == 7 * factor
    assert len(list(tmp_path.rglob("*.kernel"))) == 1


def test_a_kernel_runs_where_nothing_can_be_kept(tmp_path):
    (tmp_path / "cache").write_text("A file is in the folder's place.")
    assert [is_compiled_anew(), is_compiled_anew()] == [True, True]
