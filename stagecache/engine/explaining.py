"""A request's failure as its caller may see it: named, without secrets, with a fitting hint."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from stagecache.callers import USE_YOUR_OWN
from stagecache.engine.channel import Signal
from stagecache.engine.resources import Request
from stagecache.errors import StagecacheError, explain, hide, trace_of

log = logging.getLogger(__name__)


def without_secrets(request: Request, text: str) -> str:
    return hide(text, [*request.location.secrets, *request.credentials.secrets()])


@contextlib.contextmanager
def explaining(request: Request, is_system: bool) -> Iterator[None]:
    try:
        yield
    except Signal:
        raise
    except Exception as failure:
        error = explain(failure)
        if trace := trace_of(error):
            trace = without_secrets(request, trace)
            log.error("Staging %s failed:\n%s", request.location.name, trace)
        message = without_secrets(request, error.message)
        hint = without_secrets(request, error.hint)
        is_refusal = error.code in ("access_denied", "credentials_missing")
        if is_refusal and is_system:
            hint = (
                "The system daemon uses only its own rights and credentials: ask an admin. "
                f"{USE_YOUR_OWN} For the admin: {hint}"
            )
        elif is_refusal and request.credentials.are_the_daemons:
            hint += (
                " Mirrors and REST calls use the credentials that the daemon started with: "
                "after you change them, restart it (`stagecache stop`)."
            )
        raise StagecacheError(error.code, message, hint, error.retryable, error.details) from None


def session_lost() -> StagecacheError:
    return StagecacheError(
        "daemon_unavailable",
        "This node's daemon has lost its part in the cluster operation: it was restarted or "
        "reconfigured, a worker died, or the client was silent for too long.",
        "Start the operation again. What was fetched is kept.",
    )
