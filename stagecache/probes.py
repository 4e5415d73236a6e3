"""What the daemon tells `doctor` about its credentials and about a source."""

from __future__ import annotations

from dataclasses import dataclass, field

from stagecache.errors import ErrorInfo


@dataclass
class Probe:
    """How far it got. `error` belongs to the first step that has no result."""

    available: list[str] = field(default_factory=list)  # Where credentials are set up.
    endpoint: str = ""
    signed_in_as: str | None = None
    listed: int | None = None  # Files seen, which are only the first few.
    read: str | None = None  # The file that was tried.
    error: ErrorInfo | None = None
