"""The command line: thin commands over the client."""

from __future__ import annotations

import gc
import io
import os
import sys
from typing import NoReturn

import click

from stagecache.cli import staging
from stagecache.cli.common import print_json
from stagecache.client.progress import say
from stagecache.core.errors import StagecacheError, explain, invalid, to_info
from stagecache.core.layout import RELEASE
from stagecache.core.model import Refusal


class _Commands(click.Group):
    """Those that stage are often on a job's path, and need not wait for the others' imports."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        from stagecache.cli import cache, daemon, mirrors, outputs, versions, views

        modules = (cache, versions, views, outputs, mirrors, daemon)
        for command in (each for module in modules for each in module.COMMANDS):
            self.add_command(command)
        return super().list_commands(ctx)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            self.list_commands(ctx)
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=_Commands,
    commands=staging.COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(RELEASE, message="stagecache %(version)s")
def commands() -> None:
    """Stage a dataset from S3, GCS or NFS to a local folder: complete, verified, and held.

    \b
      stagecache run s3://bucket/train -- python train.py --data {}
      DATA=$(stagecache stage gs://bucket/shards)
    """


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        status = _run_command()
        print(end="", flush=True)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            say(f"Error: cannot write the output: {error.strerror}.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 1
    gc.freeze()  # Python would look for garbage once more as it ends.
    sys.exit(status)


def _run_command() -> int:
    try:
        return commands.main(prog_name="stagecache", standalone_mode=False) or 0
    except click.UsageError as error:
        error.show()
        _report_as_json(invalid(error.format_message(), "See `stagecache --help`."))
        return 2
    except (click.Abort, KeyboardInterrupt):
        return 130
    except StagecacheError as error:
        return _report(error)
    except OSError as error:
        if error.filename is None:  # Writing to stdout, which can take no report either.
            raise
        return _report(explain(error))


def _report(error: StagecacheError) -> int:
    say(f"Error ({error.code}): {error}")
    _report_as_json(error)
    return 2 if error.code == "invalid_request" else 1


def _report_as_json(error: StagecacheError) -> None:
    arguments = sys.argv[1:]
    if "--json" in (arguments[: arguments.index("--")] if "--" in arguments else arguments):
        is_stage = arguments[0] == "stage"
        print_json(staging.failed(None, "", error) if is_stage else Refusal(to_info(error)))
