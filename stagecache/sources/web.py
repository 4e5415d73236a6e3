"""Files on a web server, and folders that it shows as index pages.

fsspec's HTTP file system reports every refusal as "not found" and unpacks encoded bodies, so
these go through the lean HTTP path too.
"""

from __future__ import annotations

import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from email.message import Message
from html.parser import HTMLParser
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from stagecache.allow_list import Fence, leads_outside, stray
from stagecache.errors import StagecacheError
from stagecache.files import Problem, RemoteFile
from stagecache.location import Location
from stagecache.sources.http import HeadOnly, Http, Origin, Receiver, Reply, basic_authorization
from stagecache.sources.protocol import (
    THE_SOURCE_ITSELF,
    Concurrency,
    Context,
    Cursor,
    Page,
    Proof,
    Sink,
    Unusable,
    changed,
    join,
    unreachable,
)
from stagecache.sources.replies import (
    body_to,
    document,
    encoding_of,
    http_time,
    passing_failure,
    range_header,
)
from stagecache.sources.stamps import outwait

_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(frozen=True)
class WebConnector:
    """Its own Access too: the URL holds all there is to know."""

    location: Location
    fence: Fence | None = None

    concurrency = Concurrency(8, 64)

    def endpoint(self) -> str:
        return ""

    def sign_in(self, context: Context, rejected: bool) -> WebConnector:
        return replace(self, fence=context.fence)

    def open(self) -> WebSource:
        return WebSource(self.location, self.fence)


@dataclass(frozen=True)
class _Link(Cursor):
    file: str | None = None  # None for the folder's own index page.


class _Stray(Exception):
    """An address outside the fence, which was not asked."""


