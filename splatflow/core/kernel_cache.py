"""Compiled kernels on disk: quick to load, safe against damage, and usable where none may write.

numba's own cache reads only a folder that it can write, and its index files race between
processes. Here each signature has one file for each processor. This rests on numba's private names.
"""

import hashlib
import os
import pickle
import sys
import uuid
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.misc.appdirs import AppDirs

from splatflow.core import signatures
from splatflow.core.version import __version__

_CHECKSUM_BYTES = 4
_LOWERINGS = sorted(Path(__file__).parent.glob("*lowering.py"))


class KernelCache(NullCache):  # type: ignore[misc]
    """Stands in for a dispatcher's cache, which numba calls with the compiler's lock held."""

    def __init__(self, function: Callable[..., Any], on_miss: Sequence[Callable[[str], None]]):
        self._on_miss = on_miss
        self._function, source = function, Path(function.__code__.co_filename)
        self._stamp = b"".join(map(_digest_of, [source, *_LOWERINGS]))
        if numba.config.CACHE_DIR:
            self.folders = [Path(numba.config.CACHE_DIR, "splatflow")]
        else:
            users = Path(AppDirs("numba", appauthor=False).user_cache_dir, "splatflow")
            self.folders = [source.with_name("__pycache__"), users]

    def load_overload(self, kinds: Any, context: Any) -> Any:
        """It skips the third of a second in which numba imports all that it can compile."""
        rtsys.initialize(context)
        line = signatures.line_of(self._function, kinds)
        if log := os.environ.get(signatures.LOG_VARIABLE):
            with suppress(OSError), open(log, "a") as file:
                file.write(line + "\n")
        if not (found := self.read(line)) and self._on_miss and self.writable_folder():
            for action in self._on_miss:
                action(line)
            found = self.read(line)
        return CompileResult._rebuild(context, *pickle.loads(found)) if found else None

    def save_overload(self, kinds: Any, result: Any) -> None:
        # Such code holds addresses in this process, as of a large global array.
        assert not result.library.has_dynamic_globals, f"{self._function} cannot be cached."
        if not (folder := self.writable_folder()):
            return
        data = self._stamp + serialize.dumps(result._replace(type_annotation="")._reduce())
        path = folder / self._file_name(signatures.line_of(self._function, kinds))
        unfinished = folder / f"{uuid.uuid4().hex}.tmp"
        try:
            unfinished.write_bytes(data + _checksum(data))
            unfinished.replace(path)
        except OSError:  # The disk is full, or on Windows another process reads the file.
            with suppress(OSError):
                unfinished.unlink()

    def read(self, line: str) -> bytes | None:
        """Catching pickle's errors would not do: damaged machine code loads, and then errs."""
        for folder in self.folders:
            with suppress(OSError):
                whole = (folder / self._file_name(line)).read_bytes()
                data = whole[:-_CHECKSUM_BYTES]
                if data.startswith(self._stamp) and whole.endswith(_checksum(data)):
                    return data[len(self._stamp) :]
        return None

    def writable_folder(self) -> Path | None:
        for folder in self.folders:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                if os.access(folder, os.W_OK):
                    return folder
        return None

    def _file_name(self, line: str) -> str:
        processor = cpu_target.target_context.codegen().magic_tuple()
        versions = __version__, numba.__version__, sys.implementation.cache_tag
        key = hashlib.sha256(repr((line, processor, versions)).encode()).hexdigest()[:16]
        return f"{self._function.__name__}-{key}.kernel"


@cache
def _digest_of(source: Path) -> bytes:
    """By content, since an image's layers and an archive may change a file's time."""
    return hashlib.sha256(source.read_bytes()).digest()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
