"""How long a request to remote storage may be, how many a transfer takes, and overlapping them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from splatflow.core.sizes import MIB, ceil_div, round_up
from splatflow.storage.address import Address

# S3 takes at most 10,000 parts of 5 MiB or more, and R2 wants them equal.
MOST_PARTS = 10_000
PART_BYTES = 8 * MIB
# A response is held twice while it is copied, so a long range is fetched in parts.
LONGEST_READ = 16 * MIB
REQUESTS_AT_ONCE = 8
# To begin and complete an upload in parts, and to look for stray ones before and after.
REQUESTS_PER_UPLOAD = 6


def part_bytes(total: int) -> int:
    return max(PART_BYTES, round_up(ceil_div(total, MOST_PARTS), MIB))


def requests_to_read(place: Address, size: int = 1) -> int:
    return 0 if place.is_local else ceil_div(size, LONGEST_READ)


def requests_to_write(place: Address, size: int = 1) -> int:
    if place.is_local or size <= PART_BYTES:
        return int(not place.is_local)
    return REQUESTS_PER_UPLOAD + ceil_div(size, part_bytes(size))


def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Overlap small requests, which hold no memory and spend their time waiting."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "splatflow-requests") as threads:
        return list(threads.map(function, items))
