"""Keep the reading of tiles within the budget, though no tile's size is known beforehand."""

from typing import NamedTuple, Self

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import format_size
from splatflow.engine import memory
from splatflow.engine.budget import DATA_SHARE, Budget


class Allowance(NamedTuple):
    """Every task may hold `usual` bytes, and one task of a process at a time `most`."""

    usual: int
    most: int

    @classmethod
    def within(cls, room: int, slots: int) -> "Allowance":
        usual = room // (4 * slots)
        return cls(usual, room - usual * (slots - 1))

    @classmethod
    def on_cluster(cls, budget: Budget) -> "Allowance":
        return cls.within(int((budget.memory - budget.overhead) * DATA_SHARE), budget.sharers)


class Ledger:
    """Counts the memory and the reads of one file, and of the files that it refers to."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._is_large = allowance, False
        self.kept = self.bytes_read = self.files_read = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_large:
            self._is_large = False
            memory.one_at_a_time.release()

    def claim(self, size: int, *, kept: bool = False) -> None:
        needed = self.kept + size
        if needed > self._allowance.most:
            raise SplatflowError(
                f"it needs at least {format_size(needed)} of memory, and the budget leaves "
                f"{format_size(self._allowance.most)}. Raise --memory, or split it into tiles."
            )
        if needed > self._allowance.usual and not self._is_large:
            memory.one_at_a_time.acquire()
            self._is_large = True
        if kept:
            self.kept = needed
