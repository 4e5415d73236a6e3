"""The public routes. Each parses, calls the engine and replies."""

import asyncio
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from stagecache.core.errors import invalid
from stagecache.core.inventory import (
    Dataset,
    Diff,
    Faults,
    Kept,
    Mirror,
    Pruned,
    Status,
    Verification,
    View,
)
from stagecache.core.layout import PROTOCOL, RELEASE
from stagecache.core.locations import Location
from stagecache.core.model import (
    DaemonInfo,
    FilePage,
    Health,
    Lease,
    OutputFolder,
    Plan,
    Refusal,
    Staging,
    StagingRequest,
)
from stagecache.core.options import (
    MIRROR_OPTIONS,
    OPTIONS,
    Kind,
    Option,
    Options,
    parse_options,
    suggest,
)
from stagecache.daemon.engine import Engine
from stagecache.daemon.http.replies import (
    Between,
    Routes,
    Wait,
    body_of,
    caller_of,
    json_reply,
    lock_of,
    parse_request,
    reply,
    staging_reply,
)
from stagecache.daemon.locks import Lock

_FAILED: dict[str, Any] = {"model": Staging | Refusal, "description": "Failed, or refused"}


@dataclass
class StagingList:
    stagings: list[Staging]


@dataclass
class DatasetList:
    datasets: list[Dataset]


@dataclass
class KeptList:
    kept: list[Kept]


@dataclass
class ViewList:
    views: list[View]


@dataclass
class OutputList:
    outputs: list[OutputFolder]


@dataclass
class SentLock:
    id: str


@dataclass
class LeaseList:
    leases: list[Lease]


@dataclass
class MirrorList:
    mirrors: list[Mirror]


def _body(options: Mapping[str, Option], needs_source: bool = True) -> dict[str, Any]:
    """What OpenAPI says about a body. The options' own parser is what validates it."""
    source = {"type": "string", "examples": ["s3://bucket/train", "/mnt/nfs/train"]}
    properties: dict[str, Any] = {"source": source} if needs_source else {}
    for name, option in options.items():
        for spelling in (name, name.replace("_", "-")):
            properties[spelling] = option.kind.schema | {"description": option.help}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["source"] if needs_source else [],
        "additionalProperties": False,
    }
    content = {"application/json": {"schema": schema}}
    return {"requestBody": {"required": needs_source, "content": content}}


_LOCK = Option(None, Kind(str, {"type": ["string", "null"]}), "freshness", "An id from /v1/locks.")
_STAGING_BODY, _MIRROR_BODY = _body(OPTIONS | {"lock": _LOCK}), _body(MIRROR_OPTIONS)
_LOCK_BODY = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}
_RENEWAL_BODY = _body({"hold": OPTIONS["hold"]}, needs_source=False)


def add_public(routes: Routes, engine: Engine, info: DaemonInfo) -> None:
    @routes.add("GET", "/healthz", Health)
    async def health() -> Response:
        """Needs no token."""
        return reply(Health("ok", RELEASE, PROTOCOL))

    @routes.add("GET", "/openapi.json")
    async def openapi() -> Response:
        return reply(await asyncio.to_thread(_describe, routes))

    _add_stagings(routes, engine, info)
    _add_datasets(routes, engine)
    _add_leases(routes, engine)
    _add_mirrors(routes, engine)


@functools.cache
def _describe(routes: Routes) -> dict[str, Any]:
    """Importing FastAPI and building its models would double the time of a daemon's start."""
    from fastapi import FastAPI, Security
    from fastapi.security import HTTPBearer

    with_token: dict[str, Any] = {  # AuthMiddleware checks it.
        "dependencies": [Security(HTTPBearer(auto_error=False))],
        "responses": {"4XX": {"model": Refusal}, "5XX": {"model": Refusal}},
    }
    app = FastAPI(title="stagecache", version=RELEASE)
    for method, path, handler, described in routes.public:
        common = with_token if path.startswith("/v1/") else {}
        app.add_api_route(path, handler, methods=[method], **(common | described))
    return app.openapi()