class WebSource:
    def __init__(self, location: Location, fence: Fence | None) -> None:
        self._name, self._fence = location.name, fence
        self._url = urlsplit(location.url)
        self._origin = Origin.of(location.url)
        self._authorization = basic_authorization(location.url)
        self._http = Http()
        self._redirected: dict[SplitResult, SplitResult] = {}

    def renew(self, access: WebConnector) -> None:
        pass

    def close(self) -> None:
        self._http.close()

    async def list_part(self, cursor: _Link | None, pulse: Callable[[], None]) -> Page:
        try:
            return await self._list(cursor)
        except _Stray:
            if cursor and (path := join(cursor.folder, cursor.file or "").removesuffix("/")):
                return Page(problems=[stray(path)])
            raise leads_outside(self._name) from None

    async def read(self, file: RemoteFile, span: range | None, sink: Sink) -> Proof | None:
        try:
            return await self._read(file, span, sink)
        except _Stray:
            raise Unusable(stray(file.path)) from None

    async def _list(self, cursor: _Link | None) -> Page:
        if cursor and cursor.file is None:
            return await self._list_index(cursor.folder)
        path = join(cursor.folder, cursor.file or "") if cursor else ""
        reply, final = await self._describe(self._below(path) if cursor else self._url)
        if cursor and reply.status in (404, 410):
            return Page(problems=[Problem(path, "a link to nothing")])
        if reply.status != 200:
            raise self._refusal(reply, path)
        if final.path[-1:] in ("", "/") and "html" in reply.header(b"content-type"):
            return Page(more=[_Link(path)])
        length = reply.header(b"content-length")
        file = RemoteFile(path, int(length) if length.isdecimal() else None, _tag(reply))
        if modified := http_time(reply.header(b"last-modified")):
            await outwait([modified])
        if cursor is None:
            file.path, file.ref = self._file_name(reply), THE_SOURCE_ITSELF
        return Page(files=[file], single_file=cursor is None)

    async def _read(self, file: RemoteFile, span: range | None, sink: Sink) -> Proof:
        def receive(reply: Reply) -> Callable[[bytes], None] | None:
            if reply.status not in (200, 206):
                return None
            if file.tag and _tag(reply) not in ("", file.tag):
                raise changed(file.path)
            return body_to(sink, reply, file)

        url = self._url if file.ref == THE_SOURCE_ITSELF else self._below(file.path)
        # Hubs limit requests to their front, so pieces go straight to where it last redirected.
        reply = None
        if span and (direct := self._redirected.get(url)):
            try:
                reply, _ = await self._request("GET", direct, range_header(span), receive)
            finally:
                if reply is None or reply.status not in (
                    200,
                    206,
                ):  # Its signature may have expired.
                    self._redirected.pop(url, None)
        if reply is None or reply.status not in (200, 206):
            reply, final = await self._request("GET", url, range_header(span), receive)
            if span and final != url and reply.status in (200, 206):
                self._redirected[url] = final
        if reply.status in (404, 410, 416):
            raise changed(file.path)
        if reply.status not in (200, 206):
            raise self._refusal(reply, file.path)
        return Proof(encoding=encoding_of(reply))

    async def proof(self, file: RemoteFile, assume: bool) -> Proof:
        return Proof()

    async def _list_index(self, folder: str) -> Page:
        reply, final = await self._request("GET", self._below(folder and f"{folder}/"), {})
        if reply.status != 200:
            raise self._refusal(reply, folder)
        page = Page(folders=[folder] if folder else [])
        names = _children(document(reply).decode(errors="surrogateescape"), final)
        for name in sorted(names):
            if name.endswith("/"):
                page.more.append(_Link(join(folder, name[:-1])))
            elif f"{name}/" not in names:
                page.more.append(_Link(folder, name))
        return page

    async def _describe(self, url: SplitResult) -> tuple[Reply, SplitResult]:
        reply, final = await self._request("HEAD", url, {})
        if reply.status == 200:
            return reply, final

        def head_only(reply: Reply) -> None:
            if reply.status == 200:
                raise HeadOnly

        # A signed URL is good for GET alone, and some servers know no HEAD.
        return await self._request("GET", url, {}, head_only)

    async def _request(
        self,
        method: str,
        url: SplitResult,
        headers: dict[str, str],
        receiver: Receiver | None = None,
    ) -> tuple[Reply, SplitResult]:
        origin = Origin.of(url.geturl())
        for _ in range(_MOST_REDIRECTS + 1):
            if self._fence and not self._fence.admits(url.geturl()):
                raise _Stray
            sent = headers | {"accept": "*/*", "accept-encoding": "identity"}
            if self._authorization and origin == self._origin:
                sent["authorization"] = self._authorization
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
            target = quote(target, string.punctuation, errors="surrogateescape")
            reply = await self._http.request(method, origin, target, sent, receiver)
            if reply.status not in _REDIRECTS:
                return reply, url
            onward = reply.headers.get(b"location", b"").decode(errors="surrogateescape").strip()
            try:
                url = urlsplit(urljoin(url.geturl(), onward))
                origin = Origin.of(url.geturl())
            except ValueError:
                break
        raise unreachable(
            f"{self._name} redirects in a circle, or to something that is no web address.",
            "Open it in a browser, and give the address of the file itself.",
            retryable=False,
        )

    def _below(self, path: str) -> SplitResult:
        encoded = quote(path, errors="surrogateescape")
        return self._url._replace(path=f"{self._url.path.removesuffix('/')}/{encoded}")

    def _file_name(self, reply: Reply) -> str:
        name = unquote(self._url.path.rstrip("/"), errors="surrogateescape").rpartition("/")[2]
        if "." not in name or self._url.query:  # Such as /download?id=7
            head = Message()
            head["content-disposition"] = reply.header(b"content-disposition")
            offered = (head.get_filename() or "").replace("\\", "/").rpartition("/")[2]
            name = offered if offered.strip(".") else name
        return name or "index"

    def _refusal(self, reply: Reply, path: str) -> StagecacheError:
        what = f"{path!r} in {self._name}" if path else self._name
        if reply.status in (404, 410):
            return StagecacheError(
                "source_not_found",
                f"The server has nothing at {what} ({reply.status}).",
                "Check the address. A folder needs an index page that links to its files.",
            )
        if reply.status == 401 and not self._authorization and not self._url.query:
            return StagecacheError(
                "credentials_missing",
                f"{what} needs a password.",
                "Put it in the address: https://USER:PASSWORD@HOST/PATH.",
            )
        if 400 <= reply.status < 500 and reply.status not in (408, 429):
            return StagecacheError(
                "access_denied",
                f"The server refuses {what} ({reply.status}).",
                "Check the password or token; a signed link may have expired. "
                "A folder needs an index page.",
            )
        return passing_failure(reply, what)


def _tag(reply: Reply) -> str:
    return reply.header(b"etag").removeprefix("W/") or reply.header(b"last-modified")


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def _children(page: str, url: SplitResult) -> set[str]:
    """Names that an index page links to directly below itself. Folders end in a slash."""
    links = _Links()
    links.feed(page)
    folder = unquote(url.path, errors="surrogateescape").removesuffix("/") + "/"
    base = url._replace(path=url.path.removesuffix("/") + "/").geturl()
    names = set()
    for target in links.targets:
        try:
            link = urlsplit(urljoin(base, target))
            same_server = (link.hostname, link.port) == (url.hostname, url.port)
        except ValueError:
            continue
        path = unquote(link.path, errors="surrogateescape")
        name = path[len(folder) :]
        is_child = path.startswith(folder) and name.strip("/") and "/" not in name[:-1]
        if is_child and same_server:
            names.add(name)
    return names
