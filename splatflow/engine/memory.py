"""Make threads take turns where their memory would not fit together."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_held_bytes: Counter[str] = Counter()

one_at_a_time = threading.Lock()
"""For work that may take all the room. Forks replace it with a lock that they share."""


@contextmanager
def reserved(pool: str, size: int, room: int) -> Iterator[None]:
    """Wait until `size` bytes fit in the pool's `room`, or until nobody else holds any."""
    with _changed:
        _changed.wait_for(lambda: not _held_bytes[pool] or _held_bytes[pool] + size <= room)
        _held_bytes[pool] += size
    try:
        yield
    finally:
        with _changed:
            _held_bytes[pool] -= size
            _changed.notify_all()
