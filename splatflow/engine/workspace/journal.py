"""The record of finished tasks that lets a killed run carry on."""

import dataclasses
import io
import pickle
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from splatflow.storage.location import Location
from splatflow.storage.requests import map_in_threads

_NUMPY_NAMES = {"_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar"}
_PLAIN_TYPES = {("builtins", "slice"), ("builtins", "range"), ("collections", "Counter")}


class Journal:
    def __init__(self, folder: Location, resumed: bool) -> None:
        self._folder, self._resumed = folder, resumed
        self._seen: Counter[str] = Counter()

    def stage(self, name: str, tasks: int) -> "StageJournal":
        self._seen[name] += 1
        label = f"{name.lower().replace(' ', '-')}-{self._seen[name]}-of-{tasks}"
        return StageJournal(self._folder / label, self._resumed)


@dataclasses.dataclass(frozen=True)
class StageJournal:
    """One stage's results, a file per task, each written by its task as it ends."""

    folder: Location
    resumed: bool

    def recorder(self, index: int) -> Callable[[Any], None]:
        return partial(_record, self.folder / str(index))

    def finished(self) -> dict[int, Any]:
        names = self.folder.names() if self.resumed else []
        records = map_in_threads(lambda name: (self.folder / name).read(), names)
        results = {}
        for name, record in zip(names, records, strict=True):
            # A record that was cut short or damaged only means that its task runs again.
            with suppress(Exception):
                results[int(name)] = _DataOnly(io.BytesIO(record)).load()
        return results


def _record(location: Location, result: Any) -> None:
    location.write(pickle.dumps(result, protocol=5))


class _DataOnly(pickle.Unpickler):
    """Scratch may be a shared folder, so nothing read from it gets to choose code to run."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if (package == "numpy" and name in _NUMPY_NAMES) or (module, name) in _PLAIN_TYPES:
            return super().find_class(module, name)
        if package == "splatflow" and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, type) and (
                dataclasses.is_dataclass(found) or issubclass(found, tuple)
            ):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