def _add_stagings(routes: Routes, engine: Engine, info: DaemonInfo) -> None:
    stagings = engine.stagings

    @routes.add("GET", "/v1/status", Status)
    async def get_status(request: Request) -> Response:
        """The daemon, its space, and its unfinished and 20 latest stagings."""
        usage = await engine.resources.space.ledger.usage()
        caller, settings = caller_of(request), engine.resources.settings
        status = Status(**vars(info), usage=usage, stagings=stagings.all(caller, 20))
        status.system, status.config = (
            settings.system,
            str(settings.config) if settings.config else None,
        )
        status.user, status.admin = caller.name, caller.admin
        status.streams = engine.streams.all(caller)
        status.outputs = await engine.outputs.all()
        status.reload_error = engine.reload_error if caller.admin else None
        return reply(status)

    @routes.add("GET", "/v1/outputs", OutputList)
    async def list_outputs() -> Response:
        """The outputs on this node. The system daemon has none."""
        return reply(OutputList(await engine.outputs.all(anew=True)))

    @routes.add(
        "POST",
        "/v1/stagings",
        Staging,
        responses={
            202: {"model": Staging, "description": "Pending"},
            "4XX": _FAILED,
            "5XX": _FAILED,
        },
        openapi_extra=_STAGING_BODY,
    )
    async def create_staging(request: Request, wait: Wait = 0) -> Response:
        """Ask for a dataset, with the daemon's own credentials."""
        (location, options, lock), caller = await _asked(request, engine), caller_of(request)
        name = stagings.submit(location, options, credentials=None, caller=caller, lock=lock)
        return staging_reply(await stagings.get(name, wait, caller))

    @routes.add("GET", "/v1/stagings", StagingList)
    async def list_stagings(request: Request) -> Response:
        """The newest first."""
        return reply(StagingList(stagings.all(caller_of(request))))

    @routes.add("GET", "/v1/stagings/{id}", Staging)
    async def get_staging(id: str, request: Request, wait: Wait = 0) -> Response:
        """200 in any state, until 24 hours after its end."""
        return reply(await stagings.get(id, wait, caller_of(request)))

    @routes.add("GET", "/v1/stagings/{id}/request", StagingRequest)
    async def get_request(id: str, request: Request) -> Response:
        """What a staging that is not ready asked for, so that it can be asked for again."""
        return reply(stagings.request_of(id, caller_of(request)))

    @routes.add("DELETE", "/v1/stagings/{id}", Staging)
    async def cancel_staging(id: str, request: Request) -> Response:
        """Cancel this request, and its transfer if no other wants it."""
        return reply(await stagings.cancel(id, caller_of(request)))

    @routes.add("POST", "/v1/plans", Plan, openapi_extra=_STAGING_BODY)
    async def create_plan(request: Request) -> Response:
        """A dry run: what would be fetched, whether it fits, and what would be evicted."""
        location, options, lock = await _asked(request, engine)
        admitted = engine.resources.request(caller_of(request), location, options, lock=lock)
        return reply(await engine.datasets.plan(admitted))

    @routes.add("POST", "/v1/locks", SentLock, openapi_extra=_LOCK_BODY)
    async def send_lock(request: Request) -> Response:
        """Take a lock file. For ten minutes, stagings and plans can give its id as their lock."""
        size, locks = int(request.headers.get("content-length", 0)), engine.resources.locks
        try:
            return reply(SentLock(await locks.add_file(size, request.stream(), caller_of(request))))
        except ClientDisconnect:
            raise invalid("The body was cut short.", "Send it again.") from None


async def _asked(request: Request, engine: Engine) -> tuple[Location, Options, Lock | None]:
    body, locks = await body_of(request), engine.resources.locks
    file = body.pop("lock", None)
    location, options = parse_request(body)
    if file is None:
        return location, options, lock_of(request, locks)
    return location, *locks.follow(file, location, options, caller_of(request))


_PageSize = Annotated[int, Between(1, 10_000, "The most files in a page")]


