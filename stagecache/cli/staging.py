"""`run`, `stage`, `plan` and `pack`."""

from __future__ import annotations

import errno
import os
import signal
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from stagecache.cli import outputs
from stagecache.cli.common import (
    inputs_flags,
    json_flag,
    option_flags,
    placing_flags,
    print_json,
    print_text,
    print_victims,
    with_daemon,
)
from stagecache.cli.inputs import InputsCommand, declared_by
from stagecache.client.daemon import Daemon
from stagecache.client.inputs import OWN_PLACES, Declaration, Input, cached_as, label_of, suffix_of
from stagecache.client.progress import contents, say
from stagecache.client.requests import request_for
from stagecache.client.staging import StageCall, StagedInput
from stagecache.core.errors import StagecacheError, from_info, invalid, to_info
from stagecache.core.locations import absolute, parse_location
from stagecache.core.model import ENDED, Staging, local_time
from stagecache.core.options import OPTIONS, options_in
from stagecache.core.units import count, format_size

_HOLD_BEYOND_THE_JOB = replace(
    OPTIONS["hold"], help="Also hold it this long, even if COMMAND ends."
)
_VARIABLES = {
    "STAGECACHE_PATH": "path",
    "STAGECACHE_VERSION": "version",
    "STAGECACHE_FEWEST_SAMPLES": "fewest_samples",
}
_RUN_HINT = "Example: stagecache run SOURCE -- python train.py --data {}"
_sources = click.argument("sources", nargs=-1, metavar="[NAME=]SOURCE...")


