"""Compiled kernels on disk: quick to load, safe against damage, and usable where none may write.

numba's own cache reads only a folder that it can write, and its index files race between
processes. Here each signature has one file for each processor.
"""

import hashlib
import os
import pickle
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

from splatflow.core.kernels.machine_code import MachineCode, numba_folder
from splatflow.core.version import __version__

_CHECKSUM_BYTES = 4
_LOWERINGS = sorted(Path(__file__).parent.glob("*lowering.py"))
_SETTINGS = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_BOUNDSCHECK")


class Entry:
    """The place of one line of `signatures.txt`."""

    def __init__(self, function: Callable[..., Any], line: str) -> None:
        self._source = Path(function.__code__.co_filename)
        self._stamp = b"".join(map(_digest_of, [self._source, *_LOWERINGS]))
        versions = __version__, _digest_of(numba_folder() / "_version.py")
        target = sys.implementation.cache_tag, _processor(), *map(os.environ.get, _SETTINGS)
        key = hashlib.sha256(repr((line, versions, target)).encode()).hexdigest()[:16]
        self._name = f"{function.__name__}-{key}.kernel"

    def folders(self) -> Iterator[Path]:
        if chosen := os.environ.get("NUMBA_CACHE_DIR"):
            yield Path(chosen, "splatflow")
            return
        yield self._source.with_name("__pycache__")
        import platformdirs

        yield platformdirs.user_cache_path("splatflow", appauthor=False)

    def read(self) -> MachineCode | None:
        """Catching pickle's errors would not do: damaged machine code loads, and then errs."""
        for folder in self.folders():
            with suppress(OSError):
                whole = (folder / self._name).read_bytes()
                data = whole[:-_CHECKSUM_BYTES]
                if data.startswith(self._stamp) and whole.endswith(_checksum(data)):
                    return MachineCode(*pickle.loads(data[len(self._stamp) :]))
        return None

    def write(self, code: MachineCode) -> None:
        if not (folder := self.writable_folder()):
            return
        data = self._stamp + pickle.dumps(tuple(code))
        unfinished = folder / f"{uuid.uuid4().hex}.tmp"
        try:
            unfinished.write_bytes(data + _checksum(data))
            unfinished.replace(folder / self._name)
        except OSError:  # The disk is full, or on Windows another process reads the file.
            with suppress(OSError):
                unfinished.unlink()

    def writable_folder(self) -> Path | None:
        for folder in self.folders():
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                # On Windows, `os.access` takes every folder for writable.
                (trial := folder / f"{uuid.uuid4().hex}.tmp").touch()
                trial.unlink()
                return folder
        return None


@cache
def _processor() -> list[str]:
    names = [llvm.get_process_triple(), llvm.get_host_cpu_name()]
    with suppress(RuntimeError):  # LLVM cannot list those of every processor.
        names.append(llvm.get_host_cpu_features().flatten())
    return names


@cache
def _digest_of(source: Path) -> bytes:
    """By content, since an image's layers and an archive may change a file's time."""
    return hashlib.sha256(source.read_bytes()).digest()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