def _add_datasets(routes: Routes, engine: Engine) -> None:
    datasets, measure = engine.datasets, engine.resources.space.ledger.costs

    @routes.add("GET", "/v1/datasets", DatasetList)
    async def list_datasets(request: Request, quick: bool = False) -> Response:
        """With `quick`, sizes on disk that have not been measured yet are null."""
        if not quick:
            await measure()
        return reply(DatasetList(datasets.all(caller_of(request))))

    @routes.add("GET", "/v1/kept", KeptList)
    async def list_kept(request: Request) -> Response:
        """What jobs wrote into trees that have since been deleted."""
        return reply(KeptList(await datasets.kept(caller_of(request))))

    @routes.add("GET", "/v1/views", ViewList)
    async def list_views() -> Response:
        """The writable views in the root. A system daemon has none."""
        return reply(ViewList(await engine.resources.space.ledger.views.all()))

    @routes.add("POST", "/views/{id}")
    async def open_views(id: str, request: Request, copy: str = "") -> Response:
        return reply({"folder": await datasets.open_views(id, copy or None, caller_of(request))})

    @routes.add("GET", "/v1/datasets/{id}", Dataset)
    async def get_dataset(id: str, request: Request) -> Response:
        await measure()
        return reply(datasets.get(id, caller_of(request)))

    @routes.add("GET", "/v1/datasets/{id}/lock", dict)
    async def get_lock(id: str, request: Request) -> Response:
        """A lock file for the current version, or for the version with that id."""
        return json_reply(await datasets.lock_file(id, caller_of(request)))

    @routes.add("GET", "/v1/datasets/{id}/files", FilePage)
    async def list_files(
        id: str,
        request: Request,
        cursor: str | None = None,
        limit: _PageSize = 1000,
        search: str = "",
    ) -> Response:
        """The manifest, sorted by path. With `search`, the paths that hold it, in any case."""
        return reply(await datasets.files(id, cursor, limit, caller_of(request), search))

    @routes.add("GET", "/v1/datasets/{id}/faults", Faults)
    async def list_faults(id: str, request: Request) -> Response:
        """All its bad files, and the damaged ones that this daemon has found."""
        return reply(await datasets.faults(id, caller_of(request)))

    @routes.add("GET", "/v1/datasets/{id}/diff", Diff)
    async def diff_versions(
        id: str,
        request: Request,
        old: str | None = None,
        new: str | None = None,
        cursor: str | None = None,
        limit: _PageSize = 1000,
    ) -> Response:
        """What changed, sorted by path. By default, from the version before to the current one."""
        return reply(await engine.diffs.page(id, old, new, cursor, limit, caller_of(request)))

    @routes.add("POST", "/v1/prune", Pruned)
    async def prune(
        request: Request,
        dataset: str | None = None,
        keep_current: bool = False,
        dry_run: bool = False,
    ) -> Response:
        """Evict all that the caller may evict and nothing holds."""
        # A dry_run that is mistyped, or sent in the body, must not delete anything.
        known = ("dataset", "keep_current", "dry_run")
        for name in request.query_params.keys() - known:
            raise invalid(f"prune has no parameter {name[:80]!r}.", suggest(name, known))
        if await body_of(request):
            raise invalid("prune takes no body.", "Use the query, as in /v1/prune?dry_run=true.")
        return reply(await datasets.prune(dataset, keep_current, dry_run, caller_of(request)))

    @routes.add("DELETE", "/v1/datasets/{id}", Dataset)
    async def evict_dataset(id: str, request: Request) -> Response:
        """Evict every version, or none if one is held. The files are deleted in the background."""
        return reply(await datasets.evict(id, caller_of(request)))

    @routes.add("PUT", "/v1/datasets/{id}/pin", Dataset)
    async def pin_dataset(id: str, request: Request) -> Response:
        """Hold the current version until it is unpinned."""
        return reply(await datasets.pin(id, caller_of(request)))

    @routes.add("DELETE", "/v1/datasets/{id}/pin", Dataset)
    async def unpin_dataset(
        id: str, request: Request, holder: str = "", all: bool = False
    ) -> Response:
        """Remove the caller's own pins. An admin can name another `holder`, or remove `all`."""
        return reply(datasets.unpin(id, caller_of(request), holder, all))

    @routes.add("POST", "/v1/datasets/{id}/verify", Verification)
    async def verify_dataset(id: str, request: Request, repair: bool = False) -> Response:
        """Reread every byte of the current version. 200 even if `bad` lists files."""
        return reply(await datasets.verify(id, repair, None, caller_of(request)))


def _add_leases(routes: Routes, engine: Engine) -> None:
    @routes.add("GET", "/v1/leases", LeaseList)
    async def list_leases(request: Request) -> Response:
        return reply(LeaseList(engine.datasets.leases(caller_of(request))))

    @routes.add("PATCH", "/v1/leases/{id}", Lease, openapi_extra=_RENEWAL_BODY)
    async def renew_lease(id: str, request: Request) -> Response:
        """Make it end `hold` from now; by default, in 24 hours."""
        body = await body_of(request)
        if body.keys() - {"hold"}:
            raise invalid("A renewal takes only hold.", 'Send a body such as {"hold": "12h"}.')
        return reply(await engine.datasets.renew(id, parse_options(body).hold, caller_of(request)))

    @routes.add("DELETE", "/v1/leases/{id}", Lease)
    async def release_lease(id: str, request: Request) -> Response:
        return reply(engine.datasets.release(id, caller_of(request)))


def _add_mirrors(routes: Routes, engine: Engine) -> None:
    @routes.add("GET", "/v1/mirrors", MirrorList)
    async def list_mirrors(request: Request) -> Response:
        return reply(MirrorList(engine.mirrors.all(caller_of(request))))

    @routes.add("POST", "/v1/mirrors", Mirror, openapi_extra=_MIRROR_BODY)
    async def add_mirror(request: Request) -> Response:
        """Keep a source staged and fresh, with the daemon's own credentials."""
        return reply(await engine.mirrors.add(await body_of(request), caller_of(request)))

    @routes.add("DELETE", "/v1/mirrors/{id}", Mirror)
    async def remove_mirror(id: str, request: Request) -> Response:
        """Its data stays in the cache, unheld."""
        return reply(await engine.mirrors.remove(id, caller_of(request)))
