"""What the daemon tells `doctor` about its credentials and about a source."""

from __future__ import annotations

from dataclasses import dataclass

from stagecache.credentials import Credentials
from stagecache.errors import ErrorInfo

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


@dataclass
class Probe:
    """How far it got. `error` belongs to the first step that has no result."""

    endpoint: str = ""
    signed_in_as: str | None = None
    listed: int | None = None  # Files seen, which are only the first few.
    read: str | None = None  # The file that was tried.
    error: ErrorInfo | None = None


@dataclass
class CredentialPlaces:
    """Where credentials are set up: names and paths, and no values."""

    places: list[str]

    @classmethod
    def of(cls, credentials: Credentials) -> CredentialPlaces:
        variables, present = credentials.variables, credentials.file_times
        named = [name for name in _VARIABLES if variables.get(name)]
        files = [variables.get(name) or usual for name, usual in _FILES.items() if name in present]
        return cls([*named, *files, *(f"the remote {name}://" for name in credentials.remotes)])
