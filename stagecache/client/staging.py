"""One whole request, as the command line and Python both make it."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stagecache.client.daemon import Daemon
from stagecache.client.inputs import (
    Input,
    cached_as,
    expect_own_places,
    label_of,
    naming,
    was_blocked_by_an_input,
)
from stagecache.client.leases import (
    JobLease,
    first_request,
    give_up,
    hold_for_process,
    out_of_sight,
)
from stagecache.client.places import (
    Place,
    expect_folder,
    expect_linkable,
    expect_outside,
    explain_failure,
    local_path,
    swap_link,
)
from stagecache.client.progress import PackAdvice, ProgressDisplay, combined, say
from stagecache.client.requests import POLL_SECONDS, Submission, follow, signed_in_for
from stagecache.core.errors import StagecacheError, from_info, invalid
from stagecache.core.layout import TREE_NAME
from stagecache.core.locations import parse_location
from stagecache.core.model import ENDED, Notice, Plan, Staging
from stagecache.core.options import parse_options
from stagecache.core.units import count

if TYPE_CHECKING:
    from stagecache.client.copies import Asker
    from stagecache.client.locks import LockFile
    from stagecache.client.packer import Packed, Packer


@dataclass
class StagedInput:
    staging: Staging
    lease: JobLease | None = None
    tree: str = ""  # The id of the version.
    packed: Packed | None = None


@dataclass
class StageCall:
    """All inputs are staged side by side. Each is held from the moment at which it is ready."""

    daemon: Daemon
    inputs: dict[str, Input]
    lock: Place = None
    progress: bool = True
    must_pack: bool = False  # Else a pack that cannot be written is only a warning.
    in_python: bool = False
    update_lock: bool = False
    _parts: dict[str, _InputCall] = field(default_factory=dict, init=False)

    @property
    def stagings(self) -> dict[str, Staging]:
        """The latest that is known of each input, to be shown after a failure."""
        return {name: part.staging for name, part in self._parts.items() if part.staging}

    def check_places(self) -> LockFile | None:
        """Refuses unusable ones. A lock file adds what it has locked to the requests."""
        lock = local_path(self.lock)
        expect_own_places(self.inputs)
        places = [lock]
        for name, each in self.inputs.items():
            with naming(name):
                link, copy_to = local_path(each.link), local_path(each.copy_to)
                if link:
                    expect_linkable(link)
                if copy_to:
                    expect_folder(copy_to)
            places += [link and link.parent, copy_to]
        for name, each in self.inputs.items():
            with naming(name):
                source = parse_location(each.request["source"])
                for place in filter(None, places):
                    expect_outside(place, self.daemon.settings.root, source)
        if lock is None:
            if self.update_lock:
                raise invalid("There is no lock to update.", "Name its file with --lock.")
            return None
        from stagecache.client.locks import LockFile

        requests = {name: each.request for name, each in self.inputs.items() if not each.is_trial}
        return LockFile(lock, requests, self.update_lock)

    def stage(self, for_job: bool) -> dict[str, StagedInput]:
        """A job gets leases of its own, and timed ones only if `hold` asks for them."""
        lock_file = self.check_places()
        with contextlib.ExitStack() as packers:
            for name, each in self.inputs.items():
                with naming(name):
                    self._parts[name] = _InputCall(self, name, each, for_job, packers)
            try:
                self._follow()
            except BaseException as error:
                # After an interrupt the stagings go on, and keep their timed leases.
                self._give_up(keeps_timed=not isinstance(error, Exception))
                raise
            try:
                self._finish(lock_file)
            except BaseException:
                self._give_up(keeps_timed=False)
                raise
        for part in self._parts.values():
            if part.result.lease and not for_job:
                part.result.lease.release()
            part.say_warnings()
        return {name: part.result for name, part in self._parts.items()}

    def start(self) -> None:
        """Leaves the stagings to the daemon."""
        try:
            for name, each in self.inputs.items():
                with naming(name):
                    self._parts[name] = _InputCall(self, name, each, False, contextlib.ExitStack())
                    self._parts[name].start()
        except StagecacheError:
            self._give_up(keeps_timed=False)
            raise

    def plan(self) -> dict[str, Plan]:
        """A dry run, which follows the lock and does not write it.

        Each input is planned with those before it, so the last plan says whether all fit.
        """
        if (lock := local_path(self.lock)) and any(lock.parent.glob(f"{glob.escape(lock.name)}*")):
            self.check_places()
        plans: dict[str, Plan] = {}
        spare: list[str] = []
        for name, each in self.inputs.items():
            # Inputs that differ only in their names are one dataset.
            others = [plans[other] for other in plans if self.inputs[other].request != each.request]
            needs = {plan.dataset: plan.needed_bytes for plan in others}
            beside = {"beside": {"spare": spare, "bytes": sum(needs.values())}}
            if each.writable:
                from stagecache.client.views import is_a_copy_in_the_root

                beside["beside"]["copy"] = is_a_copy_in_the_root(self.daemon)
            with naming(name):
                plan = plans[name] = self.daemon.call_as_user(Plan, "/plans", each.request | beside)
            if plan.fetch_files < plan.files:
                spare.append(cached_as(each.request))
        return plans

    def _follow(self) -> None:
        waiting = dict(self._parts)
        with contextlib.closing(ProgressDisplay()) as display:
            while waiting:
                asking = [name for name, part in waiting.items() if not part.is_blocked]
                for name in asking:
                    with naming(name):
                        if waiting[name].advance(POLL_SECONDS * (name == asking[-1]), display):
                            del waiting[name]
                if all(part.is_blocked or part.is_fetching for part in waiting.values()):
                    for part in waiting.values():
                        part.unblock()
                if waiting and self.progress:
                    display.show(combined(self.stagings))

    def _finish(self, lock_file: LockFile | None) -> None:
        for name, part in self._parts.items():
            with naming(name), _writing(part.result.staging.bytes):
                part.complete_pack()
        if lock_file:
            with _writing(sum(each.bytes for each in self.stagings.values())):
                trees = {name: part.result.tree for name, part in self._parts.items()}
                lock_file.record(self.stagings, trees, self.daemon)
        for name, part in self._parts.items():
            with naming(name), _writing(part.result.staging.bytes):
                part.place()

    def _give_up(self, keeps_timed: bool) -> None:
        for part in self._parts.values():
            part.give_up(keeps_timed)


class _InputCall:
    """One input's way through a call. It has a `result` once `advance` has returned True."""

    result: StagedInput

    def __init__(
        self, call: StageCall, name: str, given: Input, for_job: bool, stack: contextlib.ExitStack
    ) -> None:
        self._call, self._daemon, self._name = call, call.daemon, name
        self._input, self._for_job = given, for_job
        self._request = given.request
        self._packer: Packer | None = None
        if given.pack is not None:
            from stagecache.client.packer import Packer

            self._packer = Packer(call.daemon, given.request, given.pack)
            stack.callback(self._packer.close)
            if call.must_pack:
                self._packer.expect_same_filter()
            self._request = given.request | {"pack": self._packer.location.url}
        # Even with a hold of 0, one input must not make room for the next.
        is_read_here = given.copy_to or given.writable or self._packer
        self._holds = bool(for_job or is_read_here or len(call.inputs) > 1)
        usual = 0 if for_job or given.copy_to else None
        self._is_timed = parse_options({"hold": given.request.get("hold", usual)}).hold > 0
        if self._is_timed and "lease_name" not in self._request:
            from stagecache.client.jobs import lease_name

            self._request = self._request | {"lease_name": lease_name(call.in_python)}
        self._may_sign_in = call.daemon.is_own
        self._advice = PackAdvice()
        self._lease: JobLease | None = None
        others = (each for other, each in call.inputs.items() if other != name)
        self._spare = sorted({cached_as(each.request) for each in others})
        self.is_blocked = False  # It lacks room, unless another input's cached tree is outdated.
        self._submission = self._new_submission()
        self.staging: Staging | None = None

    def _new_submission(self) -> Submission:
        held = first_request(self._daemon, self._request, self._is_timed)
        beside = {"beside": {"spare": self._spare}} if self._spare else {}
        return Submission(self._daemon, (held if self._holds else self._request) | beside)

    @property
    def is_fetching(self) -> bool:
        return self.staging is not None and self.staging.state in ("copying", "extracting")

    def unblock(self) -> None:
        """For when each other input is held, or is known to need a new tree."""
        if self.is_blocked:
            self.is_blocked, self._spare = False, []
            self._submission = self._new_submission()

    def start(self) -> None:
        self._holds = False
        self._submission = self._new_submission()
        self._unless_failed(self._submission.poll(0))

    def advance(self, wait: float, display: ProgressDisplay) -> bool:
        """Asks the daemon once. True if the input is ready, and held."""
        staging = self.staging = self._submission.poll(wait)
        if staging.state not in ENDED:
            if self._packer:
                self._packer.follow(staging)
            elif not self._request.get("extract") and (text := self._advice.for_progress(staging)):
                display.interject(label_of(self._name) + text)
            return False
        if self._may_sign_in and signed_in_for(staging):
            self._may_sign_in, self._submission = False, self._new_submission()
            return False
        if self._spare and staging.error and was_blocked_by_an_input(staging.error):
            self.is_blocked = True
            return False
        self._unless_failed(staging)
        if self._holds:
            self._hold(staging)
        self.result = StagedInput(self.staging, self._lease)
        return True

    def _unless_failed(self, staging: Staging) -> Staging:
        self.staging = staging
        if staging.error:
            self.say_warnings()
            raise from_info(staging.error)
        return staging

    def _hold(self, ready: Staging) -> None:
        unused = [ready]

        def stage(request: dict[str, Any]) -> Staging:
            """It is called again only if the tree could not be held as it was."""
            if unused:
                return unused.pop()
            return self._unless_failed(follow(self._daemon, request, lambda _: None))

        held = hold_for_process(self._daemon, self._request, self._is_timed, stage)
        self.staging, self._lease = held

    def complete_pack(self) -> None:
        staging, given = self.result.staging, self._input
        path = staging.path or ""
        tree = re.search(rf"/(?={staging.dataset})({TREE_NAME})/data(?:/|$)", path)
        self.result.tree = tree[1] if tree else staging.dataset or ""
        is_used_here = self._for_job or given.link or given.copy_to or given.writable
        if is_used_here and not os.path.exists(path):
            raise out_of_sight(path)
        if not (self._packer and tree):
            return
        try:
            packed = self.result.packed = self._packer.complete(staging, path[: tree.end(1)])
        except StagecacheError as error:
            if self._call.must_pack:
                raise
            staging.warnings.append(Notice("pack_not_written", f"{error.message} {error.hint}"))
        else:
            if packed.written_files:
                say(f"Packed {count(packed.written_files, 'file')} into {packed.dest}.")

    def place(self) -> None:
        staging, path = self.result.staging, self.result.staging.path or ""
        link, copy_to = local_path(self._input.link), local_path(self._input.copy_to)
        asker: Asker = "python" if self._call.in_python else "run" if self._for_job else "stage"
        if self._input.writable:
            from stagecache.client.views import writable_view

            staging.path = writable_view(self._daemon, staging, self.result.tree, link, asker)
        elif copy_to:
            from stagecache.client.copies import private_copy

            staging.path = private_copy(path, staging.version or "", copy_to, link, asker)
        elif link:
            swap_link(link, path)

    def say_warnings(self) -> None:
        if self._input.is_trial:
            say(f"{label_of(self._name)}This sample is of the present source, and is not locked.")
        for warning in self.staging.warnings if self.staging else ():
            say(f"Warning: {label_of(self._name)}{warning.message}")

    def give_up(self, keeps_timed: bool) -> None:
        if self._lease:
            self._lease.release()
        if keeps_timed:
            return
        if self.staging and self.staging.state not in ENDED:
            self._submission.cancel()
            self.staging = self._submission.staging
        if self.staging and self.staging.lease:
            if not self.staging.lease.renewed:  # Else an earlier request relies on it.
                give_up(self._daemon, self.staging.lease.id)
            self.staging.lease = None


@contextlib.contextmanager
def _writing(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explain_failure(error, size) from None
