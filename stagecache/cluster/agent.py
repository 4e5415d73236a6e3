"""One process's part in a cluster operation: the steps that the coordinator can ask of it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec

from stagecache.client.daemon import Daemon
from stagecache.client.inputs import cached_as
from stagecache.client.leases import BRIEFLY, JobLease, hold_for_process
from stagecache.client.progress import ProgressDisplay, combined
from stagecache.client.requests import POLL_SECONDS, follow, new_name, options_of
from stagecache.client.staging import StageCall, StagedInput
from stagecache.core.errors import StagecacheError, explain, from_info, invalid, to_info
from stagecache.core.inventory import Dataset
from stagecache.core.layout import RELEASE
from stagecache.core.locations import parse_location
from stagecache.core.model import ENDED, Plan, Staging
from stagecache.core.options import parse_options

Reply = dict[str, Any]  # JSON, with a `result` or an `error`.

_SESSION_STEPS = ("list", "join", "lacks_files", "share", "complete")
_INPUT_STEPS = ("spare", "cached", "begin", "end_session")
_MOST_DETAILS = 100
# The operation has just looked at every file, so a spot check will do.
_JUST_CHECKED = "365d"
T = TypeVar("T")
SESSION_HOLD = 60.0
_RENEWALS_IN_A_HOLD = 12
# With on-bad skip or keep, a share fails with these if it holds nothing but bad files.
_OF_SINGLE_FILES = ("bad_content", "access_denied", "not_allowed", "name_conflict")


class Agent:
    """`call` gives the request as this process would make it alone.

    A step that is about one input has its name as the first argument. Those of several can overlap.
    """

    def __init__(self, call: Callable[[], StageCall], token: str) -> None:
        self._make_call, self._token = call, token
        self._inputs: dict[str, _InputAgent] = {}
        self._display, self._showing = ProgressDisplay(), threading.Lock()
        self.results: dict[str, StagedInput] = {}

    def answer(self, step: str, arguments: Sequence[Any]) -> Reply:
        steps: dict[str, Callable[..., object]] = {
            "prepare": self._prepare,
            "keep": self._keep,
            "end": self._end,
        }
        try:
            if step in (*_INPUT_STEPS, *_SESSION_STEPS):
                one, arguments = self._inputs[arguments[0]], arguments[1:]
                steps[step] = getattr(one if step in _INPUT_STEPS else one.session, step)
            return {"result": msgspec.to_builtins(steps[step](*arguments))}
        except Exception as failure:
            error = to_info(explain(failure))
            error.details = error.details[:_MOST_DETAILS]
            return {"error": msgspec.to_builtins(error)}

    def release(self) -> None:
        """May be called while a step is running."""
        self._end()
        for result in self.results.values():
            if result.lease:
                result.lease.release()

    def _prepare(self, release: str) -> dict[str, dict[str, Any]]:
        """Returns each input's request, to which a lock file may have added a version."""
        if release != RELEASE:
            raise invalid(
                f"It has stagecache {RELEASE}, and the coordinator has {release}.",
                "Install the same release on every node.",
            )
        self._call = self._make_call()
        self._call.check_places()
        for name in self._call.inputs:
            self._inputs[name] = _InputAgent(self._call, name, self._token, self._show)
        # The source's name lacks its secrets, which the coordinator does not need.
        return {
            name: options_of(each.request) | {"source": parse_location(each.request["source"]).name}
            for name, each in self._call.inputs.items()
        }

    def _keep(self, wanted: dict[str, tuple[str, str | None]]) -> dict[str, Staging]:
        """`wanted` has each input's version and shard."""
        self._display.close()
        inputs = {}
        for name, given in self._call.inputs.items():
            version, shard = wanted[name]
            exact = {"version": version, "max_age": _JUST_CHECKED}
            request = given.request | exact | ({"shard": shard} if shard else {})
            inputs[name] = replace(given, request=request)
        self.results = replace(self._call, inputs=inputs, progress=False).stage(for_job=True)
        return {name: result.staging for name, result in self.results.items()}

    def _end(self) -> None:
        for each in [*self._inputs.values()]:
            each.end()

    def _show(self) -> None:
        latest = {name: staging for name, each in self._inputs.items() if (staging := each.latest)}
        if self._call.progress and latest:
            with self._showing:
                self._display.show(combined(latest))


class _InputAgent:
    """Until the end, it holds what it has staged against the job's other inputs."""

    def __init__(self, call: StageCall, name: str, token: str, show: Callable[[], None]) -> None:
        self._call, self._request = call, call.inputs[name].request
        self._token, self._show_all = token, show
        self._spare: list[str] = []
        self._holds: list[Callable[[], None]] = []
        self.session: PeerSession | None = None
        self.latest: Staging | None = None

    def spare(self, names: list[str]) -> None:
        """The inputs whose cached trees must not make room for this one."""
        self._spare = [cached_as(self._call.inputs[name].request) for name in names]

    def cached(self, shard: str | None, within: float | None) -> Staging | None:
        """The cached copy, unless the source was last listed for it over `within` seconds ago."""

        def stage(request: dict[str, Any]) -> Staging:
            if (staging := follow(daemon, request, self._show)).error:
                raise from_info(staging.error)
            return staging

        daemon = self._call.daemon
        request = self._request | {"offline": True} | ({"shard": shard} if shard else {})
        request["max_age"] = parse_options({"max_age": request.get("max_age")}).max_age or None
        staging, lease = hold_for_process(daemon, request, False, stage)
        self._holds.append(lease.release)
        if within is None:
            return staging
        versions = daemon.call(Dataset, "GET", f"/v1/datasets/{staging.dataset}").versions
        validated = [each.validated for each in versions if each.version == staging.version]
        return staging if any(time.time() - at.timestamp() < within for at in validated) else None

    def begin(self, address: str) -> None:
        self.end()
        request = self._request | {"beside": {"spare": self._spare}}
        self.session = PeerSession(self._call.daemon, request, self._token, address, self._show)
        self._holds.append(self.session.release)

    def end_session(self) -> None:
        session, self.session, self.latest = self.session, None, None
        if session:
            with contextlib.suppress(StagecacheError):  # Then it runs out by itself.
                session.end_session()

    def end(self) -> None:
        self.end_session()
        holds, self._holds = self._holds, []
        for release in holds:
            release()

    def _show(self, staging: Staging) -> None:
        self.latest = staging
        self._show_all()