class _RunCommand(InputsCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Without the dashes, a --config or --version meant for COMMAND would be taken as ours."""
        end = args.index("--") if "--" in args else len(args)
        if not (args[end + 1 :] or {"-h", "--help"} & {*args}):
            raise click.UsageError(f"Expected -- and then a command. {_RUN_HINT}", ctx)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["command"] = args[end + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


@click.command(cls=_RunCommand)
@_sources
@option_flags(OPTIONS | {"hold": _HOLD_BEYOND_THE_JOB}, by_input=True)
@inputs_flags
@placing_flags
@outputs.output_flags
@click.option("--cluster", is_flag=True, help="Under srun: stage with the job's other nodes.")
@with_daemon
def run(
    daemon: Daemon, sources: tuple[str, ...], command: list[str], cluster: bool, **flags: Any
) -> int:
    """Stage SOURCE, or several as NAME=SOURCE, then run COMMAND while they are held.

    {} in COMMAND and $STAGECACHE_PATH are the path; $STAGECACHE_VERSION is the version.
    With --shard, $STAGECACHE_FEWEST_SAMPLES is the smallest shard's number of samples.
    Write {{}} for a literal {}. In JSON or a dict, {} is replaced only within strings.

    An input named train is {train} and $STAGECACHE_PATH_TRAIN. With several, an option that
    shapes a tree names its input: --include 'train=*.jpg', --extract=val.

    An output named out is {out} and $STAGECACHE_OUTPUT_OUT: a local folder that holds what its
    destination holds, and whose files are sent there as COMMAND finishes them.
    """
    import shutil

    from stagecache.cli.placeholders import CommandTemplate

    given = outputs.take_output_flags(flags)
    declared = declared_by(sources, flags, needs_inputs=not given[""])
    wanted = outputs.outputs_of(declared, given)
    template = CommandTemplate(command, declared.tables, wanted)
    if template.has_a_fixed_program() and not shutil.which(command[0]):
        found = "/" in command[0] and os.path.exists(command[0])
        return _cannot_run(command[0], errno.EACCES if found else errno.ENOENT)
    for name in template.outputs_without_braces:
        say(f"Warning: The command has {name} without braces. Only files in {{{name}}} are sent.")
    inputs = declared.inputs(in_cluster=cluster)
    call = StageCall(daemon, inputs, declared.lock, update_lock=declared.update_lock)
    spare = [cached_as(each.request) for each in inputs.values() if wanted]
    with outputs.opened(daemon, wanted, spare) as opened:
        paths = _stage_for_the_command(call, cluster) if inputs else {}
        for name, each in opened.items():
            paths[name] = os.environ[f"STAGECACHE_OUTPUT{suffix_of(name)}"] = each.path
            if len(opened) == 1:
                os.environ["STAGECACHE_OUTPUT"] = each.path
        words = template.fill_in(paths)
        try:
            if opened:
                return outputs.run_with(opened, words)
            # Python ignores these, and exec would keep that.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.execvp(words[0], words)
        except OSError as error:
            return _cannot_run(words[0], error.errno or 0)


def _stage_for_the_command(call: StageCall, cluster: bool) -> dict[str, str]:
    """Returns the paths by name."""
    if cluster:
        from stagecache.cluster.slurm import stage_with_step

        results = stage_with_step(call)
    else:
        results = _stage(call, for_job=True)
    stagings = {name: result.staging for name, result in results.items()}
    if len(stagings) == 1:
        stagings[""] = next(iter(stagings.values()))
    _export(stagings)
    for result in results.values():
        if result.lease:
            result.lease.pass_on()
    if any(each.copy_to is not None or each.writable for each in call.inputs.values()):
        from stagecache.client import copies

        copies.pass_on()
    return {name: staging.path or "" for name, staging in stagings.items()}


def _export(stagings: dict[str, Staging]) -> None:
    for variable, field in _VARIABLES.items():
        for name in {"", *stagings}:  # What an outer `run` has set is about other data.
            os.environ.pop(variable + suffix_of(name), None)
        for name, staging in stagings.items():
            if (value := getattr(staging, field)) is not None:
                os.environ[variable + suffix_of(name)] = str(value)


def _cannot_run(program: str, number: int) -> int:
    reasons = {
        errno.ENOENT: "there is no such program",
        errno.EACCES: "it is not executable",
        errno.ENOEXEC: "it is no program, and has no #! line",
    }
    say(
        f"Error: cannot run {program!r}: {reasons.get(number, os.strerror(number))}.", is_error=True
    )
    say(_RUN_HINT, is_error=True)
    return 127 if number == errno.ENOENT else 126


@click.command(cls=InputsCommand)
@_sources
@option_flags(OPTIONS, by_input=True)
@inputs_flags
@placing_flags
@click.option("--no-wait", "--no_wait", is_flag=True, help="Print the staging's id, and return.")
@json_flag
@with_daemon
def stage(
    daemon: Daemon, sources: tuple[str, ...], no_wait: bool, as_json: bool, **flags: Any
) -> int:
    """Stage SOURCE and print its local path. For each NAME=SOURCE, print NAME=PATH."""
    declared = declared_by(sources, flags)
    call = StageCall(daemon, {}, declared.lock, update_lock=declared.update_lock)
    try:
        call.inputs = declared.inputs()
        if no_wait:
            _start(call)
        else:
            _stage(call, for_job=False)
    except StagecacheError as error:
        if not as_json:
            raise
        say(f"Error ({error.code}): {error}", is_error=True)
        _print_stagings(declared, call.stagings, error)
        return 2 if error.code == "invalid_request" else 1
    except KeyboardInterrupt:
        if as_json:
            stopped = StagecacheError("cancelled", "Interrupted.", "Run it again to go on.")
            _print_stagings(declared, call.stagings, stopped, goes_on=True)
        raise
    if as_json:
        _print_stagings(declared, call.stagings)
        return 0
    for name, staging in call.stagings.items():
        print(f"{name}{'=' * bool(name)}{staging.id if no_wait else staging.path}")
    return 0


def _print_stagings(
    declared: Declaration,
    known: dict[str, Staging],
    error: StagecacheError | None = None,
    goes_on: bool = False,
) -> None:
    """After a failure no input has a path, since none is held."""
    shown = dict(known)
    for name, table in declared.tables.items() if error else ():
        staging = known.get(name)
        is_final = staging and (staging.error or (goes_on and staging.state not in ENDED))
        if error and not is_final:
            shown[name] = failed(staging, table["source"], error)
    print_json(shown.get("") or {"inputs": shown, "error": error and to_info(error)})


@click.command(cls=InputsCommand)
@_sources
@option_flags(options_in("filter", "archives", "check", "freshness"), by_input=True)
@inputs_flags
@click.option("--writable", is_flag=True, help="Leave room for a writable view.")
@json_flag
@with_daemon
def plan(daemon: Daemon, sources: tuple[str, ...], as_json: bool, **flags: Any) -> int:
    """Say what staging SOURCE, or all NAME=SOURCE, would fetch and evict.

    Exits 1 if it does not fit.
    """
    declared = declared_by(sources, flags)
    lock = None if declared.update_lock else declared.lock
    plans = StageCall(daemon, declared.inputs(), lock).plan()
    whole = [*plans.values()][-1]
    if as_json:
        totals = {"fits": whole.fits, "evict": whole.evict, "reason": whole.reason}
        own = {
            name: {key: value for key, value in vars(each).items() if key not in totals}
            for name, each in plans.items()
        }
        print_json(plans.get("") or {"inputs": own} | totals)
        return 0 if whole.fits else 1
    for name, each in plans.items():
        print_text(f"{label_of(name)}{each.source}: {_size(each.files, each.bytes)}")
    fetched = [(each.fetch_files, each.fetch_bytes) for each in plans.values()]
    print_text(f"To fetch: {_size(*map(sum, zip(*fetched, strict=True)))}")
    if whole.reason:
        print_text(f"It does not fit. {from_info(whole.reason)}")
        return 1
    verdict = "It fits"
    if unsized := sum(each.unsized for each in plans.values()):
        print_text(f"The size of {count(unsized, 'file')} is known only once fetched or unpacked.")
        verdict = "It may fit"
    print_text(f"{verdict}, after evicting:" if whole.evict else f"{verdict}.")
    print_victims(whole.evict)
    return 0


@click.command()
@click.argument("source")
@click.argument("dest")
@option_flags(options_in("filter", "check"))
@json_flag
@with_daemon
def pack(daemon: Daemon, source: str, dest: str, as_json: bool, **flags: Any) -> None:
    """Write SOURCE as a few tars to DEST, a folder or a bucket.

    `stagecache stage DEST` restores it. Run again, it writes only what has changed.
    """
    request = request_for(source, flags | {"hold": "0"})
    call = StageCall(daemon, {"": Input(request, pack=dest)}, must_pack=True)
    packed = _stage(call, for_job=False)[""].packed
    if as_json:
        print_json(packed)
    elif packed:
        print(packed.dest)


def failed(staging: Staging | None, source: str, error: StagecacheError) -> Staging:
    if staging is None:
        try:
            source = parse_location(absolute(source)).name
        except StagecacheError:
            source = ""
        staging = Staging(None, socket.gethostname(), source)
    state: Any = "cancelled" if error.code == "cancelled" else "failed"
    return replace(staging, state=state, path=None, error=to_info(error))


def _start(call: StageCall) -> None:
    places = (getattr(each, place) for each in call.inputs.values() for place in OWN_PLACES)
    if call.lock or call.update_lock or any(places):
        raise invalid(
            "--link, --lock, --copy-to, --writable and --pack need a client that waits.",
            "Drop --no-wait. An inputs file has a lock, unless it says lock = false.",
        )
    call.start()
    for name, staging in call.stagings.items():
        status = f"`stagecache status {staging.id}`"
        say(f"{label_of(name)}Staging in the background; {status} shows how it goes.")


def _stage(call: StageCall, for_job: bool) -> dict[str, StagedInput]:
    try:
        results = call.stage(for_job)
    except KeyboardInterrupt:
        if len(call.stagings) < len(call.inputs):
            say("\nIf the daemon got the request, the staging goes on: see `stagecache status`.")
        for name, known in call.stagings.items():
            if known.state not in ENDED:
                cancel = f"`stagecache cancel {known.id}`"
                say(f"\n{label_of(name)}The staging goes on in the daemon. {cancel} ends it.")
        raise
    for name, result in results.items():
        for line in _report(result.staging, has_a_pack=call.inputs[name].pack is not None):
            say(label_of(name) + line)
    return results


def _report(staging: Staging, has_a_pack: bool) -> Iterator[str]:
    fetched = _size(staging.fetched_files, staging.fetched_bytes)
    how = (
        f"fetched {fetched}"
        if staging.fetched_files
        else "nothing fetched from the source"
        if has_a_pack
        else "from the cache"
    )
    yield f"Ready: {_size(staging.files, staging.bytes)}; {how}."
    if staging.samples is not None and staging.fewest_samples is not None:
        own = count(staging.samples, "sample")
        yield f"This shard has {own}; the smallest has {staging.fewest_samples:,}."
    if staging.fetched_files and staging.files > 1:
        yield contents(staging.summary)
    if staging.lease:
        ends, name = local_time(staging.lease.expires), staging.lease.id
        yield f"Held until {ends}, or until `stagecache release {name}`."


def _size(files: int, size: int) -> str:
    return f"{count(files, 'file')}, {format_size(size)}"


COMMANDS = [run, stage, plan, pack]
