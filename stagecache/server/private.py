"""Routes for this package's own client, on the socket alone. They carry credentials."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response

from stagecache.credentials import Credentials
from stagecache.engine import resources
from stagecache.engine.engine import Engine
from stagecache.errors import invalid
from stagecache.location import parse_location
from stagecache.model import Notice
from stagecache.server.replies import body_of, reply, staging_reply
from stagecache.server.routes import Wait, parse_request


@dataclass
class _Asked:
    credentials: Credentials
    request: dict[str, Any] = field(default_factory=dict)
    id: str | None = None
    pack: str | None = None
    limits: dict[str, str] = field(default_factory=dict)  # As the client's own settings have them.


async def _read(request: Request) -> _Asked:
    try:
        return msgspec.convert(await body_of(request), _Asked)
    except msgspec.ValidationError:
        raise invalid(
            "The daemon does not understand this client.", "Run `stagecache stop`, then try again."
        ) from None


def router(engine: Engine, stop: Callable[[], None]) -> APIRouter:
    routes = APIRouter()

    @routes.post("/stagings")
    async def stage(request: Request, wait: Wait = 0) -> Response:
        asked = await _read(request)
        pack = parse_location(asked.pack) if asked.pack else None
        name = engine.stagings.submit(
            *parse_request(asked.request), asked.credentials, asked.id, pack
        )
        staging = await engine.stagings.get(name, wait)
        in_force = engine.resources.settings.limits()
        ignored = [
            Notice(
                "setting_ignored",
                f"The running daemon has another {setting}. `stagecache stop` makes yours count.",
            )
            for setting, value in asked.limits.items()
            if in_force.get(setting) != value
        ]
        return staging_reply(replace(staging, warnings=staging.warnings + ignored))

    @routes.get("/stagings/{id}/arrivals")
    async def arrivals(id: str, offset: Annotated[int, Query(ge=0)]) -> Response:
        return reply(engine.stagings.arrivals(id, offset))

    @routes.post("/plans")
    async def plan(request: Request) -> Response:
        asked = await _read(request)
        parsed = resources.Request(*parse_request(asked.request), asked.credentials)
        return reply(await engine.datasets.plan(parsed))

    @routes.post("/abandon")
    async def abandon(request: Request) -> Response:
        asked = await _read(request)
        parsed = resources.Request(*parse_request(asked.request), asked.credentials)
        return reply({"abandoned": await engine.datasets.abandon(parsed)})

    @routes.post("/datasets/{id}/verify")
    async def verify(id: str, request: Request, repair: bool = False) -> Response:
        return reply(await engine.datasets.verify(id, repair, (await _read(request)).credentials))

    @routes.post("/stop")
    async def stop_daemon() -> Response:
        """Clients of every release rely on this one."""
        stop()
        return reply({})

    return routes
