"""`doctor`."""

from __future__ import annotations

import textwrap

import click

from stagecache.cli.flags import json_flag, settings_flags, user_flag
from stagecache.cli.output import print_json, print_text


@click.command()
@click.argument("source", required=False)
@json_flag
@settings_flags
@user_flag
def doctor(
    source: str | None, as_json: bool, root: str | None, config: str | None, user: bool
) -> int:
    """Check the config, the daemon, the root and the credentials, and try SOURCE.

    It lists only the start of SOURCE, and reads a few bytes of one file.
    """
    from stagecache.cli.diagnosis import diagnose

    checks = []
    for check in diagnose(source, config, {"root": root, "user": user or None}):
        checks.append(check)
        if not as_json:
            label = f"{check.result.upper() if check.hint else check.result:9}{check.name:13}"
            text = f"{check.message}\nFix: {check.hint}" if check.hint else check.message
            print_text(label + textwrap.indent(text, " " * len(label)).lstrip())
    failed = any(check.result == "failed" for check in checks)
    if as_json:
        print_json({"ok": not failed, "checks": checks})
    return int(failed)


COMMANDS = [doctor]