@dataclass
class _Listed:
    listing: str


@dataclass
class _Step:
    staging: Staging | None
    offer: str | None = None


class PeerSession:
    """One node's part in one attempt. Arguments and results fit JSON.

    Its first step, `list` or `join`, opens a session on the daemon, and with it a port.
    `source_changed`, and a retryable `daemon_unavailable`, mean: start again with new sessions.
    """

    def __init__(
        self,
        daemon: Daemon,
        request: dict[str, Any],
        token: str,
        address: str,
        show: Callable[[Staging], None],
    ) -> None:
        """`address` is this node's, as the others know it. The setting peer_address goes first."""
        if not daemon.is_local:
            raise invalid(
                "A cluster operation needs each node's own daemon.", "Unset STAGECACHE_URL."
            )
        self._daemon, self._request, self._token = daemon, request, token
        self._address, self._show = address, show
        self._name = new_name()
        self._renewer: threading.Thread | None = None
        self._over = threading.Event()
        self._lacks_files = True
        self._share: Staging | None = None
        self._lease: JobLease | None = None

    def list(self) -> str:
        """Lists the source. Returns the ticket with which the other nodes join."""
        self._open()
        return self._ask(_Listed, "list").listing

    def join(self, listing: str) -> None:
        self._open()
        self._ask(dict, "join", listing=listing)

    def lacks_files(self) -> bool:
        """Raises already if the listing cannot be staged, or would not fit."""
        plan = self._ask(Plan, "plan")
        if plan.reason:
            raise from_info(plan.reason)
        self._lacks_files = plan.fetch_files > 0
        return self._lacks_files

    def share(self, index: int, count: int) -> str | None:
        """Fetches this share from the origin. Returns its offer's ticket, unless it is empty."""
        try:
            step = self._follow("share", index=index, count=count)
        except StagecacheError as error:
            forgives = self._request.get("on_bad", "fail") != "fail"
            if forgives and error.details and error.code in _OF_SINGLE_FILES:
                return None
            raise
        self._share = step.staging
        return step.offer

    def complete(self, offers: Sequence[str], shard: str | None = None) -> Staging:
        """This process holds the tree. `fetched_files` and `fetched_bytes` include the share."""

        def stage(_: object) -> Staging:
            wanted = offers if self._lacks_files else []
            staging = self._follow("complete", offers=wanted, shard=shard).staging
            assert staging
            return staging

        self.release()
        request = self._request | ({"shard": shard} if shard else {})
        staging, self._lease = hold_for_process(self._daemon, request, False, stage)
        if self._share:
            staging.fetched_files += self._share.fetched_files
            staging.fetched_bytes += self._share.fetched_bytes
        return staging

    def end_session(self) -> None:
        """After all nodes have completed. Any thread may call it, and so end a running step."""
        self._over.set()
        renewer, self._renewer = self._renewer, None
        if renewer:
            renewer.join()
            self._daemon.call(dict, "DELETE", f"/private/sessions/{self._name}")

    def release(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            lease.release()

    def _open(self) -> None:
        daemon, settings = self._daemon, self._daemon.settings
        daemon.call_as_user(
            dict,
            f"/sessions/{self._name}",
            self._request | BRIEFLY,
            address=settings.peer_address or self._address,
            ports=settings.peer_ports,
            token=self._token if daemon.is_own else None,
            hold=SESSION_HOLD,
        )
        renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        renewer.start()
        self._renewer = renewer
        if self._over.is_set():  # Another thread has ended it meanwhile.
            self.end_session()

    def _keep_renewing(self) -> None:
        daemon = Daemon(self._daemon.settings)
        while not self._over.wait(SESSION_HOLD / _RENEWALS_IN_A_HOLD):
            try:
                daemon.call(dict, "PATCH", f"/private/sessions/{self._name}")
            except StagecacheError as error:
                if error.code == "daemon_unavailable":
                    return  # The next step says so.

    def _ask(self, kind: type[T], step: str, **body: object) -> T:
        return self._daemon.call(kind, "POST", f"/private/sessions/{self._name}/{step}", body)

    def _follow(self, step: str, **body: object) -> _Step:
        name = new_name()
        while True:
            answer = self._ask(_Step, f"{step}?wait={POLL_SECONDS}", id=name, **body)
            if (staging := answer.staging) and staging.error:
                raise from_info(staging.error)
            if not staging or staging.state in ENDED:
                return answer
            self._show(staging)
