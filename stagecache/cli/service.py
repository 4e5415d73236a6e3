"""`install-service`."""

from __future__ import annotations

import click

from stagecache.client.daemon import expect_unix


@click.command("install-service")
@click.option("--user", is_flag=True, help="Your own daemon, under your own systemd.")
@click.option("--root", metavar="DIR", help="The cache folder. Default: /var/cache/stagecache.")
@click.option("--no-start", is_flag=True, help="Only write the files, as for a node's image.")
@click.option("--dry-run", is_flag=True, help="Print the files, and change nothing.")
def install_service(user: bool, root: str | None, no_start: bool, dry_run: bool) -> None:
    """Run the daemon under systemd, for everyone on this node.

    Run it again after an upgrade, or after changing the root or adding credentials.
    """
    expect_unix()

    from stagecache.cli.systemd.installation import SystemInstallation, UserInstallation

    installation = (UserInstallation if user else SystemInstallation)(root, start=not no_start)
    if dry_run:
        installation.describe()
    else:
        installation.carry_out()


COMMANDS = [install_service]
