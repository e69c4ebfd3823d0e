"""Extracts the HTTP status and the Retry-After delay from the exceptions of aiohttp, botocore, gcsfs and httpx."""

import contextlib
import email.utils
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import Any

from batchwell_workers.runtime import failures

_NETWORK = re.compile("Connect|Timeout|Payload|Incomplete|Streaming|HTTPClient|TransportError|ProxyError")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(16):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _answer(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """Return the status and the headers of the HTTP response that caused an error."""
    for cause in _causes(error):
        response: Any = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            metadata = response.get("ResponseMetadata", {})
            status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
        elif response is not None:
            status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
        elif type(cause).__module__.startswith("gcsfs"):
            status, headers = getattr(cause, "code", None), None
        else:
            status, headers = getattr(cause, "status", None), getattr(cause, "headers", None)
        if isinstance(status, int) and status >= 400:
            return status, headers or {}
    return None, {}


def is_refusal(error: BaseException) -> bool:
    """Whether the store denied access."""
    is_forbidden = isinstance(error, PermissionError) or str(error).startswith("Forbidden")  # the second is gcsfs's
    return is_forbidden or _answer(error)[0] in (401, 403)


def is_untrusted(error: BaseException) -> bool:
    """Whether the server's certificate failed its check."""
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error))


def is_transient(error: BaseException) -> bool:
    """Whether a retry may succeed."""
    if status := _answer(error)[0]:
        return failures.is_transient_status(status)
    if is_refusal(error) or is_untrusted(error):
        return False
    kinds = (kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    return failures.is_transient(error) or any(map(_NETWORK.search, kinds))


def requested_pause(error: BaseException) -> float:
    """Return the delay in seconds that the response's Retry-After header asks for, or 0."""
    asked = _answer(error)[1].get("retry-after", "").strip()
    with contextlib.suppress(ValueError):
        return float(asked) if asked.isdigit() else email.utils.parsedate_to_datetime(asked).timestamp() - time.time()
    return 0.0
