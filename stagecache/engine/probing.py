"""Answering `doctor`. A source is tried in a worker, with the credentials that a staging gets."""

from __future__ import annotations

import asyncio
import os

from stagecache.credentials import Credentials
from stagecache.engine.channel import PeerLost
from stagecache.engine.messages import Order
from stagecache.engine.pool import Crew
from stagecache.engine.resources import Resources
from stagecache.errors import StagecacheError, explain, hide, to_info
from stagecache.location import Location
from stagecache.options import Options
from stagecache.probes import Probe

_AT_ONCE = 4
_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("GOOGLE_DRIVE_API_KEY", "HF_TOKEN"),
)
# By the names under which Credentials notes that they exist.
_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
    "GOOGLE_APPLICATION_CREDENTIALS": "",
    "gcloud": "gcloud's application default credentials",
}


class Prober:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def probe(self, location: Location | None, credentials: Credentials) -> Probe:
        async with self._turns:
            found = await self._try(location, credentials) if location else Probe()
        found.available = _available(credentials)
        if location and (error := found.error):
            secrets = [*location.secrets, *credentials.secrets()]
            error.message, error.hint = hide(error.message, secrets), hide(error.hint, secrets)
        return found

    async def _try(self, location: Location, credentials: Credentials) -> Probe:
        resources = self._resources
        order = Order(
            location=location,
            options=Options(),
            settings=resources.settings,
            workers=1,
            dataset="",
            key="",
            endpoint="",
            workspace=resources.shelf.workspace(os.urandom(8).hex()),
            leftovers=[],
            trees=[],
            base=None,
            dry=True,
        )
        try:
            with Crew(resources.pool, credentials) as crew:
                found = await (await crew.lead()).does.probe(order)
                if found.error:  # It may hang on a mount.
                    crew.kill()
                return found
        except (StagecacheError, PeerLost) as error:
            return Probe(error=to_info(explain(error)))


def _available(credentials: Credentials) -> list[str]:
    """Names and paths alone."""
    variables = credentials.variables
    return [
        *(name for name in _VARIABLES if variables.get(name)),
        *(
            variables.get(name) or usual
            for name, usual in _FILES.items()
            if name in credentials.file_times
        ),
        *(f"the remote {name}://" for name in credentials.remotes),
    ]
