"""Wait as long as a server asks by `Retry-After` (RFC 9110, section 10.2.3), up to a limit."""

import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

from splatflow.core import progress

LONGEST_WAIT_SECONDS = 120
"""For all tries of one request together."""

_NOTED_SECONDS = 5


class RetryAfterError(OSError):
    """An answer that is worth another try, after `seconds`."""

    def __init__(self, reason: str, seconds: float) -> None:
        super().__init__(reason)
        self.seconds = seconds


def seconds_asked(headers: Mapping[str, str]) -> float:
    """Return 0 for a header that is absent or malformed. Names are looked up in lower case."""
    value = headers.get("retry-after", "").strip()
    if value.isdecimal():
        return float(value)
    if (until := _timestamp(value)) is None:
        return 0
    # By the server's own clock, which may differ from ours.
    return max(0, until - (_timestamp(headers.get("date", "")) or time.time()))


def refusal_to_wait(seconds: float) -> str:
    """Return why a request is not worth this wait in all, or "" after noting a long one."""
    if seconds > LONGEST_WAIT_SECONDS:
        return (
            f"the server asks for a wait of {seconds:,.0f} s, and the limit is "
            f"{LONGEST_WAIT_SECONDS} s. Run it again later"
        )
    if seconds >= _NOTED_SECONDS:
        progress.note_once("A server is busy, and has asked for a wait.")
    return ""


def _timestamp(text: str) -> float | None:
    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
