"""An fsspec file system for an address, and retries. Every failure is an `OSError`.

Keys and endpoints come from where fsspec and its back ends look for them, on each machine, so
they never enter a task, a plan or a manifest.
"""

import os
import random
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import fsspec

from splatflow.core.errors import SplatflowError, require
from splatflow.storage.address import Address, Stat
from splatflow.storage.retry_after import RetryAfterError, refusal_to_wait, seconds_asked

Result = TypeVar("Result")

PAUSES_BETWEEN_TRIES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 2.0, 2.0, 3.0)
# Counted from the first failure, so that a long transfer gets another try.
GIVE_UP_SECONDS = 15.0
CONNECT_SECONDS = 10
SILENCE_SECONDS = 20

_TIME_KEYS = ("LastModified", "last_modified", "mtime", "updated", "created")
_SESSION_SECRETS = ("headers", "auth", "cookies", "middlewares")
_FINAL = (FileNotFoundError, FileExistsError, NotADirectoryError, SplatflowError)
# S3 also answers 400 when a body was damaged on the way, or came too slowly.
_WORTH_REPEATING = (400, 408, 409, 429)
PRECONDITION_FAILED, PAST_THE_END, NOT_IMPLEMENTED = 412, 416, 501


class RefusedError(OSError):
    """The server understood, and would give the same answer again."""

    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason)
        self.status = status


def filesystem(location: Address) -> Any:
    options: dict[str, Any] = {"use_listings_cache": False}
    if location.is_s3:
        require("s3fs", "s3", "An s3:// URL")
        limits = {"connect_timeout": CONNECT_SECONDS, "read_timeout": SILENCE_SECONDS}
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        ours = {"retries": {"total_max_attempts": 1}, **limits, **_no_checksums()}
        options["config_kwargs"] = ours | configured
    elif location.is_http:
        require("aiohttp", "http", "An HTTP URL")
        if not location.gets_headers:
            options["client_kwargs"] = _session_without_secrets()
    try:
        system = fsspec.filesystem(location.protocol, **options)
    except (ImportError, ValueError) as error:
        raise SplatflowError(f"Cannot open {location}: {error}") from None
    if location.is_s3:
        # Ours is the one layer of retries, so that a dead endpoint fails in a known time.
        system.retries = 1
    return system


def _session_without_secrets() -> dict[str, Any]:
    """A session adds its own headers and cookies to every request, whatever the origin."""
    configured = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})
    session = configured.get("client_kwargs") or {}
    return {name: value for name, value in session.items() if name not in _SESSION_SECRETS}


def _no_checksums() -> dict[str, str]:
    """Many stores refuse the checksums that botocore adds by default. TLS or a signature serves."""
    from botocore.config import Config

    names = {"request_checksum_calculation", "response_checksum_validation"}
    unset = (name for name in names if f"AWS_{name.upper()}" not in os.environ)
    return {name: "when_required" for name in sorted(unset) if name in Config.OPTION_DEFAULTS}


def status_of(error: Exception) -> int:
    """Return the HTTP status behind an error of s3fs, or 0."""
    return int(_metadata_of(error).get("HTTPStatusCode", 0))


def _metadata_of(error: Exception) -> dict[str, Any]:
    answer = getattr(error.__cause__, "response", None)
    return answer.get("ResponseMetadata", {}) if type(answer) is dict else {}


def _wait_asked_by(error: Exception) -> float:
    if isinstance(error, RetryAfterError):
        return error.seconds
    return seconds_asked(_metadata_of(error).get("HTTPHeaders", {}))


def retried(request: Callable[[], Result]) -> Result:
    pauses, deadline, waited = iter(PAUSES_BETWEEN_TRIES), 0.0, 0.0
    while True:
        try:
            return request()
        except PermissionError as error:
            raise PermissionError(f"access was denied ({error}). Check the keys") from None
        except (*_FINAL, RefusedError):
            raise
        except Exception as error:  # Each back end has its own family of errors.
            _raise_if_final(error)
            deadline = deadline or time.monotonic() + GIVE_UP_SECONDS
            pause = next(pauses, None)
            if pause is None or time.monotonic() > deadline + waited:
                raise OSError(_reason(error)) from None
            asked = _wait_asked_by(error)
            waited += asked
            if refusal := refusal_to_wait(waited):
                raise OSError(f"{_reason(error)}; {refusal}") from None
            # Spread out, or the workers of a cluster would all come back at once.
            time.sleep(asked + pause * random.uniform(0.5, 1))


def is_refusal(status: int) -> bool:
    return (400 <= status < 500 and status not in _WORTH_REPEATING) or status == NOT_IMPLEMENTED


def _raise_if_final(error: Exception) -> None:
    kind = type(error).__name__
    if "Credentials" in kind:
        raise PermissionError(
            "no keys were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        ) from None
    status = status_of(error)
    if is_refusal(status) or kind in ("ParamValidationError", "ProfileNotFound"):
        raise RefusedError(_reason(error), status) from None


def _reason(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())


def stat_object(location: Address) -> Stat:
    info = retried(lambda: filesystem(location).info(location.url))
    stamp = next(filter(None, map(info.get, _TIME_KEYS)), None)
    modified = stamp.timestamp() if isinstance(stamp, datetime) else 0.0
    version = f"{info['size']}-{info.get('ETag') or info.get('etag') or stamp}"
    return Stat(info["size"] or 0, modified, info["type"] == "directory", version)
