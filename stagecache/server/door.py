"""Who gets in. The socket's file mode guards it; TCP needs the token, and has no private routes."""

from __future__ import annotations

import asyncio
import hmac
import time
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Receive, Scope, Send

from stagecache.errors import StagecacheError
from stagecache.layout import STOPPING
from stagecache.server.replies import refusal


@dataclass
class Activity:
    requests: int = 0
    last: float = field(default_factory=time.monotonic)


@dataclass
class Door:
    app: ASGIApp
    token: str | None  # None on the socket.
    activity: Activity
    stopping: asyncio.Event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := self._objection(scope):
            return await refusal(error)(scope, receive, send)
        self.activity.requests += 1
        try:
            await self.app(scope, receive, send)
        finally:
            self.activity.requests -= 1
            self.activity.last = time.monotonic()

    def _objection(self, scope: Scope) -> StagecacheError | None:
        if self.stopping.is_set():
            return StagecacheError("daemon_unavailable", STOPPING, "Try again.")
        if self.token is None or scope["path"] == "/healthz":
            return None
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(
            given.strip(), self.token.encode()
        ):
            return StagecacheError(
                "unauthorized",
                "The daemon's token is missing or wrong.",
                "Send `Authorization: Bearer TOKEN`, or set STAGECACHE_TOKEN. The token is in the "
                "file that `stagecache status --json` names as token_file.",
            )
        if scope["path"].startswith("/private"):
            return StagecacheError(
                "not_allowed",
                "That is possible only over the daemon's socket.",
                "Run it on the daemon's machine, without STAGECACHE_URL.",
            )
        return None
