"""A damaged cache is compiled again, and a numba without the private names still serves."""

import importlib
import sys

import numba
import pytest
from numba.core import caching

from splatflow.core import compiler

DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
}


def triple(number):
    return 3 * number


def is_compiled_anew():
    kernel = compiler.cached(triple, [])
    assert kernel(14) == 42
    return not kernel.stats.cache_hits


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_entry_is_compiled_again_once(suffix, tmp_path):
    assert is_compiled_anew()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    for name, damage in DAMAGE.items():
        file.write_bytes(damage(file.read_bytes()))
        assert [is_compiled_anew(), is_compiled_anew()] == [True, False], name


@pytest.mark.parametrize("gone", ["FunctionCache", "_load_data"])
def test_without_a_private_name_numba_caches_by_itself(gone, monkeypatch):
    importlib.import_module("splatflow.core.kernel_cache")
    monkeypatch.delitem(sys.modules, "splatflow.core.kernel_cache")
    if gone == "FunctionCache":
        monkeypatch.delattr(caching, gone)
    else:
        # As if renamed: numba's own `load` goes on working.
        files, load_data = caching.IndexDataCacheFile, caching.IndexDataCacheFile._load_data
        monkeypatch.delattr(files, gone)
        monkeypatch.setattr(
            files,
            "load",
            lambda it, key: (name := it._load_index().get(key)) and load_data(it, name),
        )
    assert [is_compiled_anew(), is_compiled_anew()] == [True, False]
    assert type(compiler.cached(triple, [])._cache).__module__ == "numba.core.caching"
