"""A kernel is loaded only from a whole file, made from the same source for the same processor."""

import importlib.util
import subprocess
import sys
from unittest import mock

import pytest

from splatflow.core import jit
from splatflow.core.kernels import compiler, kernel_cache

DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
}


def triple(number):
    return 3 * number


def is_compiled_anew(number=14):
    with mock.patch.object(compiler, "compiled", wraps=compiler.compiled) as compiling:
        assert jit.Deferred(triple, is_kernel=True)(number) == 3 * number
    return compiling.called


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))


def test_a_damaged_entry_is_compiled_again_once(tmp_path):
    assert is_compiled_anew()
    (file,) = tmp_path.rglob("*.kernel")
    for name, damage in DAMAGE.items():
        file.write_bytes(damage(file.read_bytes()))
        assert [is_compiled_anew(), is_compiled_anew()] == [True, False], name


def test_each_signature_and_processor_has_its_own_entry(monkeypatch):
    assert [is_compiled_anew(at) for at in (1, 0.5, 1, 0.5)] == [True, True, False, False]
    with monkeypatch.context() as patch:
        patch.setattr(kernel_cache, "_processor", lambda: "another processor")
        assert is_compiled_anew()
    assert not is_compiled_anew()


def test_an_edit_to_the_source_is_noticed(tmp_path, monkeypatch):
    for factor in (2, 30):
        (source := tmp_path / f"{factor}.py").write_text(f"def scaled(x): return {factor} * x")
        spec = importlib.util.spec_from_file_location("tests.edited", source)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, spec.name, module)
        assert jit.Deferred(module.scaled, is_kernel=True)(7) == 7 * factor
    assert len(list(tmp_path.rglob("*.kernel"))) == 1


def test_a_kernel_runs_where_nothing_can_be_kept(tmp_path):
    (tmp_path / "cache").write_text("A file is in the folder's place.")
    assert [is_compiled_anew(), is_compiled_anew()] == [True, True]


@pytest.mark.slow
def test_a_cached_kernel_runs_without_numba_which_still_works_after_it():
    program = """
import sys, numpy as np
from splatflow.splats.sort.radix import stable_argsort
print(stable_argsort(np.uint64([3, 1, 2])), "numba" in sys.modules)
import numba
print(numba.njit(lambda count: np.ones(count))(2), stable_argsort(np.uint64([5, 4])))
"""
    for is_first in (True, False):
        printed = subprocess.check_output([sys.executable, "-c", program], text=True)
        assert printed.splitlines() == [f"[1 2 0] {is_first}", "[1. 1.] [1 0]"]
